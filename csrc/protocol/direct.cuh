// For tensors that peers reach directly. A kernel agrees on them, works, and ends at a barrier.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

static_assert(kBoxes >= kRanks);

// Hearing from a rank says that its input is ready, and that it means the same call and tensors.
DEVICE void agree_on_tensors(Channel& channel, u64 identity) {
  channel.next_tile();
  if (thread_index() == 0) {
    const Packet ours = 
        escaped({{static_cast<u32>(identity), static_cast<u32>(identity >> 32),
                  channel.team.call}});
    UNROLL for (int j = 1; j < kRanks; ++j) send(channel, j, channel.team.rank, ours);
    Packet theirs[kRanks];
    UNROLL for (int rank = 0; rank < kRanks; ++rank) theirs[rank] = ours;
    receive(channel, theirs, [](int rank) { return rank; },
            [&](u32 rank) { return rank != channel.team.rank; }, OneRank{channel.team.rank});
    UNROLL for (int rank = 0; rank < kRanks; ++rank) {
      bool same = true;
      UNROLL for (int w = 0; w < 4; ++w) same &= theirs[rank].word[w] == ours.word[w];
      if (!same && !channel.fault) channel.fault = found_here(channel.team, kMismatch);
    }
  }
  channel.share_fault();
}

// What a failed kernel leaves.
DEVICE void poison(const Tile& tile, Element* tensor) {
  Packets x;
  UNROLL for (int v = 0; v < kPackets; ++v) x[v] = sentinel_packet();
  tile.write(tensor, x);
}

}  // namespace commkit
