// FP8 with a power of two for each 32 columns, stored as its exponent plus 127.
#pragma once
#include "quant/block_scales.cuh"

namespace commkit {

constexpr u32 kBlock = 32;

struct QuantiserArguments {
  u8* quant;
  BlockScales scales;
};

DEVICE void pad_scales(const QuantiserArguments& args) { pad_tiles(args.scales); }

// 127 + ceil(log2(amax / 448)) within [0, 254], without a division: 448 is 1.75 * 2^8. An infinity
// or a NaN gives 254.
DEVICE u32 scale_code(u32 amax) {
  return amax >= 0x7F800000 ? 254 : greater((amax + 0x001FFFFF) >> 23, 8u) - 8;
}

DEVICE void quantise(const QuantiserArguments& args, const Tile& tile, const Packets& norm,
                     RowReducer&) {
  UNROLL for (int v = 0; v < kPackets; ++v) {
    const u32 largest = Floats(norm[v]).largest_magnitude();
    const u32 code = scale_code(reduce_neighbours<Max, kBlock / kPack>(largest));
    if (tile.has(v) && tile.column[v] % kBlock == 0) {
      store(scale_at(args.scales, tile.row, tile.column[v] / kBlock), static_cast<u8>(code));
    }
    const float factor = as_float(code == 254 ? 1 << 22 : (254 - code) << 23);  // 2^(127 - code)
    write_e4m3(args.quant, tile, v, norm[v], [&](float x) { return x * factor; });
  }
}

}  // namespace commkit
