// Dispatch and combine. Only tokens travel, so neither takes longer for a larger `max_tokens`.
// A rank's first epoch tells the others how many tokens it has.
#pragma once
#include "collectives.h"

namespace commkit::shm {

using u8 = uint8_t;
using i32 = int32_t;

enum Route : u8 { kStays, kGoes, kBadId };  // as in commkit/core/experts.py

// Which tokens travel, as a Route for each token and rank.
struct Routes {
  u8* received;  // [max_tokens, ranks]
  u8* sent;      // [tokens, ranks]
  u64 tokens, max_tokens;
};

// A tensor whose rows travel with their tokens. One that was left out has no bytes.
struct Field {
  const char* given;
  char* delivered;
  u64 row_bytes;
};

struct Dispatch {
  const char* ids;
  i32* delivered_ids;
  u64 id_bytes, top_k, experts;
  Field fields[3];
  Routes routes;

  int64_t id(u64 token, u64 k) const {
    const u64 at = token * top_k + k;
    return id_bytes == 8 ? reinterpret_cast<const int64_t*>(ids)[at]
                         : reinterpret_cast<const i32*>(ids)[at];
  }
};

// The first `experts % ranks` ranks have one expert more.
inline u64 holder_of(u64 expert, u64 experts, u64 ranks) {
  const u64 fewest = experts / ranks, fuller = experts % ranks, edge = fuller * (fewest + 1);
  return expert < edge ? expert / (fewest + 1) : fuller + (expert - edge) / fewest;
}

// Fills the token's row of `sent`, and returns its ranks, a bit each.
inline u64 find_ranks(const Dispatch& args, u64 token, u64 ranks) {
  u8* row = args.routes.sent + token * ranks;
  u64 found = 0;
  for (u64 k = 0; k < args.top_k; ++k) {
    const int64_t id = args.id(token, k);
    if (id < -1 || id >= static_cast<int64_t>(args.experts)) {
      std::memset(row, kBadId, ranks);
      return 0;
    }
    if (id >= 0) found |= u64{1} << holder_of(id, args.experts, ranks);
  }
  for (u64 rank = 0; rank < ranks; ++rank) row[rank] = found >> rank & 1 ? kGoes : kStays;
  return found;
}

// A token in a slot: its ranks, its ids, and its fields. shm_experts.py makes sure that one fits.
inline u64 record_bytes(const Dispatch& args) {
  u64 bytes = sizeof(u64) + args.top_k * sizeof(i32);
  for (const Field& field : args.fields) bytes += field.row_bytes;
  return (bytes + 63) / 64 * 64;
}

inline void write_record(const Dispatch& args, u64 token, u64 ranks, char* record) {
  const u64 holders = find_ranks(args, token, ranks);
  std::memcpy(record, &holders, sizeof holders);
  if (!holders) return;
  i32* ids = reinterpret_cast<i32*>(record + sizeof holders);
  for (u64 k = 0; k < args.top_k; ++k) ids[k] = args.id(token, k);
  u64 at = sizeof holders + args.top_k * sizeof(i32);
  for (const Field& field : args.fields) {
    copy(record, at, field.given, token * field.row_bytes, field.row_bytes);
    at += field.row_bytes;
  }
}

inline void deliver(const Dispatch& args, const char* record, u64 row) {
  const u64 ids_bytes = args.top_k * sizeof(i32);
  std::memcpy(args.delivered_ids + row * args.top_k, record + sizeof(u64), ids_bytes);
  u64 at = sizeof(u64) + ids_bytes;
  for (const Field& field : args.fields) {
    copy(field.delivered, row * field.row_bytes, record, at, field.row_bytes);
    at += field.row_bytes;
  }
}

inline bool dispatch(Exchange& all, const Dispatch& args) {
  const Routes& routes = args.routes;
  const u64 record = record_bytes(args), step = all.slot_bytes / record;
  std::fill_n(args.delivered_ids, all.size * routes.max_tokens * args.top_k, -1);
  std::fill_n(routes.received, routes.max_tokens * all.size, kStays);
  u64 first = 0, longest = 0;
  do {
    for (u64 token = first; token < std::min(first + step, routes.tokens); ++token) {
      write_record(args, token, all.size, all.outbox() + (token - first) * record);
    }
    if (!all.trade(routes.tokens)) return false;
    for (u64 sender = 0; sender < all.size; ++sender) {
      for (u64 token = first; token < std::min(first + step, all.longest(sender)); ++token) {
        const char* theirs = all.inbox(sender) + (token - first) * record;
        if (!(*reinterpret_cast<const u64*>(theirs) >> all.rank & 1)) continue;
        deliver(args, theirs, sender * routes.max_tokens + token);
        routes.received[token * all.size + sender] = kGoes;
      }
      longest = std::max(longest, all.longest(sender));
    }
  } while ((first += step) < longest);
  return true;
}

// Of a token's rows, of which there may be none. 0xFF bytes are NaN in every format.
inline void sum_token(const Arithmetic& math, const char** terms, u64 count, bool has_bad_id,
                      char* out, u64 row_bytes) {
  if (count < 2) {
    std::memset(out, has_bad_id ? 0xFF : 0, row_bytes);
    if (!count) return;
    terms[count++] = out;
  }
  math.reduce(terms, count, out, row_bytes / math.element_bytes);
}

// A row must fit the part of a slot that is meant for one rank.
inline bool combine(Exchange& all, const Arithmetic& math, const char* x, char* out, u64 row_bytes,
                    const Routes& routes) {
  const u64 part = part_bytes(all), step = part / row_bytes;
  const auto own_row = [&](u64 sender, u64 token) {
    return x + (sender * routes.max_tokens + token) * row_bytes;
  };
  u64 first = 0, longest = 0;
  do {
    for (u64 token = first; token < std::min(first + step, routes.max_tokens); ++token) {
      for (u64 sender = 0; sender < all.size; ++sender) {
        if (sender == all.rank || routes.received[token * all.size + sender] != kGoes) continue;
        const u64 at = sender * part + (token - first) * row_bytes;
        copy(all.outbox(), at, own_row(sender, token), 0, row_bytes);
      }
    }
    if (!all.trade(routes.tokens)) return false;
    for (u64 token = first; token < std::min(first + step, routes.tokens); ++token) {
      const u8* sent = routes.sent + token * all.size;
      const char* terms[kMaxRanks];
      u64 count = 0;
      for (u64 peer = 0; peer < all.size; ++peer) {
        if (sent[peer] != kGoes) continue;
        const char* returned = all.inbox(peer) + all.rank * part + (token - first) * row_bytes;
        terms[count++] = peer == all.rank ? own_row(peer, token) : returned;
      }
      sum_token(math, terms, count, sent[0] == kBadId, out + token * row_bytes, row_bytes);
    }
    for (u64 peer = 0; peer < all.size; ++peer) longest = std::max(longest, all.longest(peer));
  } while ((first += step) < longest);
  return true;
}

}  // namespace commkit::shm
