// FP8 with the caller's scale.
#pragma once
#include "quant/formats.cuh"

namespace commkit {

struct QuantiserArguments {
  u8* quant;
  GivenScale given;
};

DEVICE void pad_scales(const QuantiserArguments&) {}

DEVICE void quantise(const QuantiserArguments& args, const Tile& tile, const Packets& norm,
                     RowReducer&) {
  const float factor = 1.0f / value_of(args.given);
  UNROLL for (int v = 0; v < kPackets; ++v) {
    write_e4m3(args.quant, tile, v, norm[v], [&](float x) { return x * factor; });
  }
}

}  // namespace commkit
