// csrc/core/ptx.cuh for the simulator: the one header that is swapped.
#pragma once
#include "machine.h"

#define DEVICE inline
#define OUT_OF_LINE inline
#define UNROLL
#define UNROLL_BY(count)
#define NO_UNROLL
#define KERNEL(parameter)                                                                   \
  static void kernel(const parameter);                                                      \
  extern "C" void entry(const void* args) { kernel(*static_cast<const Arguments*>(args)); } \
  extern "C" u64 argument_bytes() { return sizeof(Arguments); }                             \
  static void kernel(const parameter)
#define HAS_E4M3 0
#define HAS_E2M1 0

namespace commkit {

using sim::block_count, sim::block_index, sim::now_ns, sim::thread_index;
using sim::cluster_arrive, sim::cluster_wait, sim::shuffle, sim::ballot;
using sim::launch_next_grid, sim::wait_for_prior_grid;

inline void sync_block() { sim::sync_block(false); }
inline bool sync_block_any(bool vote) { return sim::sync_block(vote); }
inline u32 shuffle_xor(u32 value, u32 mask) {
  return shuffle(value, thread_index() % kWarp ^ mask);
}
inline bool sync_warp_any(bool vote) { return ballot(vote); }
inline void fence_aliases() { sim::fence_aliases(); }

template <class T>
T& block_shared() {
  static char tag;
  return *static_cast<T*>(sim::shared(&tag, sizeof(T)));
}
inline void store_in_cluster(u32* shared, u32 block, u32 value) {
  *sim::in_cluster(shared, block) = value;
}
inline u32 load_from_cluster(const u32* shared) { return sim::poll(), *shared; }

template <class T>
T load(const T* at) { return sim::check(at, sizeof(T), sizeof(T), false), *at; }
template <class T>
void store(T* at, T value) { sim::check(at, sizeof(T), sizeof(T), true), *at = value; }
template <bool>
void load_packet(Packet& p, const void* at, bool when) {
  if (when) p = load(static_cast<const Packet*>(at));
}
template <bool>
void store_packet(void* at, Packet p, bool when = true) {
  if (when) store(static_cast<Packet*>(at), p);
}

inline void load_relaxed(Packet& p, const Packet* at, bool when) {
  if (when) sim::load(at->word, p.word, 4);
}
inline u32 load_relaxed(const u32* at, bool when = true) {
  u32 word = 0;
  if (when) sim::load(at, &word, 1);
  return word;
}
inline u32 load_acquire(const u32* at, bool when = true) { return load_relaxed(at, when); }
inline void store_relaxed(Packet* at, Packet p, bool when) {
  if (when) sim::store(at->word, p.word, 4, sim::kRelaxed);
}
inline void store_relaxed(u32* at, u32 word, bool when = true) {
  if (when) sim::store(at, &word, 1, sim::kRelaxed);
}
inline u64 load_relaxed(const u64* at, bool when = true) { return when ? sim::load(at) : 0; }
inline u64 load_acquire(const u64* at) { return load_relaxed(at); }
inline void store_relaxed(u64* at, u64 value, bool when = true) {
  if (when) sim::store(at, value);
}
inline void store_release(u32* at, u32 word, bool when = true) {
  if (when) sim::store(at, &word, 1, sim::kRelease);
}
inline u32 atomic_or(u32* at, u32 bits, bool when = true) {
  return when ? sim::atomic_or(at, bits) : 0;
}

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float inverse_sqrt(float value) { return 1.0 / __builtin_sqrt(value); }
inline u32 count_in_block(u32* shared) { return (*shared)++; }
inline float quick_exponential(float value) { return __builtin_expf(value); }
inline float round_to_even(float value) { return __builtin_rintf(value); }
inline u32 count_bits(u32 bits) { return __builtin_popcount(bits); }
inline float exponential(float value) { return __builtin_exp(value); }
inline float logarithm(float value) { return __builtin_log(value); }
inline float f16_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 round_one(float x, f16) {
  return x != x ? 0x7FFF : __builtin_bit_cast(u16, static_cast<_Float16>(x));
}
inline u32 round_one(float x, bf16) {
  return x != x ? 0x7FFF : (as_bits(x) + 0x7FFF + (as_bits(x) >> 16 & 1)) >> 16;
}
template <class Half>
u32 round_pair(float low, float high, Half half) {
  return round_one(low, half) | round_one(high, half) << 16;
}

inline float widen(u32 half, f16) { return f16_to_float(half); }
inline float widen(u32 half, bf16) { return as_float(half << 16); }
template <class Half>
u32 add_pairs(u32 a, u32 b, Half h) {
  return round_pair(widen(a, h) + widen(b, h), widen(a >> 16, h) + widen(b >> 16, h), h);
}

template <class T>
void multicast_store(T* at, T value, bool when) {
  u32* copies[128];
  for (int i = when ? sim::copies_of(at, copies) : 0; i--;) {
    store_relaxed(reinterpret_cast<T*>(copies[i]), value, true);
  }
}

// From the last rank down: the switch promises no order.
template <class E>
void multicast_sum(Packet& sum, const Packet* at, bool when, E element) {
  if (!when) return;
  u32* copies[128];
  sum = {};
  for (int i = sim::copies_of(at, copies); i--;) {
    Packet p;
    load_relaxed(p, reinterpret_cast<Packet*>(copies[i]), true);
    for (int w = 0; w < 4; ++w) {
      u32& total = sum.word[w];
      if constexpr (sizeof(E) == 4) total = as_bits(as_float(total) + as_float(p.word[w]));
      else total = add_pairs(total, p.word[w], element);
    }
  }
}

}  // namespace commkit
