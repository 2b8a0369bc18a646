// Every access is checked, and stores land late. Only machine.cpp includes this.
#pragma once
#include <algorithm>
#include <cstring>

#include "state.h"

namespace sim {
namespace {

const Region& region_of(const void* at, u64 bytes, u64 alignment) {
  const u64 address = reinterpret_cast<u64>(at);
  if (!thread->waited) fail("an access before the wait for the prior grid");
  if (address % alignment) fail("a misaligned access");
  const Region* found = nullptr;
  for (const Region& region : machine->regions) {
    const bool inside = address >= region.begin && address + bytes <= region.begin + region.bytes;
    if (inside && (!found || region.kind > found->kind)) found = &region;
  }
  if (!found) fail("an access outside every buffer");
  return *found;
}

const Region& shared_region_of(const u32* at, int count) {
  const Region& region = region_of(at, 4 * count, 4 * count);
  if (region.kind == kMulticast) fail("an ordinary access to a multicast address");
  if (region.kind < kWindow) fail("a system-scope access outside the windows");
  return region;
}

template <class Picks>
void land(Block& from, Picks picks) {
  for (auto it = from.pending.begin(); it != from.pending.end();) {
    if (!picks(it->second)) {
      ++it;
      continue;
    }
    std::memcpy(it->first, &it->second.value, it->second.bytes);
    machine->origins[it->first] = {it->second.trips, it->second.launch};
    ++machine->progress;
    it = from.pending.erase(it);
  }
}

}  // namespace

void check(const void* at, u64 bytes, u64 alignment, bool writes) {
  const Region& region = region_of(at, bytes, alignment);
  if (region.kind > kOutput) fail("a plain access to a window");
  if (writes && region.kind == kInput) fail("a store to an input");
  if (writes && block->signalled) fail("a store after the signal to the next grid");
  if (region.rank < 0 || region.rank == block->stream->rank) return;
  launch().counts->sent_bytes += bytes;
  for (const auto& [id, owner] : machine->streams) {
    const bool runs = owner.rank == region.rank && owner.next_block > 0;
    if (runs && owner.queue.front().number == launch().number) return;
  }
  fail("an access to a peer's tensor outside that peer's launch");
}

void load(const u32* at, u32* words, int count) {
  const bool remote = shared_region_of(at, count).rank != block->stream->rank;
  if (remote) launch().counts->sent_bytes += 4 * count;
  yield();
  for (int i = 0; i < count; ++i) {
    const auto own = block->pending.find(const_cast<u32*>(at + i));
    words[i] = own == block->pending.end() ? at[i] : own->second.value;
  }
  const auto origin = machine->origins.find(at);
  if (count > 1 && origin != machine->origins.end() && origin->second.launch == launch().number) {
    thread->trips = std::max(thread->trips, origin->second.trips);
    launch().counts->trips = std::max<u64>(launch().counts->trips, thread->trips);
  }
}

void store(u32* at, const u32* words, int count, Order order) {
  const Region& region = shared_region_of(at, count);
  const bool remote = region.kind == kWindow && region.rank != block->stream->rank;
  if (remote) launch().counts->sent_bytes += 4 * count;
  if (remote && count > 1) {
    const bool changes = block->peer >= 0 && block->peer != region.rank;
    launch().counts->peer_changes += changes && block->peer_since == block->passed;
    block->peer = region.rank, block->peer_since = block->passed;
  }
  if (order == kRelease) {  // releases this thread's stores, and all from before the barrier
    land(*block, [](const Pending& p) {
      return p.thread == thread_index() || p.barrier < block->passed;
    });
  }
  for (int i = 0; i < count; ++i) {  // a second store to a word replaces the first, in order
    const u32 trips = remote ? thread->trips + 1 : 0;
    block->pending[at + i] = {words[i], thread_index(), block->passed, trips, launch().number};
  }
  ++machine->progress;
}

u64 load(const u64* at) {
  u32* words = reinterpret_cast<u32*>(const_cast<u64*>(at));
  if (shared_region_of(words, 2).rank != block->stream->rank) launch().counts->sent_bytes += 8;
  yield();
  const auto own = block->pending.find(words);
  return own == block->pending.end() ? *at : own->second.value;
}

void store(u64* at, u64 value) {
  u32* words = reinterpret_cast<u32*>(at);
  const bool remote = shared_region_of(words, 2).rank != block->stream->rank;
  if (remote) launch().counts->sent_bytes += 8;
  block->pending[words] = {value, thread_index(), block->passed, remote, launch().number, 8};
  ++machine->progress;
}

u32 atomic_or(u32* at, u32 bits) {
  const auto is_state = [](const Region& region) { return region.kind == kState; };
  const bool are_on_host = std::any_of(machine->regions.begin(), machine->regions.end(), is_state);
  if (are_on_host != is_state(shared_region_of(at, 1))) fail("an atomic on host memory");
  const u32 old = *at;
  return *at |= bits, old;
}

int copies_of(const void* at, u32** copies) {
  const Region& multicast = region_of(at, 4, 4);
  if (multicast.kind != kMulticast) fail("a multicast instruction on an ordinary address");
  int count = 0;
  for (const Region& region : machine->regions) {
    const u64 address = region.begin + reinterpret_cast<u64>(at) - multicast.begin;
    if (region.kind == kWindow) copies[count++] = reinterpret_cast<u32*>(address);
  }
  return count;
}

}  // namespace sim
