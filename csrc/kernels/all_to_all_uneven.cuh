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

// Every thread trades this for itself, so the block needs no barrier for it.
DEVICE u32 most_rows(Channel& channel, u32 own) {
  begin_tile(channel);
  UNROLL for (int j = 1; j < kRanks; ++j) send(channel, j, channel.team.rank, {{own}});
  u32 most = own;
  for (u32 first = 0; first < kRanks; first += kShardsAtOnce) {
    Packet theirs[kShardsAtOnce] = {};
    receive(
        channel, theirs, [&](int i) { return first + i; },
        [&](int i) { return first + i < kRanks && first + i != channel.team.rank; });
    UNROLL for (int i = 0; i < kShardsAtOnce; ++i) most = greater(most, theirs[i].word[0]);
  }
  channel.share_fault();
  return channel.fault ? own : most;
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  Matrix inbound = args.matrix;
  UNROLL for (int j = 0; j < kRanks; ++j) inbound.shard[j] = args.received[j];
  begin_kernel(args.team);
  inbound.rows = most_rows(channel, args.matrix.rows);
  FOR_EACH_ROW(index, inbound) {
    trade_row(channel, args.input, args.output, args.matrix, inbound, index);
  }
  end_kernel(channel);
}

}  // namespace commkit
