// Reaches every peer with a store each.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

constexpr bool kHearsItself = false;

DEVICE void begin_tile(Channel& channel) { channel.next_tile(); }

DEVICE void broadcast(Channel& channel, u32 box, Packet p, bool when) {
  UNROLL for (int j = 1; j < kRanks; ++j) send(channel, j, box, p, when);
}

DEVICE void broadcast_bits(Channel& channel, u32 box, Packet p, bool when) {
  broadcast(channel, box, p, when);
  if (!RARELY(needs_escape_mask(p) && when && !channel.fault)) return;
  NO_UNROLL for (int j = 1; j < kRanks; ++j) {
    if (!has_turn(channel, j)) continue;
    store_relaxed(escape_mask_in(channel, channel.team.window[j], box), escape_mask_of(p));
  }
}

}  // namespace commkit
