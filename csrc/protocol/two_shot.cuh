// Each packet goes to one rank, which sums it and sends it back: two trips, 2 (W - 1) / W N bytes.
//
// Ranks take turns to own a warp's packets, so any number of rows is balanced, and a block still
// ends with a whole row for its epilogue. Of kRanks packets in a thread, one is ours.
#pragma once
#include "protocol/sum.cuh"

namespace commkit {

constexpr int kOwned = (kPackets + kRanks - 1) / kRanks;  // at most
constexpr int kSumBoxes = kRanks * kOwned;                // the first after the addends'
static_assert(kBoxes >= kSumBoxes + kPackets && !kHearsItself);

DEVICE void begin_exchange(Channel& channel) { begin_tile(channel); }

DEVICE void exchange(Channel& channel, const Tile& tile, Packets& x) {
  const u32 warp = thread_index() / kWarp;
  const u32 turn = tile.row * kCluster + block_index() % kCluster + warp * kPackets;
  const u32 first = (turn + kRanks - channel.team.rank) % kRanks;
  const auto owner = [&](u32 v) { return around_ring(first, v % kRanks); };  // 0 is us

  Packet sum[kOwned] = {};
  u32 box[kOwned] = {};  // that the sum goes to; 0 where we own no packet
  in_turns(channel, [&] {
    UNROLL for (int v = 0; v < kPackets; ++v) {
      const int u = v / kRanks;
      send(channel, owner(v), channel.team.rank * kOwned + u, x[v], owner(v) && tile.has(v));
      if (!owner(v) && tile.has(v)) sum[u] = x[v], box[u] = kSumBoxes + v;
    }
  });
  if (kPaced || kPackets >= kRanks || sync_warp_any(box[0])) {
    sum_arrivals<false>(channel, sum, [&](int u) { return box[u] != 0; });
    in_turns(channel, [&] {
      UNROLL for (int u = 0; u < kOwned; ++u) broadcast(channel, box[u], sum[u], box[u] != 0);
    });
  }

  UNROLL for (int v = 0; v < kPackets; ++v) x[v] = tile.has(v) ? sum[v / kRanks] : Packet{};
  receive(channel, x, [](int v) { return kSumBoxes + v; },
          [&](int v) { return owner(v) && tile.has(v); });
}

}  // namespace commkit
