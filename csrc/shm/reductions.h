// The reductions other than a sum of bf16, fp16 or fp32, in rank order and rounded once.
#pragma once
#include <type_traits>

#include "arithmetic.h"

namespace commkit::shm {

// commkit/backends/shm_memory.py mirrors both.
enum Format : u64 { kBf16, kF16, kF32, kF64, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64 };
enum Reduction : u64 { kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };

// A format that is combined in its own type.
template <class T>
struct Plain {
  using Bits = T;
  static INLINE T widen(T x) { return x; }
  static INLINE T round(T x) { return x; }
};

// Integers wrap, and a NaN wins every comparison.
template <Reduction kHow, class T>
INLINE T combined(T a, T b) {
  using Unsigned = std::conditional_t<sizeof(T) == 8, u64, u32>;
  using Wrapping = std::conditional_t<std::is_integral_v<T>, Unsigned, T>;
  if constexpr (kHow == kSum || kHow == kAverage) return Wrapping(a) + Wrapping(b);
  if constexpr (kHow == kProduct) return Wrapping(a) * Wrapping(b);
  if constexpr (kHow == kMin) return (a < b) | (a != a) ? a : b;
  if constexpr (kHow == kMax) return (a > b) | (a != a) ? a : b;
  if constexpr (kHow == kAnd) return a & b;
  if constexpr (kHow == kOr) return a | b;
  if constexpr (kHow == kXor) return a ^ b;
}

// `result` may be one of the terms.
template <class F, Reduction kHow>
void fold(const char* const* terms, u64 count, char* result, u64 elements) {
  using Bits = typename F::Bits;
  using Wide = decltype(F::widen(Bits{}));
  constexpr u64 kTile = 512;
  constexpr bool kStartsAtZero = kHow == kSum || kHow == kAverage;  // so it is never -0
  for (u64 first = 0; first < elements; first += kTile) {
    const u64 length = elements - first < kTile ? elements - first : kTile;
    const auto term = [&](u64 t) { return reinterpret_cast<const Bits*>(terms[t]) + first; };
    Wide total[kTile];
    for (u64 i = 0; i < length; ++i) {
      total[i] = kStartsAtZero ? Wide{} + F::widen(term(0)[i]) : F::widen(term(0)[i]);
    }
    for (u64 t = 1; t < count; ++t) {
      const Bits* next = term(t);
      for (u64 i = 0; i < length; ++i) total[i] = combined<kHow>(total[i], F::widen(next[i]));
    }
    Bits* out = reinterpret_cast<Bits*>(result) + first;
    for (u64 i = 0; i < length; ++i) {
      out[i] = F::round(kHow == kAverage ? total[i] / Wide(count) : total[i]);
    }
  }
}

template <class F, Reduction kHow>
constexpr Arithmetic kFolding = {sizeof(typename F::Bits), fold<F, kHow>, nullptr};

// Its `reduce` is null where the format has no such reduction.
template <class F>
Arithmetic folding(Reduction how) {
  if (how == kSum) return kFolding<F, kSum>;
  if (how == kProduct) return kFolding<F, kProduct>;
  if (how == kMin) return kFolding<F, kMin>;
  if (how == kMax) return kFolding<F, kMax>;
  if constexpr (std::is_integral_v<decltype(F::widen({}))>) {
    if (how == kAnd) return kFolding<F, kAnd>;
    if (how == kOr) return kFolding<F, kOr>;
    if (how == kXor) return kFolding<F, kXor>;
  } else {
    if (how == kAverage) return kFolding<F, kAverage>;
  }
  return {};
}

inline Arithmetic arithmetic_for(Format format, Reduction how) {
  switch (format) {
    case kBf16: return how == kSum ? sums_of<Bf16>() : folding<Bf16>(how);
    case kF16: return how == kSum ? sums_of<F16>() : folding<F16>(how);
    case kF32: return how == kSum ? sums_of<F32>() : folding<F32>(how);
    case kF64: return folding<Plain<double>>(how);
    case kI8: return folding<Plain<int8_t>>(how);
    case kI16: return folding<Plain<int16_t>>(how);
    case kI32: return folding<Plain<int32_t>>(how);
    case kI64: return folding<Plain<int64_t>>(how);
    case kU8: return folding<Plain<uint8_t>>(how);
    case kU16: return folding<Plain<u16>>(how);
    case kU32: return folding<Plain<u32>>(how);
    case kU64: return folding<Plain<u64>>(how);
  }
  return {};
}

}  // namespace commkit::shm
