// Sends each token to the ranks that hold its experts, in one trip. A tile is a piece of token t
// of every rank. Each warp tells its twins whether that piece is coming, so none waits in vain.
#pragma once
#include "protocol/tokens.cuh"

namespace commkit {

static_assert(kBoxes * 4 >= kRanks * kPackets * 5);

// A rank sends nothing to itself, so its own box is free for what its peers announce.
DEVICE void announce(Channel& channel, Route route) {
  const u32 lane = thread_index() % kWarp, j = lane < kRanks ? lane : 0;
  const u32 rank = channel.rank_at(j);
  send_to_twin(channel, j, rank * kPackets, {{route.has(rank)}});
}

// The peers that have announced a token, a bit for each place in the ring.
DEVICE u32 hear_peers(Channel& channel) {
  const u32 j = thread_index() % kWarp;
  Packet heard[1] = {};
  receive(channel, heard, [&](int) { return channel.team.rank * kPackets; },
          [&](int) { return j > 0 && j < kRanks; });
  if (sync_warp_any(channel.fault != kNone) && !channel.fault) channel.fault = kSibling;
  return ballot(heard[0].word[0] == 1);
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  const u32 own = args.team.rank;
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    const Token token(args, index, reducer);
    channel.next_tile();
    const Route route = token.find_route(args);
    announce(channel, route);
    for (int j = 1; j < kRanks; ++j) {
      end_turn();
      if (!route.has(channel.rank_at(j))) continue;
      UNROLL for (int v = 0; v < kPackets; ++v) {
        send_bits(channel, j, own * kPackets + v, token.x[v], token.spot[v].bytes);
      }
    }
    const u32 coming = hear_peers(channel) | route.has(own);
    const auto comes = [&](u32 j) { return j < kRanks && (coming >> j & 1); };

    for (int first = 0; first < kRanks; first += kShardsAtOnce) {
      const auto j_of = [&](int i) { return first + i / kPackets; };
      Packet p[kShardsAtOnce * kPackets];
      UNROLL for (int i = 0; i < kShardsAtOnce * kPackets; ++i) p[i] = token.x[i % kPackets];
      receive_bits(
          channel, p, [&](int i) { return channel.rank_at(j_of(i)) * kPackets + i % kPackets; },
          [&](int i) { return j_of(i) > 0 && comes(j_of(i)) && token.spot[i % kPackets].bytes; });
      UNROLL for (int i = 0; i < kShardsAtOnce * kPackets; ++i) {
        if (j_of(i) >= kRanks) continue;
        const u32 sender = channel.rank_at(j_of(i));
        token.spot[i % kPackets].write(args, own, sender, token.number, p[i], comes(j_of(i)));
      }
    }
    if (const u32 j = thread_index(); token.piece == 0 && j < kRanks) {
      store<u8>(args.routes.received + u64{token.number} * kRanks + channel.rank_at(j), comes(j));
    }
  }
  end_kernel(channel);
}

}  // namespace commkit
