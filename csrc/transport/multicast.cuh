// Reaches every rank, the sender too, with one store that the switch copies.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

constexpr bool kHearsItself = true;

// Mailboxes are emptied through their unicast address and filled through the multicast one. All of
// an epoch's were emptied before it began, so one fence covers its tiles.
DEVICE void begin_tile(Channel& channel) {
  channel.next_tile();
  if (channel.has_begun_epoch()) fence_aliases();
}

DEVICE void broadcast(Channel& channel, u32 box, Packet p, bool when) {
  multicast_store(channel.mailbox(channel.team.multicast, box), escaped(p), when && !channel.fault);
}

DEVICE void broadcast_bits(Channel& channel, u32 box, Packet p, bool when) {
  broadcast(channel, box, p, when);
  if (needs_escape_mask(p) && when && !channel.fault) {
    multicast_store(escape_mask_in(channel, channel.team.multicast, box), escape_mask_of(p), true);
  }
}

}  // namespace commkit
