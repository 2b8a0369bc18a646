// Everything that only a GPU can do. The simulator swaps this one header for a host version.
#pragma once
#include "core/types.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(name, parameter)                                                \
  extern "C" __global__ __launch_bounds__(kThreads, kBlocksPerSm) void name( \
      const __grid_constant__ parameter)

#define HAS_E4M3 (__CUDA_ARCH__ >= 890)
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL) || defined(__CUDA_ARCH_FEAT_SM121_ALL)
#define HAS_E2M1 1
#else
#define HAS_E2M1 0
#endif

#define PACKET_OUT(p) "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
#define PACKET_IN(p) "r"(p.word[0]), "r"(p.word[1]), "r"(p.word[2]), "r"(p.word[3])
#define LOAD_PACKET(instruction, p, at) \
  asm volatile(instruction " {%0,%1,%2,%3}, [%4];" : PACKET_OUT(p) : "l"(at) : "memory")
#define STORE_PACKET(instruction, at, p) \
  asm volatile(instruction " [%0], {%1,%2,%3,%4};" ::"l"(at), PACKET_IN(p) : "memory")

namespace commkit {

// Threads

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
DEVICE u32 shuffle(u32 value, u32 from) { return __shfl_sync(~0u, value, from); }
DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }

// The block's one instance of T.
template <class T>
DEVICE T& block_shared() {
  __shared__ T instance;
  return instance;
}

DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Both do nothing in a launch that is not a dependent one.
DEVICE void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void launch_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Clusters (sm_90)

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Writes the word that lies at `shared` in another block of the cluster.
DEVICE void store_in_cluster(u32* shared, u32 block, u32 value) {
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
      "  st.relaxed.cluster.shared::cluster.u32 [at], %2; }" ::"r"(
          static_cast<u32>(__cvta_generic_to_shared(shared))),
      "r"(block), "r"(value)
      : "memory");
}
DEVICE u32 load_from_cluster(const u32* shared) {
  u32 value;
  asm volatile("ld.relaxed.cluster.shared::cta.u32 %0, [%1];"
               : "=r"(value)
               : "r"(static_cast<u32>(__cvta_generic_to_shared(shared)))
               : "memory");
  return value;
}

// The caller's tensors

template <class T>
DEVICE T load(const T* at) { return *at; }
template <class T>
DEVICE void store(T* at, T value) { *at = value; }

// Streamed data is the first to leave the cache, which keeps the mailboxes in it.
template <bool kStreamed>
DEVICE Packet load_packet(const void* at) {
  Packet p;
  if constexpr (kStreamed) LOAD_PACKET("ld.global.cs.v4.b32", p, at);
  else LOAD_PACKET("ld.global.v4.b32", p, at);
  return p;
}
template <bool kStreamed>
DEVICE void store_packet(void* at, Packet p) {
  if constexpr (kStreamed) STORE_PACKET("st.global.cs.v4.b32", at, p);
  else STORE_PACKET("st.global.v4.b32", at, p);
}

// Memory that other GPUs touch: all at system scope

DEVICE Packet load_relaxed(const Packet* at) {
  Packet p;
  LOAD_PACKET("ld.relaxed.sys.global.v4.b32", p, at);
  return p;
}
DEVICE void store_relaxed(Packet* at, Packet p) {
  STORE_PACKET("st.relaxed.sys.global.v4.b32", at, p);
}
DEVICE u32 load_relaxed(const u32* at) {
  u32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
DEVICE u32 load_acquire(const u32* at) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
DEVICE void store_relaxed(u32* at, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}
DEVICE void store_release(u32* at, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

// For words that only this GPU changes.
DEVICE u32 atomic_or(u32* at, u32 bits) {
  u32 old;
  asm volatile("atom.relaxed.gpu.global.or.b32 %0, [%1], %2;"
               : "=r"(old) : "l"(at), "r"(bits) : "memory");
  return old;
}

// Multicast addresses (sm_90)

// Orders accesses to one buffer through its unicast and its multicast address.
DEVICE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

DEVICE void multicast_store(Packet* at, Packet p) {
  STORE_PACKET("multimem.st.relaxed.sys.global.v4.f32", at, p);
}
DEVICE void multicast_store(u32* at, u32 value) {
  asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}
DEVICE Packet multicast_sum(const Packet* at, bf16) {
  Packet p;
  LOAD_PACKET("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2", p, at);
  return p;
}
DEVICE Packet multicast_sum(const Packet* at, f16) {
  Packet p;
  LOAD_PACKET("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.f16x2", p, at);
  return p;
}
DEVICE Packet multicast_sum(const Packet* at, f32) {
  Packet p;
  LOAD_PACKET("multimem.ld_reduce.relaxed.sys.global.add.v4.f32", p, at);
  return p;
}

// Numbers. Conversions round to nearest even; `low` goes to the low bits.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE u32 round_pair(float low, float high, f16) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 round_pair(float low, float high, bf16) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if HAS_E4M3
DEVICE u32 e4m3_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

#if HAS_E2M1
DEVICE u32 e2m1_pair(float low, float high) {
  u32 pair;
  asm("{ .reg .b8 codes; cvt.rn.satfinite.e2m1x2.f32 codes, %1, %2; cvt.u32.u8 %0, codes; }"
      : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

}  // namespace commkit
