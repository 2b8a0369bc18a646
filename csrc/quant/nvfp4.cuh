// FP4 with an e4m3 scale for each 16 columns. Scales lie in tiles of kScaleRows rows; 1 is linear.
#pragma once
#include "quant/formats.cuh"

namespace commkit {

constexpr u32 kBlock = 16;

DEVICE u64 scale_index(u64 row, u32 block, u32 blocks) {
  if (kScaleRows == 1) return row * blocks + block;
  const u64 tile = row / kScaleRows * ((blocks + 3) / 4) + block / 4;
  const u32 inner = kScaleRows == 128 ? row % 32 * 4 + row % 128 / 32 : row % kScaleRows;
  return (tile * kScaleRows + inner) * 4 + block % 4;
}

// Zeroes the scales that fill up the last tiles: right of every row, then below the last one.
DEVICE void pad_scales(const Fusion& fusion) {
  if (kScaleRows == 1) return;
  const u32 blocks = fusion.width / kBlock, quads = (blocks + 3) / 4, rows = fusion.quant_rows;
  const u32 first = block_index() * kThreads + thread_index(), stride = block_count() * kThreads;
  for (u32 row = first; blocks % 4 && row < rows; row += stride) {
    for (u32 block = blocks; block % 4; ++block) {
      store(fusion.scale + scale_index(row, block, blocks), u8{0});
    }
  }
  const u32 spare_rows = (kScaleRows - rows % kScaleRows) % kScaleRows;
  for (u32 i = first; i < spare_rows * quads; i += stride) {
    const u64 quad = scale_index(rows + i % spare_rows, i / spare_rows * 4, blocks);
    store(reinterpret_cast<u32*>(fusion.scale + quad), 0u);
  }
}

DEVICE void quantise(const Fusion& fusion, const Tile& tile, const Packets& norm, RowReducer&) {
  const float global_scale = given_scale(fusion);
  UNROLL for (int v = 0; v < kPackets; ++v) {
    const Floats x(norm[v]);
    const float amax = as_float(reduce_neighbours<Max, kBlock / kPack>(x.largest_magnitude()));
    if (!tile.has(v)) continue;

    const u32 scale_code = e4m3_pair(global_scale * (amax / kE2m1Max), 0.0f);
    if (tile.column[v] % kBlock == 0) {
      const u64 at = scale_index(tile.row, tile.column[v] / kBlock, fusion.width / kBlock);
      store(fusion.scale + at, static_cast<u8>(scale_code));
    }

    const float scale = e4m3_to_float(scale_code), factor = global_scale / scale;
    u32 codes = 0;
    UNROLL for (int i = 0; i < kPack; i += 2) {
      codes |= e2m1_pair(x.at[i] * factor, x.at[i + 1] * factor) << 4 * i;
    }
    if (scale == 0) codes = 0;
    u8* at = fusion.quant + (tile.offset + tile.column[v]) / 2;
    if constexpr (kPack == 8) store(reinterpret_cast<u32*>(at), codes);
    else store(reinterpret_cast<u16*>(at), static_cast<u16>(codes));
  }
}

}  // namespace commkit
