// Reaches every rank, the sender too, with one store that the switch copies.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

constexpr bool kHearsItself = true;

// Mailboxes are emptied through their unicast address and filled through the multicast one.
DEVICE void begin_tile(Lane& lane) {
  lane.next_tile();
  fence_aliases();
}

DEVICE void broadcast(Lane& lane, u32 box, Packet p, bool when) {
  multicast_store(lane.mailbox(lane.team.multicast, box), escaped(p), when && !lane.fault);
}

DEVICE void broadcast_bits(Lane& lane, u32 box, Packet p, bool when) {
  broadcast(lane, box, p, when);
  if (needs_footnote(p) && when && !lane.fault) {
    multicast_store(footnote_in(lane, lane.team.multicast, box), footnote_of(p), true);
  }
}

}  // namespace commkit
