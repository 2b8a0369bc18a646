// All-to-all in which each rank knows only the sizes that it sends and receives. The grid does not
// depend on them, and a first tile tells every block how many rows the longest shard of all has.
#pragma once
#include "core/kernel.cuh"
#include "protocol/trade.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  Shard received[kRanks];
  Matrix matrix;  // the shards that we send, and the rows of the longest either way
  Team team;
};

static_assert(kBoxes * 4 >= kShardBoxes * 5 && !kOneRow);

DEVICE Packet announcement(u32 rows, const Shard& shard) {
  const u64 size = shard.end - shard.begin;
  return escaped({{rows, static_cast<u32>(size), static_cast<u32>(size >> 32)}});
}

// Every thread trades this for itself, so the block needs no barrier for it. Each rank also says
// how much it sends, which must be what we expect.
DEVICE u32 most_rows(Channel& channel, const Arguments& args) {
  const u32 own = args.matrix.rows;
  begin_tile(channel);
  UNROLL for (int j = 1; j < kRanks; ++j) {
    send(channel, j, channel.team.rank, announcement(own, args.matrix.shard[j]));
  }
  u32 most = own;
  for (u32 first = 0; first < kRanks; first += kShardsAtOnce) {
    Packet theirs[kShardsAtOnce] = {};
    const auto is_due = [&](int i) { return first + i < kRanks && first + i != channel.team.rank; };
    receive(channel, theirs, [&](int i) { return first + i; }, is_due);
    UNROLL for (int i = 0; i < kShardsAtOnce; ++i) {
      if (!is_due(i) || channel.fault) continue;
      const Shard& shard = args.received[(first + i + kRanks - channel.team.rank) % kRanks];
      const Packet expected = announcement(0, shard);
      const bool fits =
          theirs[i].word[1] == expected.word[1] && theirs[i].word[2] == expected.word[2];
      if (!fits) channel.fault = found_here(channel.team, kMismatch);
      most = greater(most, theirs[i].word[0]);
    }
  }
  channel.share_fault();
  return channel.fault ? own : most;
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  Matrix inbound = args.matrix;
  UNROLL for (int j = 0; j < kRanks; ++j) inbound.shard[j] = args.received[j];
  begin_kernel(args.team);
  inbound.rows = most_rows(channel, args);
  FOR_EACH_ROW(index, inbound) {
    trade_row(channel, args.input, args.output, args.matrix, inbound, index);
  }
  end_kernel(channel);
}

}  // namespace commkit
