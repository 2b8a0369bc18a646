// FP8 with one scale a row.
#pragma once
#include "quant/formats.cuh"

namespace commkit {

DEVICE void pad_scales(const Fusion&) {}

DEVICE void quantise(const Fusion& fusion, const Tile& tile, const Packets& norm,
                     RowReducer& reducer) {
  u32 largest[kPackets];
  UNROLL for (int v = 0; v < kPackets; ++v) {
    largest[v] = tile.has(v) ? Floats(norm[v]).largest_magnitude() : 0;
  }
  const float amax = reducer.reduce<Max>(tile, largest);
  const float scale = at_least(amax / kE4m3Max, 1.0f / (kE4m3Max * 512.0f));
  UNROLL for (int v = 0; v < kPackets; ++v) {
    if (tile.column[v] == 0) store(reinterpret_cast<float*>(fusion.scale) + tile.row, scale);
    write_e4m3(fusion, tile, v, norm[v], [&](float x) { return x / scale; });
  }
}

}  // namespace commkit
