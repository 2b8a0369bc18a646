// The arithmetic that all norms share.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

constexpr bool kNeedsWholeRow = true;

DEVICE float inverse_rms(float sum_of_squares, float inverse_width, float eps) {
  return inverse_sqrt(sum_of_squares * inverse_width + eps);
}

// The weights of one packet. With kWideWeights they are fp32, and so take two elements each.
struct Weights {
  Packet part[1 + kWideWeights];
};

DEVICE Weights load_weights(const Element* all, u32 column, u32 width) {
  if constexpr (!kWideWeights) return {{load_masked<false>(all, column, width)}};
  Weights weights;
  UNROLL for (int half = 0; half < 1 + kWideWeights; ++half) {
    const u32 end = column < width ? 2 * width : 0;
    weights.part[half] = load_masked<false>(all, 2 * column + half * kPack, end);
  }
  return weights;
}

DEVICE Packet normed(Packet x, float inverse_rms, const Weights& weights, float weight_bias) {
  Floats result(x);
  const Floats narrow(weights.part[0]);
  UNROLL for (int i = 0; i < kPack; ++i) {
    const float gain = kWideWeights ? as_float(weights.part[i / 4].word[i % 4]) : narrow.at[i];
    result.at[i] = result.at[i] * inverse_rms * (weight_bias + gain);
  }
  return result.rounded();
}

// Of the packets that counts(v) picks.
template <class Counts>
DEVICE float row_sum_of_squares(RowReducer& reducer, const Tile& tile, const Packets& x,
                                Counts counts) {
  u32 squares[kPackets];
  UNROLL for (int v = 0; v < kPackets; ++v) {
    squares[v] = counts(v) ? as_bits(Floats(x[v]).sum_of_squares()) : 0;
  }
  return reducer.reduce<Sum>(tile, squares);
}

}  // namespace commkit
