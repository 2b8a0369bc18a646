// Two-shot with the sum taken by the switch, in an order of its own: not exact. A block stages a
// chunk of tiles, each tile's owner replaces it in all windows by its sum, and the block copies the
// chunk out. Two barriers and two alias fences serve the whole chunk.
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

static_assert(kBoxes == kPackets);

// A block's memory overlaps other channels of the staging pool. So the kernel waits until all
// ranks have ended their last launch, and ends only when all have read their sums.
KERNEL(Arguments args) {
  Channel channel(args.team);
  const auto box = [&](char* window, u32 place, int v) {
    return channel.stage_whole(window, place * kPackets + v);
  };
  char *const own = args.team.window[0], *const all = args.team.multicast;
  begin_kernel(args.team);
  for_each_chunk<true>(channel, args.matrix, [&](auto for_rows) {
    for_rows([&](u32 index, u32 place) {
      const Tile tile(args.matrix, 0, index);
      Packets x;
      tile.read(args.input, x);
      if (index == block_index()) channel.await_peers();
      UNROLL for (int v = 0; v < kPackets; ++v) {
        store_relaxed(box(own, place, v), x[v], tile.has(v) && !channel.fault);
      }
    });
    channel.barrier();

    fence_aliases();
    for_rows([&](u32 index, u32 place) {
      if (channel.fault || (index + place) % kRanks != args.team.rank) return;
      const Tile tile(args.matrix, 0, index);
      Packets sum = {};
      UNROLL for (int v = 0; v < kPackets; ++v) {
        multicast_sum(sum[v], box(all, place, v), tile.has(v), Element{});
      }
      UNROLL for (int v = 0; v < kPackets; ++v) {
        multicast_store(box(all, place, v), sum[v], tile.has(v));
      }
    });
    fence_aliases();

    channel.barrier();
    for_rows([&](u32 index, u32 place) {
      const Tile tile(args.matrix, 0, index);
      Packets sum;
      UNROLL for (int v = 0; v < kPackets; ++v) {
        sum[v] = sentinel_packet();
        load_relaxed(sum[v], box(own, place, v), tile.has(v) && !channel.fault);
      }
      tile.write(args.output, sum);
    });
  });
  channel.barrier();
  end_kernel(channel);
}

}  // namespace commkit
