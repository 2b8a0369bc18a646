// FP4 with an e4m3 scale for each 16 columns.
#pragma once
#include "quant/block_scales.cuh"

namespace commkit {

constexpr u32 kBlock = 16;

struct QuantiserArguments {
  u8* quant;
  BlockScales scales;
  GivenScale given;
};

DEVICE void pad_scales(const QuantiserArguments& args) { pad_tiles(args.scales); }

DEVICE void quantise(const QuantiserArguments& args, const Tile& tile, const Packets& norm,
                     RowReducer&) {
  const float global_scale = value_of(args.given);
  UNROLL for (int v = 0; v < kPackets; ++v) {
    const Floats x(norm[v]);
    const float amax = as_float(reduce_neighbours<Max, kBlock / kPack>(x.largest_magnitude()));
    if (!tile.has(v)) continue;

    const u32 scale_code = e4m3_pair(global_scale * (amax / kE2m1Max), 0.0f);
    if (tile.column[v] % kBlock == 0) {
      store(scale_at(args.scales, tile.row, tile.column[v] / kBlock), static_cast<u8>(scale_code));
    }

    const float scale = e4m3_to_float(scale_code), factor = global_scale / scale;
    u32 codes = 0;
    UNROLL for (int i = 0; i < kPack; i += 2) {
      codes |= e2m1_pair(x.at[i] * factor, x.at[i + 1] * factor) << 4 * i;
    }
    if (scale == 0) codes = 0;
    u8* at = args.quant + (tile.offset + tile.column[v]) / 2;
    if constexpr (kPack == 8) store(reinterpret_cast<u32*>(at), codes);
    else store(reinterpret_cast<u16*>(at), static_cast<u16>(codes));
  }
}

}  // namespace commkit
