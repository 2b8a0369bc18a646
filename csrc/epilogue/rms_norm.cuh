// Residual add, RMSNorm, then the quantiser.
#pragma once
#include "epilogue/norm.cuh"

namespace commkit {

// A pointer is null where the caller left the tensor out.
struct EpilogueArguments {
  const Element *residual, *add_in, *weight;
  Element *output, *residual_out, *norm;
  float inverse_width, eps, weight_bias;
  QuantiserArguments quantiser;
};

class Epilogue {
  // A thread with many packets has no registers to hold the weights across the exchange.
  static constexpr bool kEarlyWeights = kPackets <= 2;
  Packets residual_, weight_;

  DEVICE void read_weights(const EpilogueArguments& args, const Tile& tile) {
    UNROLL for (int v = 0; v < kPackets; ++v) {
      weight_[v] = load_masked<false>(args.weight, tile.column[v], tile.width);
    }
  }

 public:
  DEVICE Epilogue(const EpilogueArguments& args, const Tile& tile) {
    const u32 width = args.residual ? tile.width : 0;
    UNROLL for (int v = 0; v < kPackets; ++v) {
      residual_[v] = load_masked(args.residual + tile.offset, tile.column[v], width);
    }
    if (kEarlyWeights) read_weights(args, tile);
  }

  // Writes the new residual, and turns the sum in x into its norm.
  DEVICE void normalise(const EpilogueArguments& args, const Tile& tile, Packets& x,
                        RowReducer& reducer) {
    if (RARELY(args.add_in)) {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        Floats sum(x[v]);
        sum.add(tile.read(args.add_in, v));
        sum.add(residual_[v]);  // zeros if there is none, and the sum so far is not -0
        x[v] = sum.rounded();
      }
    } else {
      UNROLL for (int v = 0; v < kPackets; ++v) x[v] = rounded_sum(x[v], residual_[v]);
    }
    if (!kEarlyWeights) read_weights(args, tile);
    tile.write(args.residual_out, x);
    const float squares = row_sum_of_squares(reducer, tile, x, [](int) { return true; });
    const float factor = inverse_rms(squares, args.inverse_width, args.eps);
    UNROLL for (int v = 0; v < kPackets; ++v) {
      x[v] = normed(x[v], factor, weight_[v], args.weight_bias);
    }
  }

  static DEVICE void emit(const EpilogueArguments& args, const Tile& tile, const Packets& norm,
                          RowReducer& reducer) {
    if (args.norm) tile.write(args.norm, norm);
    quantise(args.quantiser, tile, norm, reducer);
  }

  DEVICE void finish(const EpilogueArguments& args, const Tile& tile, Packets& x,
                     RowReducer& reducer) {
    if (args.output) tile.write(args.output, x);
    normalise(args, tile, x, reducer);
    emit(args, tile, x, reducer);
  }
};

}  // namespace commkit
