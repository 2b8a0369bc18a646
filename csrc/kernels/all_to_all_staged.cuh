// All-to-all for large messages. A rank's part of a channel holds the rows that it sends there.
#pragma once
#include "core/kernel.cuh"
#include "protocol/chunks.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  Matrix matrix;
  Team team;
};

static_assert(kBoxes >= kRanks * kPackets);

DEVICE void push_shards(const Arguments& args, Channel& channel, u32 index, u32 place) {
  const auto tile = [&](int j) { return Tile(args.matrix, j, index); };
  Packets x[kRanks];
  UNROLL for (int j = 0; j < kRanks; ++j) tile(j).read(args.input, x[j]);
  tile(0).write(args.output, x[0]);
  UNROLL for (int j = 1; j < kRanks; ++j) {
    UNROLL for (int v = 0; v < kPackets; ++v) {
      Packet* box = channel.stage(j, channel.team.rank, place * kPackets + v);
      store_relaxed(box, x[j][v], tile(j).has(v) && !channel.fault);
    }
  }
}

DEVICE void take_shards(const Arguments& args, Channel& channel, u32 index, u32 place) {
  const auto tile = [&](int j) { return Tile(args.matrix, j, index); };
  Packets x[kRanks];
  UNROLL for (int j = 1; j < kRanks; ++j) {
    UNROLL for (int v = 0; v < kPackets; ++v) {
      x[j][v] = sentinel_packet();
      const Packet* box = channel.stage(0, channel.rank_at(j), place * kPackets + v);
      load_relaxed(x[j][v], box, tile(j).has(v) && !channel.fault);
    }
  }
  UNROLL for (int j = 1; j < kRanks; ++j) tile(j).write(args.output, x[j]);
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  bool is_first = true;
  for_each_chunk<false>(channel, args.matrix, [&](auto for_rows) {
    if (!is_first) channel.barrier();  // the last chunk has been taken
    is_first = false;
    for_rows([&](u32 index, u32 place) { push_shards(args, channel, index, place); });
    channel.barrier();
    for_rows([&](u32 index, u32 place) { take_shards(args, channel, index, place); });
  });
  end_kernel(channel);
}

}  // namespace commkit
