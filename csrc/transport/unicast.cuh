// Reaches every peer with a store each.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

constexpr bool kHearsItself = false;

DEVICE void begin_tile(Lane& lane) { lane.next_tile(); }

DEVICE void broadcast(Lane& lane, u32 box, Packet p, bool when) {
  UNROLL for (int j = 1; j < kRanks; ++j) send(lane, j, box, p, when);
}

DEVICE void broadcast_bits(Lane& lane, u32 box, Packet p, bool when) {
  broadcast(lane, box, p, when);
  if (!RARELY(needs_footnote(p) && when && !lane.fault)) return;
  NO_UNROLL for (int j = 1; j < kRanks; ++j) {
    store_relaxed(footnote_in(lane, lane.team.window[j], box), footnote_of(p));
  }
}

}  // namespace commkit
