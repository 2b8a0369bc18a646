// FP8 with the caller's scale.
#pragma once
#include "quant/formats.cuh"

namespace commkit {

DEVICE void pad_scales(const Fusion&) {}

DEVICE void quantise(const Fusion& fusion, const Tile& tile, const Packets& norm, RowReducer&) {
  const float factor = 1.0f / given_scale(fusion);
  UNROLL for (int v = 0; v < kPackets; ++v) {
    write_e4m3(fusion, tile, v, norm[v], [&](float x) { return x * factor; });
  }
}

}  // namespace commkit
