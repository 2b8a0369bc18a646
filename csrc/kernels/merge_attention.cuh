// Joins every rank's attention over its part of the context: one trip, a packet a thread.
#pragma once
#include "core/kernel.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  const float* lse;
  Element* output;
  float* lse_out;
  u32 heads, own_heads;  // of a token in the input, and in the output
  u32 head_packets;
  Matrix matrix;  // of the output's packets
  Team team;
};

// A box for each rank's packet, and then one for each rank's lse.
static_assert(kBoxes >= 2 * kRanks && kPackets == 1);

KERNEL(Arguments args) {
  Channel channel(args.team);
  const u32 own = args.team.rank, lane = thread_index() % kWarp;
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    const u32 packet = index * kThreads + thread_index();
    const u32 head = packet / args.head_packets, place = packet % args.head_packets;
    const bool has = packet < args.matrix.shard[0].end;
    // Of the lanes that share a head, only the first trades its lse.
    const u32 leader = lane - lesser(lane, place);
    const bool leads = has && leader == lane;
    const bool scatters = args.own_heads < args.heads;
    const u64 first = u64{head / args.own_heads} * args.heads + head % args.own_heads;

    Packet x[kRanks] = {}, lse[kRanks] = {};
    UNROLL for (int j = 0; j < kRanks; ++j) {
      const u64 at = first + (scatters ? channel.rank_at(j) * args.own_heads : 0);
      load_packet<false>(x[j], args.input + (at * args.head_packets + place) * kPack, has);
      if (leads) lse[j].word[0] = as_bits(load(args.lse + at));
    }
    channel.next_tile();
    UNROLL for (int j = 1; j < kRanks; ++j) {
      send(channel, j, kRanks + own, lse[j], leads);
      send(channel, j, own, x[j], has);
      end_turn();
    }
    Packet p[2 * kRanks];
    UNROLL for (int i = 0; i < 2 * kRanks; ++i) p[i] = i < kRanks ? x[0] : lse[0];
    receive(channel, p, [](int i) { return i; },
            [&](u32 i) { return i % kRanks != own && (i < kRanks ? has : leads); });

    const float nothing = as_float(0xFF800000);
    float each[kRanks], largest = nothing, total = 0;
    UNROLL for (int rank = 0; rank < kRanks; ++rank) {
      each[rank] = as_float(shuffle(p[kRanks + rank].word[0], leader));
      largest = greater(largest, each[rank]);
    }
    Floats sum;
    UNROLL for (int rank = 0; rank < kRanks; ++rank) {
      const bool adds = each[rank] != nothing;
      const float weight = exponential(adds ? each[rank] - largest : nothing);
      total += weight;
      sum.add(adds ? p[rank] : Packet{}, weight);
    }
    UNROLL for (int i = 0; i < kPack; ++i) sum.at[i] /= total == 0 ? 1 : total;
    store_packet<false>(args.output + u64{packet} * kPack, sum.rounded(), has);
    if (has && place == 0) store(args.lse_out + head, largest + logarithm(total));
  }
  end_kernel(channel);
}

}  // namespace commkit
