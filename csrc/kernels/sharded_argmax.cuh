// The largest of a row whose columns are split among the ranks. A block finds this rank's
// candidate for a token, and trades it for the others'.
#pragma once
#include "core/kernel.cuh"
#include "core/keys.cuh"
#include "core/row_reducer.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  float* values;
  i64* indices;
  u64 start;  // the global index of our first column
  u32 width;
  Matrix matrix;
  Team team;
};

static_assert(kPackets == 1 && kRanks <= kThreads);

// As a packet: the value, the index in halves of 31 bits, which are never the sentinel, and
// whether the rank has any column.
struct Candidates {
  Packet of_rank[kRanks];
};
constexpr u32 kHalf = (1u << 31) - 1;

DEVICE Packet own_candidate(const Arguments& args, u32 token, RowReducer& reducer) {
  constexpr u32 kAtOnce = 4, kStep = kThreads * kPack;
  const Element* row = args.input + u64{token} * args.width;
  u32 best = kNoKey, at = 0;
  for (u32 first = thread_index() * kPack; first < args.width; first += kAtOnce * kStep) {
    Packet p[kAtOnce];
    UNROLL for (u32 v = 0; v < kAtOnce; ++v) p[v] = load_masked(row, first + v * kStep, args.width);
    UNROLL for (u32 v = 0; v < kAtOnce; ++v) {
      const Floats x(p[v]);
      UNROLL for (u32 i = 0; i < kPack; ++i) {
        const u32 column = first + v * kStep + i, key = key_of(x.at[i]);
        if (column < args.width && key > best) best = key, at = column;
      }
    }
  }
  const Tile threads(args.matrix, 0, token);
  const u32 largest = as_bits(reducer.reduce<Max>(threads, {best}));
  const u32 column = ~as_bits(reducer.reduce<Max>(threads, {best == largest ? ~at : 0}));
  if (largest == kNoKey || thread_index() >= kRanks) return {};
  const u64 index = args.start + column;
  const u32 value = as_bits(to_float(Element{load(&row[column].bits)}));
  return {{value, static_cast<u32>(index & kHalf), static_cast<u32>(index >> 31), 1}};
}

DEVICE void write_best(const Arguments& args, u32 token) {
  u32 best = kNoKey;
  float value = as_float(0xFF800000);
  i64 index = -1;
  for (const Packet& p : block_shared<Candidates>().of_rank) {
    const u32 key = p.word[3] ? key_of(as_float(p.word[0])) : kNoKey;
    const i64 theirs = i64{p.word[2]} << 31 | p.word[1];
    if (key > best || (key == best && theirs < index)) {
      best = key, value = as_float(p.word[0]), index = theirs;
    }
  }
  store(args.values + token, value);
  store(args.indices + token, index);
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  FOR_EACH_ROW(token, args.matrix) {
    Packet candidate[1] = {own_candidate(args, token, reducer)};
    channel.next_tile();
    if (const u32 j = thread_index(); j < kRanks) {
      send_to_twin(channel, j, 0, candidate[0]);
      receive_from_twin(channel, j, candidate);
      block_shared<Candidates>().of_rank[channel.rank_at(j)] = candidate[0];
    }
    sync_block();
    if (thread_index() == 0) write_best(args, token);
  }
  end_kernel(channel);
}

}  // namespace commkit
