// Two-shot for large messages. It moves the same bytes between ranks, and writes less than half as
// many to memory: nothing is emptied, and each sum is written once and read by all.
#pragma once
#include "core/pipeline.cuh"
#include "protocol/chunks.cuh"

namespace commkit {

constexpr int kOwned = kPackets / kRanks;  // x[u * kRanks + j] is summed by the rank j places on
static_assert(kPackets % kRanks == 0 && kBoxes >= kPackets);

// A rank's part holds its addends, or in its own window the sums.
DEVICE Packet* staged(const Channel& channel, u32 j, u32 rank, u32 place, u32 u) {
  return channel.stage(j, rank, place * kOwned + u);
}

// Ranks split the columns of every row. Turning by row and warp spreads its unfilled end over all.
DEVICE Tile turned_tile(const Arguments& args, u32 index) {
  Tile tile(args.matrix, 0, index);
  const u32 turn = (args.team.rank + tile.row + thread_index() / kWarp) % kRanks;
  UNROLL for (u32 v = 0; v < kPackets; ++v) {
    tile.column[v] = Tile::column_of(v / kRanks * kRanks + around_ring(turn, v % kRanks));
  }
  return tile;
}

// The tile without the packets that we sum, or with those alone.
DEVICE Tile part_of(Tile tile, bool ours) {
  UNROLL for (int v = 0; v < kPackets; ++v) {
    if ((v % kRanks == 0) != ours) tile.column[v] = kNoColumn;
  }
  return tile;
}

DEVICE void push_addends(const Arguments& args, Channel& channel, const Tile& tile, u32 place) {
  const Tile theirs = part_of(tile, false);
  Packets x;
  read_source(args.source, theirs, x);
  UNROLL for (int v = 0; v < kPackets; ++v) {
    Packet* box = staged(channel, v % kRanks, channel.team.rank, place, v / kRanks);
    store_relaxed(box, x[v], theirs.has(v) && !channel.fault);
  }
}

// Stages our sums, and leaves them in their places in x.
DEVICE void sum_addends(const Arguments& args, Channel& channel, const Tile& tile, u32 place,
                        Packets& x) {
  Packets addend = {};
  UNROLL for (u32 v = 0; v < kPackets; ++v) {
    const u32 u = v / kRanks, rank = v % kRanks;
    const bool is_due = rank != channel.team.rank && tile.has(u * kRanks);
    load_relaxed(addend[v], staged(channel, 0, rank, place, u), is_due);
  }
  read_source(args.source, part_of(tile, true), x);
  UNROLL for (u32 u = 0; u < kOwned; ++u) {
    Floats sum;
    UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
      sum.add(rank == channel.team.rank ? x[u * kRanks] : addend[u * kRanks + rank]);
    }
    x[u * kRanks] = channel.fault ? sentinel_packet() : sum.rounded();
    Packet* box = staged(channel, 0, channel.team.rank, place, u);
    store_relaxed(box, x[u * kRanks], tile.has(u * kRanks) && !channel.fault);
  }
}

DEVICE void pull_sums(Channel& channel, const Tile& tile, u32 place, Packets& x) {
  UNROLL for (int v = 0; v < kPackets; ++v) {
    const u32 j = v % kRanks;
    x[v] = channel.fault ? sentinel_packet() : Packet{};
    const Packet* box = staged(channel, j, channel.rank_at(j), place, v / kRanks);
    load_relaxed(x[v], box, tile.has(v) && !channel.fault);
  }
}

// The second barrier frees the addends' boxes, and the next chunk's first one frees the sums'.
KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  const auto tile = [&](u32 index) { return turned_tile(args, index); };
  const auto finish = [&](const Tile& part, Packets& x) {
    Epilogue(args.epilogue, part).finish(args.epilogue, part, x, reducer);
  };
  for_each_chunk<!kNeedsWholeRow>(channel, args.matrix, [&](auto for_rows) {
    for_rows([&](u32 index, u32 place) { push_addends(args, channel, tile(index), place); });
    channel.barrier();
    for_rows([&](u32 index, u32 place) {
      Packets x;
      sum_addends(args, channel, tile(index), place, x);
      if (!kNeedsWholeRow) finish(part_of(tile(index), true), x);
    });
    channel.barrier();
    for_rows([&](u32 index, u32 place) {
      const Tile rest = kNeedsWholeRow ? tile(index) : part_of(tile(index), false);
      Packets x;
      pull_sums(channel, rest, place, x);
      finish(rest, x);
    });
  });
  pad_scales(args.epilogue.quantiser);
  end_kernel(channel);
}

}  // namespace commkit
