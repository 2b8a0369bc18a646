// The exact sum: fp32, from zero, in rank order.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

// Replaces each x[v] where has(v) by its sum with mailboxes `rank * kCount + v` of all ranks.
template <bool kOwnArrives, int kCount, class Has>
DEVICE void sum_arrivals(Channel& channel, Packet (&x)[kCount], Has has) {
  constexpr int kSenders = batch_of(kRanks, 1), kSums = batch_of(kCount, kSenders);
  UNROLL for (int first = 0; first < kCount; first += kSums) {
    Floats sum[kSums];
    for (int sender = 0; sender < kRanks; sender += kSenders) {
      const auto v_of = [&](int i) { return lesser(first + i / kSenders, kCount - 1); };
      const auto rank_of = [&](int i) -> u32 { return sender + i % kSenders; };
      const auto exists = [&](int i) {
        return first + i / kSenders < kCount && rank_of(i) < kRanks;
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

}  // namespace commkit
