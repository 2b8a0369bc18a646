// Joins every rank's attention over its part of the context, in one trip.
//
// A span of kSpan neighbouring threads holds a head of kHeadPackets, or a part of one. Its thread j
// trades the lse with rank_at(j), and works out that rank's weight for all of them.
#pragma once
#include "core/kernel.cuh"
#include "core/row_reducer.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  const float* lse;
  Element* output;
  float* lse_out;
  Matrix matrix;  // of the threads that have work
  Team team;
};

constexpr int kSpansPerHead = (kHeadPackets + kSpan * kPackets - 1) / (kSpan * kPackets);
constexpr bool kScatters = kOwnHeads < kHeads;  // of a token, in the output and in the input
constexpr int kLseBox = kRanks * kPackets;      // after each rank's packets
static_assert(kBoxes > kLseBox && kSpan >= kRanks);

struct Larger {
  static DEVICE u32 of(u32 a, u32 b) { return as_float(a) < as_float(b) ? b : a; }
};

// FlashAttention 2 marks a query without keys by +inf, and others by -inf.
DEVICE u32 lse_bits(float lse) {
  constexpr u32 kInfinity = 0x7F800000, kSign = 0x80000000;
  return as_bits(lse) == kInfinity ? kInfinity | kSign : as_bits(lse);
}

// The quotients of IEEE division, for a total of 1 to kRanks. One correction of the product with
// the reciprocal gives them (Brisebarre, Muller and Raina, 2004) unless a step leaves fp32's range.
DEVICE void divide(Floats& sum, float total, float reciprocal) {
  bool is_extreme = false;
  UNROLL for (int i = 0; i < kPack; ++i) {
    const u32 magnitude = as_bits(sum.at[i]) << 1 >> 1;
    is_extreme |= magnitude != 0 && magnitude - (32 << 23) >= 192u << 23;  // 2^-95 to 2^97
  }
  if (RARELY(is_extreme)) {
    UNROLL for (int i = 0; i < kPack; ++i) sum.at[i] /= total;
    return;
  }
  UNROLL for (int i = 0; i < kPack; ++i) {
    const float near = sum.at[i] * reciprocal;
    sum.at[i] = multiply_add(multiply_add(-near, total, sum.at[i]), reciprocal, near);
  }
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  const u32 own = args.team.rank, member = thread_index() % kSpan;
  const u32 peer = member < kRanks ? member : 0;
  FOR_EACH_ROW(index, args.matrix) {
    const u32 thread = index * kThreads + thread_index();
    const u32 head = thread / kSpan / kSpansPerHead, part = thread / kSpan % kSpansPerHead;
    const bool exists = thread < args.matrix.shard[0].end;
    const auto packet = [&](int v) { return (part * kPackets + v) * kSpan + member; };
    const auto has = [&](int v) { return exists && packet(v) < kHeadPackets; };
    const auto head_for = [&](u32 j) -> u64 {
      if (!kScatters) return head;
      return u64{head / kOwnHeads} * kHeads + channel.rank_at(j) * kOwnHeads + head % kOwnHeads;
    };
    if (index == block_index()) begin_kernel(args.team);  // all above overlaps it

    Packets x[kScatters ? kRanks : 1] = {};
    UNROLL for (int j = 0; j < (kScatters ? kRanks : 1); ++j) {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        const Element* at = args.input + (head_for(j) * kHeadPackets + packet(v)) * kPack;
        load_packet<kStreamed>(x[j][v], at, has(v));
      }
    }
    const Packet lse = {{exists ? lse_bits(load(args.lse + head_for(peer))) : 0}};
    channel.next_tile();
    in_turns(channel, [&] {
      send_to_twin(channel, exists ? peer : 0, kLseBox, lse);
      UNROLL for (int j = 1; j < kRanks; ++j) {
        UNROLL for (int v = 0; v < kPackets; ++v) {
          send(channel, j, own * kPackets + v, x[kScatters ? j : 0][v], has(v));
        }
      }
    });
    Packet p[kLseBox + 1];
    UNROLL for (int i = 0; i <= kLseBox; ++i) p[i] = i < kLseBox ? x[0][i % kPackets] : lse;
    receive(channel, p, [](int i) { return i; }, [&](u32 i) {
      return i < kLseBox ? i / kPackets != own && has(i % kPackets) : exists && peer;
    });

    const float nothing = as_float(0xFF800000), theirs = as_float(p[kLseBox].word[0]);
    const float largest = as_float(reduce_neighbours<Larger, kSpan>(as_bits(theirs)));
    const float weight = exponential(theirs != nothing ? theirs - largest : nothing);
    const u32 adders = ballot(theirs != nothing);
    float total = 0;
    Floats sum[kPackets];
    UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
      const u32 lane = thread_index() % kWarp - member + around_ring(rank, kRanks - own);
      const float each = as_float(shuffle(as_bits(weight), lane));
      total += each;
      UNROLL for (int v = 0; v < kPackets; ++v) {
        sum[v].add(adders >> lane & 1 ? p[rank * kPackets + v] : Packet{}, each);
      }
    }
    const float divisor = total == 0 ? 1 : total, reciprocal = 1 / divisor;
    UNROLL for (int v = 0; v < kPackets; ++v) {
      divide(sum[v], divisor, reciprocal);
      Element* at = args.output + (u64{head} * kHeadPackets + packet(v)) * kPack;
      store_packet<kStreamed>(at, sum[v].rounded(), has(v));
    }
    if (exists && packet(0) == 0) store(args.lse_out + head, largest + logarithm(total));
  }
  end_kernel(channel);
}

}  // namespace commkit
