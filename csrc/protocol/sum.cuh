// The exact sum: fp32, from zero, in rank order.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

struct EveryRank {
  DEVICE bool operator()(u32) const { return true; }
};

// Replaces each x[v] where has(v) by the sum of mailboxes `rank * kCount + v` where adds(rank).
// Unless kOwnArrives, x[v] itself stands for this rank's.
template <bool kOwnArrives, int kCount, class Has, class Adds = EveryRank>
DEVICE void sum_arrivals(Channel& channel, Packet (&x)[kCount], Has has, Adds adds = {}) {
  constexpr int kSenders = batch_of(kRanks, 1), kSums = batch_of(kCount, kSenders);
  UNROLL for (int first = 0; first < kCount; first += kSums) {
    Floats sum[kSums];
    for (int sender = 0; sender < kRanks; sender += kSenders) {
      const auto v_of = [&](int i) { return lesser(first + i / kSenders, kCount - 1); };
      const auto rank_of = [&](int i) -> u32 { return sender + i % kSenders; };
      const auto exists = [&](int i) {
        return first + i / kSenders < kCount && rank_of(i) < kRanks && adds(rank_of(i));
      };

      Packet p[kSums * kSenders];
      UNROLL for (int i = 0; i < kSums * kSenders; ++i) p[i] = x[v_of(i)];
      receive(
          channel, p, [&](int i) { return rank_of(i) * kCount + v_of(i); },
          [&](int i) {
            return exists(i) && has(v_of(i)) && (kOwnArrives || rank_of(i) != channel.team.rank);
          });
      UNROLL for (int i = 0; i < kSums * kSenders; ++i) {
        if (exists(i)) sum[i / kSenders].add(p[i]);
      }
    }
    UNROLL for (int s = 0; s < kSums; ++s) {
      if (first + s < kCount) x[first + s] = sum[s].rounded();
    }
  }
}

// Of a row that lies in tensors of the ranks in `among`, a bit each.
DEVICE void sum_directly(const Element* const (&inputs)[kRanks], const Tile& tile, Packets& total,
                         u32 among = ~0u) {
  Packets x[kRanks] = {};
  UNROLL for (int rank = 0; rank < kRanks; ++rank) {
    if (among >> rank & 1) tile.read(inputs[rank], x[rank]);
  }
  UNROLL for (int v = 0; v < kPackets; ++v) {
    Floats sum;
    UNROLL for (int rank = 0; rank < kRanks; ++rank) sum.add(x[rank][v]);
    total[v] = sum.rounded();
  }
}

}  // namespace commkit
