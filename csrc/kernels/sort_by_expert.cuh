// Gives each delivered token a row for each of its experts here, ordered by expert and then token.
//
// A block has a run of tokens. It counts all ids for itself, so no block waits for another.
#pragma once
#include "core/tile.cuh"

namespace commkit {

struct Arguments {
  const i32* ids;
  const float* weights;  // null for ones
  const u8* source[kParts];  // the rows, and their scales
  u8* target[kParts];
  u32 bytes[kParts];
  i32 *sorted_ids, *offsets, *places;
  float* sorted_weights;
  u32 top_k, first_expert, experts;
  u32 capacity;  // the rows of each target
  Matrix matrix;
  Team team;
};

struct Counts {
  u32 rows[kMostExperts];
  u32 next[kMostExperts];  // each expert's row for the block's next token
  u32 used;
  u32 places[kWarp], place_count;  // of the current token
};

// The expert's number here, or at least `experts` if it is not ours or the token has named it.
DEVICE u32 new_expert_at(const Arguments& args, u64 token, u32 k) {
  const i32* ids = args.ids + token * args.top_k;
  const i32 id = load(ids + k);
  u32 expert = id - args.first_expert;
  for (u32 before = 0; before < k && expert < args.experts; ++before) {
    if (load(ids + before) == id) expert = args.experts;
  }
  return expert;
}

DEVICE void count_rows(const Arguments& args, Counts& counts, u32 first_token) {
  for (u32 e = thread_index(); e < args.experts; e += kThreads) counts.rows[e] = counts.next[e] = 0;
  if (thread_index() == 0) counts.used = 0;
  sync_block();
  for (u32 at = thread_index(); at < args.matrix.rows * args.top_k; at += kThreads) {
    const u32 token = at / args.top_k, expert = new_expert_at(args, token, at % args.top_k);
    if (expert >= args.experts) continue;
    count_in_block(counts.rows + expert);
    if (token < first_token) count_in_block(counts.next + expert);
  }
  sync_block();
  for (u32 e = thread_index(); e < args.experts; e += kThreads) {
    u32 start = 0;
    for (u32 before = 0; before < e; ++before) start += counts.rows[before];
    counts.next[e] += start;
    if (block_index() == 0) store<i32>(args.offsets + e, start + counts.rows[e]);
    if (e == args.experts - 1) counts.used = start + counts.rows[e];
  }
  sync_block();
}

// The first warp does this, a thread for each of the token's ids.
DEVICE void place_token(const Arguments& args, Counts& counts, u64 token) {
  const u32 k = thread_index();
  const bool has_id = k < args.top_k;
  const u32 id = has_id ? load(args.ids + token * args.top_k + k) : ~0u;
  const float given = has_id && args.weights ? load(args.weights + token * args.top_k + k) : 1;
  const u32 expert = has_id ? new_expert_at(args, token, k) : args.experts;
  const bool has_row = expert < args.experts;
  const u32 count = count_bits(ballot(has_row));
  u32 order = 0;
  float weight = 0;
  for (u32 other = 0; other < args.top_k; ++other) {
    order += shuffle(expert, other) < expert;
    const float theirs = as_float(shuffle(as_bits(given), other));
    if (shuffle(id, other) == id) weight += theirs;
  }
  i32* places = args.places + token * args.top_k;
  if (has_row) {
    const u32 row = counts.places[order] = counts.next[expert]++;
    store<i32>(places + order, row);
    store<i32>(args.sorted_ids + row, id);
    store(args.sorted_weights + row, weight);
  }
  if (has_id && k >= count) store(places + k, -1);
  if (k == 0) counts.place_count = count;
}

// Unit is a packet where the rows are whole ones, and otherwise a byte.
template <class Unit>
DEVICE void copy_to_places(const Arguments& args, const Counts& counts, int part, u64 token) {
  const u64 units = args.bytes[part] / sizeof(Unit);
  const Unit* source = reinterpret_cast<const Unit*>(args.source[part]) + token * units;
  for (u32 at = thread_index(); at < units; at += kThreads) {
    const Unit unit = load(source + at);
    for (u32 i = 0; i < counts.place_count; ++i) {
      store(reinterpret_cast<Unit*>(args.target[part]) + counts.places[i] * units + at, unit);
    }
  }
}

KERNEL(Arguments args) {
  Counts& counts = block_shared<Counts>();
  const u64 tokens = args.matrix.rows;
  const u32 first = tokens * block_index() / block_count();
  const u32 end = tokens * (block_index() + 1) / block_count();
  wait_for_prior_grid();
  count_rows(args, counts, first);
  for (u32 token = first; token < end; ++token) {
    if (thread_index() < kWarp) place_token(args, counts, token);
    sync_block();
    UNROLL for (int part = 0; part < kParts; ++part) {
      if (!counts.place_count) continue;
      if (args.bytes[part] % sizeof(Packet)) copy_to_places<u8>(args, counts, part, token);
      else copy_to_places<Packet>(args, counts, part, token);
    }
    sync_block();
  }
  const u32 step = block_count() * kThreads;
  const u32 own = block_index() * kThreads + thread_index();
  for (u64 row = counts.used + own; row < args.capacity; row += step) {
    store(args.sorted_ids + row, -1);
  }
}

}  // namespace commkit
