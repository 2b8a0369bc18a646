// Exact sums and norms, written so that the compiler vectorises them. Built without contraction.
#pragma once
#include <cmath>
#include <cstring>

#include "exchange.h"

#define INLINE inline __attribute__((always_inline))

namespace commkit::shm {

template <class To, class From>
INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Each format widens to fp32, and rounds from it to nearest even.
struct F32 {
  using Bits = float;
  static INLINE float widen(float x) { return x; }
  static INLINE float round(float x) { return x; }
};

struct Bf16 {
  using Bits = u16;
  static INLINE float widen(u16 x) { return bits_as<float>(u32{x} << 16); }
  static INLINE u16 round(float x) {
    const u32 bits = bits_as<u32>(x), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return x != x ? 0x7FC0 : rounded;
  }
};

struct F16 {
  using Bits = u16;
  // No fp32 subnormal arises in either, so the caller's flush-to-zero mode changes nothing.
  static INLINE float widen(u16 x) {
    const u32 magnitude = x & 0x7FFF, rebias = magnitude >= 0x7C00 ? 224 << 23 : 112 << 23;
    const u32 tiny = bits_as<u32>(static_cast<int>(magnitude) * 0x1p-24f);
    const u32 bits = magnitude < 0x400 ? tiny : (magnitude << 13) + rebias;
    return bits_as<float>(bits | u32{x} >> 15 << 31);
  }
  static INLINE u16 round(float x) {
    const u32 magnitude = bits_as<u32>(x) & 0x7FFFFFFF;
    // Adding a half leaves units of 2^-24, fp16's smallest, rounded by the adder.
    const u32 tiny = bits_as<u32>(bits_as<float>(magnitude) + 0.5f) - bits_as<u32>(0.5f);
    const u32 normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const u32 finite = magnitude < 113 << 23 ? tiny : normal < 0x7C00 ? normal : 0x7C00;
    return magnitude > 0x7F800000 ? 0x7E00 : finite | bits_as<u32>(x) >> 31 << 15;
  }
};

// out = round(0 + terms[0] + terms[1] + ...). `out` may be one of the terms.
template <class F>
INLINE void sum(const char* const* terms, u64 count, char* result, u64 elements) {
  using Bits = typename F::Bits;
  constexpr u64 kTile = 512;
  const auto term = [&](u64 i) { return reinterpret_cast<const Bits*>(terms[i]); };
  for (u64 first = 0; first < elements; first += kTile) {
    const u64 length = elements - first < kTile ? elements - first : kTile;
    const Bits *a = term(0) + first, *last = term(count - 1) + first;
    Bits* out = reinterpret_cast<Bits*>(result) + first;
    if (count == 2) {
#pragma omp simd
      for (u64 i = 0; i < length; ++i) out[i] = F::round(0.0f + F::widen(a[i]) + F::widen(last[i]));
      continue;
    }
    float total[kTile];
    for (u64 i = 0; i < length; ++i) total[i] = 0.0f + F::widen(a[i]);
    for (u64 t = 1; t + 1 < count; ++t) {
      const Bits* next = term(t) + first;
      for (u64 i = 0; i < length; ++i) total[i] += F::widen(next[i]);
    }
#pragma omp simd
    for (u64 i = 0; i < length; ++i) out[i] = F::round(total[i] + F::widen(last[i]));
  }
}

// A pointer is null where the caller left the tensor out.
struct Norm {
  const char *residual, *add_in, *weight;
  char *residual_out, *norm;
  double eps, weight_bias;
};

// The residual and the norm of the row that starts `at` elements into the tensors.
template <class F>
INLINE void add_and_norm(const Norm& args, const char* sums, u64 at, u64 columns) {
  using Bits = typename F::Bits;
  const auto row = [&](const char* tensor) { return reinterpret_cast<const Bits*>(tensor) + at; };
  const Bits* total = reinterpret_cast<const Bits*>(sums);
  Bits* out = reinterpret_cast<Bits*>(args.residual_out) + at;
  if (args.add_in && args.residual) {
    const Bits *first = row(args.add_in), *second = row(args.residual);
#pragma omp simd
    for (u64 i = 0; i < columns; ++i) {
      out[i] = F::round(F::widen(total[i]) + F::widen(first[i]) + F::widen(second[i]));
    }
  } else if (args.add_in || args.residual) {
    const Bits* other = row(args.add_in ? args.add_in : args.residual);
#pragma omp simd
    for (u64 i = 0; i < columns; ++i) out[i] = F::round(F::widen(total[i]) + F::widen(other[i]));
  } else {
    std::memmove(out, total, columns * sizeof(Bits));
  }

  // In fp64 and in 16 fixed chains, so that every instruction set gives the same bits.
  double chain[16] = {}, squares = 0;
  const auto square = [&](u64 i) { return double{F::widen(out[i])} * F::widen(out[i]); };
  u64 done = 0;
  for (; done + 16 <= columns; done += 16) {
#pragma omp simd
    for (u64 i = 0; i < 16; ++i) chain[i] += square(done + i);
  }
  for (; done < columns; ++done) squares += square(done);
  for (const double part : chain) squares += part;

  const float factor = 1 / std::sqrt(squares / columns + args.eps), bias = args.weight_bias;
  const Bits* weight = reinterpret_cast<const Bits*>(args.weight);
  Bits* norm = reinterpret_cast<Bits*>(args.norm) + at;
#pragma omp simd
  for (u64 i = 0; i < columns; ++i) {
    norm[i] = F::round(F::widen(out[i]) * factor * (bias + F::widen(weight[i])));
  }
}

// One reduction of one format, compiled for one instruction set. Only sums have a norm.
struct Arithmetic {
  u64 element_bytes;
  void (*reduce)(const char* const* terms, u64 count, char* out, u64 elements);
  void (*add_and_norm)(const Norm&, const char* sums, u64 at, u64 columns);
};

#define INSTRUCTION_SET(Name, attributes)                                                     \
  template <class F>                                                                          \
  struct Name {                                                                               \
    attributes static void sum(const char* const* terms, u64 count, char* out, u64 n) {       \
      shm::sum<F>(terms, count, out, n);                                                      \
    }                                                                                         \
    attributes static void add_and_norm(const Norm& args, const char* sums, u64 at, u64 n) {  \
      shm::add_and_norm<F>(args, sums, at, n);                                                \
    }                                                                                         \
    static constexpr Arithmetic kAll = {sizeof(typename F::Bits), sum, add_and_norm};         \
  }

INSTRUCTION_SET(Baseline, );  // SSE2, or NEON
#if defined(__x86_64__)
INSTRUCTION_SET(Avx2, __attribute__((target("avx2"))));
INSTRUCTION_SET(Avx512, __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq"))));
#endif

// The best that this CPU has.
template <class F>
Arithmetic sums_of() {
#if defined(__x86_64__)
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (has_avx512) return Avx512<F>::kAll;
  if (__builtin_cpu_supports("avx2")) return Avx2<F>::kAll;
#endif
  return Baseline<F>::kAll;
}

}  // namespace commkit::shm
