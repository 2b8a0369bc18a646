// FP8 with one scale a row.
#pragma once
#include "quant/formats.cuh"

namespace commkit {

struct QuantiserArguments {
  u8* quant;
  float* scale;
};

DEVICE void pad_scales(const QuantiserArguments&) {}

DEVICE void quantise(const QuantiserArguments& args, const Tile& tile, const Packets& norm,
                     RowReducer& reducer) {
  u32 largest[kPackets];
  UNROLL for (int v = 0; v < kPackets; ++v) {
    largest[v] = tile.has(v) ? Floats(norm[v]).largest_magnitude() : 0;
  }
  const float amax = reducer.reduce<Max>(tile, largest);
  const float scale = at_least(amax / kE4m3Max, 1.0f / (kE4m3Max * 512.0f));
  UNROLL for (int v = 0; v < kPackets; ++v) {
    if (tile.column[v] == 0) store(args.scale + tile.row, scale);
    write_e4m3(args.quant, tile, v, norm[v], [&](float x) { return x / scale; });
  }
}

}  // namespace commkit
