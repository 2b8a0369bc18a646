// FP8 with one scale for each kGroup columns, which neighbours in a warp hold.
#pragma once
#include "quant/formats.cuh"

namespace commkit {

struct QuantiserArguments {
  u8* quant;
  float* scale;
  u32 quant_rows, groups;
};

DEVICE void pad_scales(const QuantiserArguments&) {}

DEVICE float next_power_of_two(float x) {
  return is_nan(x) ? x : as_float((as_bits(x) + 0x007FFFFF) & 0x7F800000);
}

DEVICE u64 scale_index(const QuantiserArguments& args, u64 row, u64 group) {
  if (kColumnMajor) return group * ((args.quant_rows + 3) / 4 * 4) + row;
  return row * args.groups + group;
}

DEVICE void quantise(const QuantiserArguments& args, const Tile& tile, const Packets& norm,
                     RowReducer&) {
  UNROLL for (int v = 0; v < kPackets; ++v) {
    const u32 amax = reduce_neighbours<Max, kGroup / kPack>(Floats(norm[v]).largest_magnitude());
    float scale = at_least(as_float(amax) / kE4m3Max, 1e-10f);
    if (kPowerOfTwo) scale = next_power_of_two(scale);
    if (tile.has(v) && tile.column[v] % kGroup == 0) {
      store(args.scale + scale_index(args, tile.row, tile.column[v] / kGroup), scale);
    }
    write_e4m3(args.quant, tile, v, norm[v], [&](float x) { return x / scale; });
  }
}

}  // namespace commkit
