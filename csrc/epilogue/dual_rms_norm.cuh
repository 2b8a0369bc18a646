// For rows of [q | kv | rest]: keeps the row, norms q and kv each, and quantises the normed q.
// Both widths are whole packets.
#pragma once
#include "epilogue/norm.cuh"

namespace commkit {

struct Epilogue {
  DEVICE Epilogue(const Arguments&, const Tile&) {}

  DEVICE void finish(const Arguments& args, const Tile& tile, Packets& x, RowReducer& reducer) {
    const Fusion& fusion = args.fusion;
    if (args.output) tile.write(args.output, x);

    Tile q = tile, kv = tile;
    q.width = fusion.width, q.offset = u64{tile.row} * fusion.width;
    kv.width = fusion.width_2, kv.offset = u64{tile.row} * fusion.width_2;
    Packets weight;
    UNROLL for (int v = 0; v < kPackets; ++v) {
      kv.column[v] -= fusion.width;  // columns of q wrap to past the end
      weight[v] = q.has(v) ? load_masked<false>(fusion.weight, q.column[v], q.width)
                           : load_masked<false>(fusion.weight_2, kv.column[v], kv.width);
    }

    const float q_squares = row_sum_of_squares(reducer, tile, x, [&](int v) { return q.has(v); });
    const float kv_squares = row_sum_of_squares(reducer, tile, x, [&](int v) { return kv.has(v); });
    const float q_factor = inverse_rms(q_squares, fusion.inverse_width, fusion.eps);
    const float kv_factor = inverse_rms(kv_squares, fusion.inverse_width_2, fusion.eps_2);
    UNROLL for (int v = 0; v < kPackets; ++v) {
      x[v] = normed(x[v], q.has(v) ? q_factor : kv_factor, weight[v], fusion.weight_bias);
    }

    kv.write(fusion.norm_2, x);
    if (fusion.norm) q.write(fusion.norm, x);
    quantise(fusion, q, x, reducer);
  }
};

}  // namespace commkit
