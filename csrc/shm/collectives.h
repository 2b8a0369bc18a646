// The collectives, in chunks that stay in the cache. Sizes are in bytes. Each returns false if the
// exchange has failed, and takes at least one epoch, in which the ranks compare their calls.
#pragma once
#include <algorithm>

#include "arithmetic.h"

namespace commkit::shm {

// Up to this, every rank sums everything: one epoch, where a split takes two.
constexpr u64 kOneShotBytes = 32 << 10;

// Consecutive parts of a tensor, one for each rank.
struct Shards {
  u64 begin[kMaxRanks], size[kMaxRanks], longest = 0;

  Shards(const u64* sizes, u64 ranks) {
    for (u64 rank = 0, end = 0; rank < ranks; end += sizes[rank++]) {
      begin[rank] = end, size[rank] = sizes[rank], longest = std::max(longest, sizes[rank]);
    }
  }
  // Of the chunk that starts `at` bytes into a shard.
  u64 chunk(u64 rank, u64 at, u64 most) const {
    return at < size[rank] ? std::min(most, size[rank] - at) : 0;
  }
};

inline void copy(char* to, u64 to_at, const char* from, u64 from_at, u64 bytes) {
  if (bytes && to + to_at != from + from_at) std::memcpy(to + to_at, from + from_at, bytes);
}

// The part of a slot that is meant for one rank.
inline u64 part_bytes(const Exchange& all) { return all.slot_bytes / all.size / 64 * 64; }

// `x` may be this rank's own shard of `out`.
inline bool all_gather(Exchange& all, const char* x, char* out, const Shards& shards) {
  u64 at = 0;
  do {
    const u64 own = shards.chunk(all.rank, at, all.slot_bytes);
    copy(all.outbox(), 0, x, at, own);
    copy(out, shards.begin[all.rank] + at, x, at, own);
    if (!all.trade()) return false;
    for (u64 peer = 0; peer < all.size; ++peer) {
      const u64 bytes = peer == all.rank ? 0 : shards.chunk(peer, at, all.slot_bytes);
      copy(out, shards.begin[peer] + at, all.inbox(peer), 0, bytes);
    }
  } while ((at += all.slot_bytes) < shards.longest);
  return true;
}

inline bool reduce_scatter(Exchange& all, const Arithmetic& math, const char* x, char* out,
                           const Shards& shards) {
  const u64 part = part_bytes(all);
  u64 at = 0;
  do {
    for (u64 peer = 0; peer < all.size; ++peer) {
      const u64 bytes = peer == all.rank ? 0 : shards.chunk(peer, at, part);
      copy(all.outbox(), peer * part, x, shards.begin[peer] + at, bytes);
    }
    if (!all.trade()) return false;
    if (const u64 bytes = shards.chunk(all.rank, at, part)) {
      const char* terms[kMaxRanks];
      for (u64 peer = 0; peer < all.size; ++peer) terms[peer] = all.inbox(peer) + all.rank * part;
      terms[all.rank] = x + shards.begin[all.rank] + at;
      math.reduce(terms, all.size, out + at, bytes / math.element_bytes);
    }
  } while ((at += part) < shards.longest);
  return true;
}

// Each rank sums one shard, and returns the sum over the terms that it was sent. A cache line then
// has one holder at a time. Between an EPYC's core complexes, a gather took five times as long.
inline bool two_shot(Exchange& all, const Arithmetic& math, const char* x, char* out, u64 bytes) {
  u64 sizes[kMaxRanks];
  const u64 each = ((bytes + all.size - 1) / all.size + 63) / 64 * 64, part = part_bytes(all);
  for (u64 rank = 0; rank < all.size; ++rank) {
    sizes[rank] = std::min(each, bytes - std::min(bytes, rank * each));
  }
  const Shards shards(sizes, all.size);
  const u64 own = shards.begin[all.rank];
  const char* sums = all.outbox();
  if (!reduce_scatter(all, math, x, out + own, shards)) return false;
  for (u64 peer = 0; peer < all.size; ++peer) {
    if (peer != all.rank) copy(all.inbox(peer), all.rank * part, out, own, sizes[all.rank]);
  }
  if (!all.trade()) return false;
  for (u64 peer = 0; peer < all.size; ++peer) {
    if (peer != all.rank) copy(out, shards.begin[peer], sums, peer * part, sizes[peer]);
  }
  return true;
}

// Of at most a part for each rank. `out` may be `x`.
inline bool reduce_chunk(Exchange& all, const Arithmetic& math, const char* x, char* out,
                         u64 bytes) {
  if (bytes * (all.size - 1) > kOneShotBytes) return two_shot(all, math, x, out, bytes);
  copy(all.outbox(), 0, x, 0, bytes);
  if (!all.trade()) return false;
  const char* terms[kMaxRanks];
  for (u64 peer = 0; peer < all.size; ++peer) terms[peer] = peer == all.rank ? x : all.inbox(peer);
  math.reduce(terms, all.size, out, bytes / math.element_bytes);
  return true;
}

inline bool all_reduce(Exchange& all, const Arithmetic& math, const char* x, char* out, u64 bytes) {
  const u64 most = part_bytes(all) * all.size;
  for (u64 at = 0; at < bytes; at += most) {
    if (!reduce_chunk(all, math, x + at, out + at, std::min(most, bytes - at))) return false;
  }
  return true;
}

// Norms each chunk's rows while their sums are in the cache. `reduced` may be null.
inline bool all_reduce_norm(Exchange& all, const Arithmetic& math, const char* x, char* reduced,
                            u64 bytes, u64 columns, const Norm& norm) {
  const u64 row = columns * math.element_bytes;
  const u64 most = std::max<u64>(1, part_bytes(all) * all.size / row) * row;
  char* sums = reduced ? reduced : norm.norm;
  for (u64 first = 0; first < bytes; first += most) {
    const u64 length = std::min(most, bytes - first);
    if (!all_reduce(all, math, x + first, sums + first, length)) return false;
    for (u64 at = first; at < first + length; at += row) {
      math.add_and_norm(norm, sums + at, at / math.element_bytes, columns);
    }
  }
  return true;
}

// Each rank knows only its own sizes. A part starts with its size, and the first epoch tells all
// ranks how many they take.
inline bool all_to_all(Exchange& all, const char* x, char* out, const Shards& sent,
                       const Shards& received) {
  const u64 part = part_bytes(all), most = part - 64;
  u64 at = 0, longest = 0;
  do {
    for (u64 peer = 0; peer < all.size; ++peer) {
      std::memcpy(all.outbox() + peer * part, &sent.size[peer], sizeof(u64));
      const u64 bytes = peer == all.rank ? 0 : sent.chunk(peer, at, most);
      copy(all.outbox(), peer * part + 64, x, sent.begin[peer] + at, bytes);
    }
    if (!all.trade(sent.longest)) return false;
    for (u64 peer = 0; peer < all.size; ++peer) {
      const char* theirs = all.inbox(peer) + all.rank * part;
      if (std::memcmp(theirs, &received.size[peer], sizeof(u64))) {
        return all.fail(kMismatch, u64{1} << peer);
      }
      const u64 to = received.begin[peer] + at, bytes = received.chunk(peer, at, most);
      if (peer == all.rank) copy(out, to, x, sent.begin[peer] + at, bytes);
      else copy(out, to, theirs, 64, bytes);
      longest = std::max(longest, all.longest(peer));
    }
  } while ((at += most) < longest);
  return true;
}

}  // namespace commkit::shm
