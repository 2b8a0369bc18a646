// FP8 e4m3 and FP4 e2m1, in software where the target has no instruction, with the same bits.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

constexpr float kE4m3Max = 448.0f;
constexpr float kE2m1Max = 6.0f;

// The code of a magnitude, rounded to nearest even and saturated, in a format with kMantissa
// mantissa bits whose smallest normal number is 2^kMinExponent.
template <int kMantissa, int kMinExponent>
DEVICE u32 minifloat_code(u32 magnitude, float largest) {
  magnitude = lesser(magnitude, as_bits(largest));
  const u32 exponent = greater<u32>(magnitude >> 23, 127 + kMinExponent);
  // Adding this power of two leaves exactly the format's precision, rounded by the adder.
  const u32 shifter = (exponent + 23 - kMantissa) << 23;
  const u32 steps = as_bits(as_float(magnitude) + as_float(shifter)) - shifter;
  return ((exponent - (127 + kMinExponent)) << kMantissa) + steps;
}

DEVICE bool is_nan(float x) { return x != x; }

#if !HAS_E4M3
DEVICE u32 e4m3_code(float x) {
  if (is_nan(x)) return 0x7F;
  return as_bits(x) >> 31 << 7 | minifloat_code<3, -6>(as_bits(x) << 1 >> 1, kE4m3Max);
}
DEVICE u32 e4m3_pair(float low, float high) { return e4m3_code(low) | e4m3_code(high) << 8; }
#endif

#if !HAS_E2M1
DEVICE u32 e2m1_code(float x) {
  if (is_nan(x)) return 0x7;
  return as_bits(x) >> 31 << 3 | minifloat_code<1, 0>(as_bits(x) << 1 >> 1, kE2m1Max);
}
DEVICE u32 e2m1_pair(float low, float high) { return e2m1_code(low) | e2m1_code(high) << 4; }
#endif

// e4m3 is fp16 with one exponent bit fewer, so its bits in fp16's places are 2^-8 of its value.
DEVICE float e4m3_to_float(u32 code) {
  if ((code & 0x7F) == 0x7F) return as_float(0x7FFFFFFF);
  return f16_to_float((code & 0x80) << 8 | (code & 0x7F) << 7) * 256.0f;
}

// The caller's scale: in a tensor, or by value where the pointer is null.
struct GivenScale {
  const float* given_scale;
  float given_scale_value;
};

DEVICE float value_of(const GivenScale& given) {
  return given.given_scale ? load(given.given_scale) : given.given_scale_value;
}

// A NaN stays one.
DEVICE float at_least(float x, float floor) { return x < floor ? floor : x; }

template <class Scaled>
DEVICE void write_e4m3(u8* quant, const Tile& tile, int v, Packet norm, Scaled scaled) {
  if (!tile.has(v)) return;
  const Floats x(norm);
  u64 codes = 0;
  UNROLL for (int i = 0; i < kPack; i += 2) {
    codes |= u64{e4m3_pair(scaled(x.at[i]), scaled(x.at[i + 1]))} << 8 * i;
  }
  u8* at = quant + tile.offset + tile.column[v];
  if constexpr (kRagged) {
    UNROLL for (u32 i = 0; i < kPack; ++i) {
      if (tile.column[v] + i < tile.width) store(at + i, static_cast<u8>(codes >> 8 * i));
    }
  } else if constexpr (kPack == 8) {
    store(reinterpret_cast<u64*>(at), codes);
  } else {
    store(reinterpret_cast<u32*>(at), static_cast<u32>(codes));
  }
}

}  // namespace commkit
