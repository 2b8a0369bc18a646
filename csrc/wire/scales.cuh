// The arithmetic of the int8 wire.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

constexpr u32 kWireBlock = 128;  // elements that share a scale
constexpr int kWireBlockThreads = kWireBlock / kPack;
constexpr i32 kLargestCode = 127;

// Of the block that neighbouring threads hold a packet each of. An infinity or a NaN gives NaN.
DEVICE float scale_for(const Floats& x) {
  const u32 largest = reduce_neighbours<Max, kWireBlockThreads>(x.largest_magnitude());
  constexpr u32 kInfinity = 0x7F800000, kNan = 0x7FFFFFFF;
  return largest < kInfinity ? as_float(largest) / kLargestCode : as_float(kNan);
}

DEVICE i32 code_of(float x, float scale) {
  if (!(scale > 0)) return 0;
  const float code = round_to_even(x / scale);
  return greater<float>(-kLargestCode, lesser<float>(code, kLargestCode));
}

}  // namespace commkit
