// Keys order as torch.max orders values: the zeros are equal, and NaN is the largest.
#pragma once
#include "core/ptx.cuh"

namespace commkit {

constexpr u32 kNoKey = 0;

DEVICE u32 key_of(float x) {
  if (x != x) return ~0u;
  const u32 bits = x == 0 ? 0 : as_bits(x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The value that has this key, but for a zero's sign and a NaN's payload.
DEVICE float value_of_key(u32 key) { return as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

}  // namespace commkit
