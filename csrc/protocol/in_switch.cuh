// Two-shot with the sum taken by the switch, in an order of its own: not exact.
#pragma once
#include "transport/multicast.cuh"

namespace commkit {

static_assert(kBoxes >= 2 * kPackets);

DEVICE void exchange(Channel& channel, const Tile& tile, Packets& x) {
  begin_tile(channel);
  const auto stage = [&](int v, Packet p) {
    store_relaxed(channel.mailbox(channel.team.window[0], v), p, tile.has(v) && !channel.fault);
  };
  UNROLL for (int v = 0; v < kPackets; ++v) stage(v, x[v]);
  channel.barrier();
  fence_aliases();

  const auto is_ours = [&](int v) {
    const u32 piece = tile.column[v] / (kWarp * kPack);
    return tile.has(v) && !channel.fault && (piece + tile.row) % kRanks == channel.team.rank;
  };
  UNROLL for (int v = 0; v < kPackets; ++v) {
    multicast_sum(x[v], channel.mailbox(channel.team.multicast, v), is_ours(v), Element{});
  }
  UNROLL for (int v = 0; v < kPackets; ++v) broadcast(channel, kPackets + v, x[v], is_ours(v));
  receive(channel, x, [](int v) { return kPackets + v; }, [&](int v) { return tile.has(v); });

  // A sum that has arrived has been read.
  fence_aliases();
  UNROLL for (int v = 0; v < kPackets; ++v) stage(v, sentinel_packet());
}

}  // namespace commkit
