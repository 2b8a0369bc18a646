// What a simulated thread can ask of the machine.
#pragma once
#include "core/types.cuh"

namespace sim {
using commkit::u32;
using commkit::u64;

enum Order { kRelaxed, kRelease };

u32 thread_index();
u32 block_index();
u32 block_count();
u64 now_ns();
bool sync_block(bool vote);
u32 ballot(bool vote);
u32 shuffle(u32 value, u32 from);
void cluster_arrive();
void cluster_wait();
void wait_for_prior_grid();
void launch_next_grid();
void fence_aliases();  // only counted

// A block's shared memory is named by the address of a tag.
void* shared(const void* tag, u64 bytes);
u32* in_cluster(u32* shared, u32 block);
void poll();

// Accesses to the caller's tensors take effect at once, after this check.
void check(const void* at, u64 bytes, u64 alignment, bool writes);

// Accesses to windows go through the weak memory.
void load(const u32* at, u32* words, int count);
void store(u32* at, const u32* words, int count, Order order);
u64 load(const u64* at);  // these two never tear
void store(u64* at, u64 value);
u32 atomic_or(u32* at, u32 bits);
int copies_of(const void* multicast, u32** copies);
}  // namespace sim
