// Packets as numbers.
#pragma once
#include "core/ptx.cuh"

namespace commkit {

constexpr int kPack = sizeof(Packet) / sizeof(Element);

template <class T>
DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T>
DEVICE T greater(T a, T b) { return a < b ? b : a; }

DEVICE float to_float(bf16 x) { return as_float(u32{x.bits} << 16); }
DEVICE float to_float(f16 x) { return f16_to_float(x.bits); }
DEVICE float to_float(f32 x) { return as_float(x.bits); }

// A packet's elements in fp32. The template keeps `byte` kernels from instantiating it.
template <class E = Element>
struct Widened {
  float at[kPack] = {};

  Widened() = default;
  DEVICE explicit Widened(Packet p) {
    constexpr int kPerWord = kPack / 4;
    UNROLL for (int i = 0; i < kPack; ++i) {
      const u32 bits = p.word[i / kPerWord] >> (i % kPerWord * 16);
      at[i] = to_float(E{static_cast<typename E::Bits>(bits)});
    }
  }

  DEVICE void add(Packet p) {
    const Widened other(p);
    UNROLL for (int i = 0; i < kPack; ++i) at[i] += other.at[i];
  }

  // The product is rounded before it is added: kernels compile without contraction.
  DEVICE void add(Packet p, float factor) {
    const Widened other(p);
    UNROLL for (int i = 0; i < kPack; ++i) at[i] += factor * other.at[i];
  }

  DEVICE void scale(float factor) {
    UNROLL for (int i = 0; i < kPack; ++i) at[i] *= factor;
  }

  DEVICE float sum_of_squares() const {
    float sum = 0;
    UNROLL for (int i = 0; i < kPack; ++i) sum = multiply_add(at[i], at[i], sum);
    return sum;
  }

  // As bits, which order like the magnitudes and put NaN on top.
  DEVICE u32 largest_magnitude() const {
    u32 largest = 0;
    UNROLL for (int i = 0; i < kPack; ++i) largest = greater(largest, as_bits(at[i]) << 1 >> 1);
    return largest;
  }

  DEVICE Packet rounded() const {
    Packet p;
    UNROLL for (int w = 0; w < 4; ++w) {
      if constexpr (sizeof(E) == 4) p.word[w] = as_bits(at[w]);
      else p.word[w] = round_pair(at[2 * w], at[2 * w + 1], E{});
    }
    return p;
  }
};

using Floats = Widened<>;

DEVICE Packet negative_zeros() {
  constexpr u32 kSigns = kPack == 8 ? 0x80008000 : 0x80000000;
  return {{kSigns, kSigns, kSigns, kSigns}};
}

template <class E = Element>
DEVICE Packet rounded_sum(Packet a, Packet b) {
  UNROLL for (int w = 0; w < 4; ++w) {
    if constexpr (sizeof(E) == 4) a.word[w] = as_bits(as_float(a.word[w]) + as_float(b.word[w]));
    else a.word[w] = add_pairs(a.word[w], b.word[w], E{});
  }
  return a;
}

}  // namespace commkit
