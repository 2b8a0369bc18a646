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
  send_bits_to_some(channel, box, p, [&](int) { return when; });
}

}  // namespace commkit
