// Everything that only a GPU can do. The simulator swaps this one header for a host version.
#pragma once
#include "core/types.cuh"

#define DEVICE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll(count))
#define NO_UNROLL UNROLL_BY(1)
#define KERNEL(parameter)                                                             \
  extern "C" __global__ __launch_bounds__(kThreads, kBlocksPerSm) void KERNEL_NAME( \
      const __grid_constant__ parameter)

#define HAS_E4M3 (__CUDA_ARCH__ >= 890)
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL) || defined(__CUDA_ARCH_FEAT_SM121_ALL)
#define HAS_E2M1 1
#else
#define HAS_E2M1 0
#endif

// Accesses take their condition as a predicate. Around a branch the compiler would work out each
// address anew, and short kernels are bound by their instruction count.
#define WORDS(constraint, p) \
  constraint(p.word[0]), constraint(p.word[1]), constraint(p.word[2]), constraint(p.word[3])
#define WHEN(operand, text) "{ .reg .pred p; setp.ne.u32 p, " operand ", 0; @p " text "; }"
#define LOAD_PACKET(instruction, p, at, when)                       \
  asm volatile(WHEN("%5", instruction " {%0,%1,%2,%3}, [%4]")        \
               : WORDS("+r", p) : "l"(at), "r"(u32{when}) : "memory")
#define STORE_PACKET(instruction, at, p, when)                      \
  asm volatile(WHEN("%5", instruction " [%0], {%1,%2,%3,%4}")        \
               :: "l"(at), WORDS("r", p), "r"(u32{when}) : "memory")
#define LOAD_WORD(instruction, constraint, value, at, when) \
  asm volatile(WHEN("%2", instruction " %0, [%1]")          \
               : "+" constraint(value) : "l"(at), "r"(u32{when}) : "memory")
#define STORE_WORD(instruction, constraint, at, value, when) \
  asm volatile(WHEN("%2", instruction " [%0], %1")           \
               :: "l"(at), constraint(value), "r"(u32{when}) : "memory")

namespace commkit {

// Threads

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
DEVICE bool sync_warp_any(bool vote) { return __syncwarp(), __any_sync(~0u, vote); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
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

// Releases shared memory alone where the compiler can: a full fence waits for the L2 cache.
DEVICE void cluster_arrive() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;"
               "barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
#endif
}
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
DEVICE void load_packet(Packet& p, const void* at, bool when) {
  if constexpr (kStreamed) LOAD_PACKET("ld.global.cs.v4.b32", p, at, when);
  else LOAD_PACKET("ld.global.v4.b32", p, at, when);
}
template <bool kStreamed>
DEVICE void store_packet(void* at, Packet p, bool when = true) {
  if constexpr (kStreamed) STORE_PACKET("st.global.cs.v4.b32", at, p, when);
  else STORE_PACKET("st.global.v4.b32", at, p, when);
}

// Memory that other GPUs touch: all at system scope

DEVICE void load_relaxed(Packet& p, const Packet* at, bool when) {
  LOAD_PACKET("ld.relaxed.sys.global.v4.b32", p, at, when);
}
DEVICE void store_relaxed(Packet* at, Packet p, bool when) {
  STORE_PACKET("st.relaxed.sys.global.v4.b32", at, p, when);
}
DEVICE u32 load_relaxed(const u32* at, bool when = true) {
  u32 value = 0;
  LOAD_WORD("ld.relaxed.sys.global.u32", "r", value, at, when);
  return value;
}
DEVICE u32 load_acquire(const u32* at, bool when = true) {
  u32 value = 0;
  LOAD_WORD("ld.acquire.sys.global.u32", "r", value, at, when);
  return value;
}
DEVICE void store_relaxed(u32* at, u32 value, bool when = true) {
  STORE_WORD("st.relaxed.sys.global.u32", "r", at, value, when);
}
DEVICE u64 load_relaxed(const u64* at, bool when = true) {
  u64 value = 0;
  LOAD_WORD("ld.relaxed.sys.global.u64", "l", value, at, when);
  return value;
}
DEVICE u64 load_acquire(const u64* at) {
  u64 value = 0;
  LOAD_WORD("ld.acquire.sys.global.u64", "l", value, at, true);
  return value;
}
DEVICE void store_relaxed(u64* at, u64 value, bool when = true) {
  STORE_WORD("st.relaxed.sys.global.u64", "l", at, value, when);
}
DEVICE void store_release(u32* at, u32 value, bool when = true) {
  STORE_WORD("st.release.sys.global.u32", "r", at, value, when);
}

// For words that only this GPU changes.
DEVICE u32 atomic_or(u32* at, u32 bits, bool when = true) {
  u32 old = 0;
  asm volatile(WHEN("%3", "atom.relaxed.gpu.global.or.b32 %0, [%1], %2")
               : "+r"(old) : "l"(at), "r"(bits), "r"(u32{when}) : "memory");
  return old;
}

// For a counter in the block's shared memory. Returns its old value.
DEVICE u32 count_in_block(u32* shared) { return atomicAdd(shared, 1); }

// Multicast addresses (sm_90)

// Orders accesses to one buffer through its unicast and its multicast address.
DEVICE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

DEVICE void multicast_store(Packet* at, Packet p, bool when) {
  STORE_PACKET("multimem.st.relaxed.sys.global.v4.f32", at, p, when);
}
DEVICE void multicast_store(u32* at, u32 value, bool when) {
  STORE_WORD("multimem.st.relaxed.sys.global.b32", "r", at, value, when);
}
DEVICE void multicast_sum(Packet& p, const Packet* at, bool when, bf16) {
  LOAD_PACKET("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2", p, at, when);
}
DEVICE void multicast_sum(Packet& p, const Packet* at, bool when, f16) {
  LOAD_PACKET("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.f16x2", p, at, when);
}
DEVICE void multicast_sum(Packet& p, const Packet* at, bool when, f32) {
  LOAD_PACKET("multimem.ld_reduce.relaxed.sys.global.add.v4.f32", p, at, when);
}

// Numbers. Conversions round to nearest even; `low` goes to the low bits.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }

DEVICE float quick_exponential(float value) { return __expf(value); }
DEVICE float round_to_even(float value) { return rintf(value); }
DEVICE u32 count_bits(u32 bits) { return __popc(bits); }

// By way of fp64, so that the result is the nearest fp32 number, as on a CPU.
DEVICE float exponential(float value) { return exp(static_cast<double>(value)); }
DEVICE float logarithm(float value) { return log(static_cast<double>(value)); }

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

// The same bits as a sum in fp32 that is then rounded, since fp32 has twice the precision and two.
DEVICE u32 add_pairs(u32 a, u32 b, f16) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 add_pairs(u32 a, u32 b, bf16) {
  asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(0x3F803F80));
  return a;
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
