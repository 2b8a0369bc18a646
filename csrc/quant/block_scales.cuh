// One byte of scale for each block of a row. Scales lie in tiles of kScaleRows rows; 1 is linear.
#pragma once
#include "quant/formats.cuh"

namespace commkit {

struct BlockScales {
  u8* scale;
  u32 quant_rows, blocks;
};

DEVICE u8* scale_at(const BlockScales& scales, u64 row, u32 block) {
  if (kScaleRows == 1) return scales.scale + row * scales.blocks + block;
  const u64 tile = row / kScaleRows * ((scales.blocks + 3) / 4) + block / 4;
  const u32 inner = kScaleRows == 128 ? row % 32 * 4 + row % 128 / 32 : row % kScaleRows;
  return scales.scale + (tile * kScaleRows + inner) * 4 + block % 4;
}

// Zeroes the scales that fill up the last tiles: right of every row, then below the last one.
DEVICE void pad_tiles(const BlockScales& scales) {
  if (kScaleRows == 1) return;
  const u32 blocks = scales.blocks, quads = (blocks + 3) / 4, rows = scales.quant_rows;
  const u32 first = block_index() * kThreads + thread_index(), stride = block_count() * kThreads;
  for (u32 row = first; blocks % 4 && row < rows; row += stride) {
    for (u32 block = blocks; block % 4; ++block) store(scale_at(scales, row, block), u8{0});
  }
  const u32 spare_rows = (kScaleRows - rows % kScaleRows) % kScaleRows;
  for (u32 i = first; i < spare_rows * quads; i += stride) {
    u8* quad = scale_at(scales, rows + i % spare_rows, i / spare_rows * 4);
    store(reinterpret_cast<u32*>(quad), 0u);
  }
}

}  // namespace commkit
