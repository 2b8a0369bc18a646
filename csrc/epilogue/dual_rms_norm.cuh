// For rows of [q | kv | rest]: keeps the row, norms q and kv each, and quantises the normed q.
// Both widths are whole packets.
#pragma once
#include "epilogue/norm.cuh"

namespace commkit {

struct EpilogueArguments {
  const Element *weight, *weight_2;
  Element *output, *norm, *norm_2;  // the first two may be null
  u32 width, width_2;
  float inverse_width, inverse_width_2, eps, eps_2, weight_bias;
  QuantiserArguments quantiser;
};

struct Epilogue {
  DEVICE Epilogue(const EpilogueArguments&, const Tile&) {}

  DEVICE void finish(const EpilogueArguments& args, const Tile& tile, Packets& x,
                     RowReducer& reducer) {
    if (args.output) tile.write(args.output, x);

    Tile q = tile, kv = tile;
    q.width = args.width, q.offset = u64{tile.row} * args.width;
    kv.width = args.width_2, kv.offset = u64{tile.row} * args.width_2;
    Weights weight[kPackets];
    UNROLL for (int v = 0; v < kPackets; ++v) {
      kv.column[v] -= args.width;  // columns of q wrap to past the end
      weight[v] = q.has(v) ? load_weights(args.weight, q.column[v], q.width)
                           : load_weights(args.weight_2, kv.column[v], kv.width);
    }

    const float q_squares = row_sum_of_squares(reducer, tile, x, [&](int v) { return q.has(v); });
    const float kv_squares = row_sum_of_squares(reducer, tile, x, [&](int v) { return kv.has(v); });
    const float q_factor = inverse_rms(q_squares, args.inverse_width, args.eps);
    const float kv_factor = inverse_rms(kv_squares, args.inverse_width_2, args.eps_2);
    UNROLL for (int v = 0; v < kPackets; ++v) {
      x[v] = normed(x[v], q.has(v) ? q_factor : kv_factor, weight[v], args.weight_bias);
    }

    kv.write(args.norm_2, x);
    if (args.norm) q.write(args.norm, x);
    quantise(args.quantiser, q, x, reducer);
  }
};

}  // namespace commkit
