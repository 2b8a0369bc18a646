// Residual add, RMSNorm, then the quantiser. With kSandwich, the sum is normed before all that.
#pragma once
#include "epilogue/norm.cuh"

namespace commkit {

// A pointer is null where the caller left the tensor out.
struct EpilogueArguments {
  const Element *residual, *add_in, *weight;
  Element *output, *residual_out, *norm;
  float inverse_width, eps, weight_bias;
  QuantiserArguments quantiser;
  const Element* inner_weight;
  u32 adds_one_row;  // add_in is a bias
};

class Epilogue {
  // A thread with many packets has no registers to hold the weights across the exchange.
  static constexpr bool kEarlyWeights = kPackets <= 2;
  Packets residual_;
  Weights weight_[kPackets];

  DEVICE void read_weights(const EpilogueArguments& args, const Tile& tile) {
    UNROLL for (int v = 0; v < kPackets; ++v) {
      weight_[v] = load_weights(args.weight, tile.column[v], tile.width);
    }
  }

  static DEVICE void norm_the_sum(const EpilogueArguments& args, const Tile& tile, Packets& x,
                                  RowReducer& reducer) {
    Weights inner[kPackets];
    UNROLL for (int v = 0; v < kPackets; ++v) {
      inner[v] = load_weights(args.inner_weight, tile.column[v], tile.width);
    }
    norm_row(reducer, tile, x, inner, args);
  }

  static DEVICE void norm_row(RowReducer& reducer, const Tile& tile, Packets& x,
                              const Weights (&weights)[kPackets], const EpilogueArguments& args) {
    const float squares = row_sum_of_squares(reducer, tile, x, [](int) { return true; });
    const float factor = inverse_rms(squares, args.inverse_width, args.eps);
    UNROLL for (int v = 0; v < kPackets; ++v) {
      x[v] = normed(x[v], factor, weights[v], args.weight_bias);
    }
  }

 public:
  DEVICE Epilogue(const EpilogueArguments& args, const Tile& tile) {
    const u32 width = args.residual ? tile.width : 0;
    UNROLL for (int v = 0; v < kPackets; ++v) {
      residual_[v] = load_masked(args.residual + tile.offset, tile.column[v], width);
      // An inner norm may be -0, which only a missing residual of -0 leaves as it is.
      if (kSandwich && !args.residual) residual_[v] = negative_zeros();
    }
    if (kEarlyWeights) read_weights(args, tile);
  }

  // Writes the new residual, and turns the sum in x into its norm.
  DEVICE void normalise(const EpilogueArguments& args, const Tile& tile, Packets& x,
                        RowReducer& reducer) {
    if constexpr (kSandwich) norm_the_sum(args, tile, x, reducer);
    if (RARELY(args.add_in)) {
      const Element* add_in = args.add_in + (args.adds_one_row ? 0 : tile.offset);
      UNROLL for (int v = 0; v < kPackets; ++v) {
        Floats sum(x[v]);
        sum.add(load_masked(add_in, tile.column[v], tile.width));
        sum.add(residual_[v]);  // if there is none, zeros that change no bit
        x[v] = sum.rounded();
      }
    } else {
      UNROLL for (int v = 0; v < kPackets; ++v) x[v] = rounded_sum(x[v], residual_[v]);
    }
    if (!kEarlyWeights) read_weights(args, tile);
    tile.write(args.residual_out, x);
    norm_row(reducer, tile, x, weight_, args);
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
