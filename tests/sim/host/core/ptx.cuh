// csrc/core/ptx.cuh for the simulator: the one header that is swapped.
#pragma once
#include "machine.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define KERNEL(name, parameter)                                                       \
  static void name(const parameter);                                                  \
  extern "C" void entry(const void* args) { name(*static_cast<const Arguments*>(args)); } \
  extern "C" u64 argument_bytes() { return sizeof(Arguments); }                       \
  static void name(const parameter)
#define HAS_E4M3 0
#define HAS_E2M1 0

namespace commkit {

using sim::block_count, sim::block_index, sim::now_ns, sim::thread_index;
using sim::atomic_or, sim::cluster_arrive, sim::cluster_wait, sim::shuffle;

inline void sync_block() { sim::sync_block(false); }
inline bool sync_block_any(bool vote) { return sim::sync_block(vote); }
inline u32 shuffle_xor(u32 value, u32 mask) { return shuffle(value, thread_index() % kWarp ^ mask); }
inline void wait_for_prior_grid() {}
inline void launch_next_grid() {}
inline void fence_aliases() {}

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
Packet load_packet(const void* at) { return load(static_cast<const Packet*>(at)); }
template <bool>
void store_packet(void* at, Packet p) { store(static_cast<Packet*>(at), p); }

inline Packet load_relaxed(const Packet* at) {
  Packet p;
  return sim::load(at->word, p.word, 4, sim::kRelaxed), p;
}
inline u32 load_relaxed(const u32* at, sim::Order order = sim::kRelaxed) {
  u32 word;
  return sim::load(at, &word, 1, order), word;
}
inline u32 load_acquire(const u32* at) { return load_relaxed(at, sim::kSynchronising); }
inline void store_relaxed(Packet* at, Packet p) { sim::store(at->word, p.word, 4, sim::kRelaxed); }
inline void store_relaxed(u32* at, u32 word) { sim::store(at, &word, 1, sim::kRelaxed); }
inline void store_release(u32* at, u32 word) { sim::store(at, &word, 1, sim::kSynchronising); }

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float inverse_sqrt(float value) { return 1.0 / __builtin_sqrt(value); }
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

template <class T, class Value>
void multicast_store(T* at, Value value) {
  u32* copies[128];
  for (int i = sim::copies_of(at, copies); i--;) store_relaxed(reinterpret_cast<T*>(copies[i]), value);
}

// In fp32 and from the last rank down: the switch promises no order.
template <class E>
Packet multicast_sum(const Packet* at, E element) {
  constexpr bool kIsBf16 = __is_same(E, bf16);
  const auto widen = [](u32 half) { return kIsBf16 ? as_float(half << 16) : f16_to_float(half); };
  u32* copies[128];
  float low[4] = {}, high[4] = {};
  for (int i = sim::copies_of(at, copies); i--;) {
    const Packet p = load_relaxed(reinterpret_cast<Packet*>(copies[i]));
    for (int w = 0; w < 4; ++w) {
      low[w] += sizeof(E) == 4 ? as_float(p.word[w]) : widen(p.word[w] & 0xFFFF);
      high[w] += widen(p.word[w] >> 16);
    }
  }
  Packet sum;
  for (int w = 0; w < 4; ++w) {
    if constexpr (sizeof(E) == 4) sum.word[w] = as_bits(low[w]);
    else sum.word[w] = round_pair(low[w], high[w], element);
  }
  return sum;
}

}  // namespace commkit
