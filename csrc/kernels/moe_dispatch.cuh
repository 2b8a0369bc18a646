// Sends each token to the ranks that hold its experts, in one trip. A tile is a piece of token t
// of every rank. Each warp tells its twins whether that piece is coming, so none waits in vain.
#pragma once
#include "protocol/tokens.cuh"

namespace commkit {

static_assert(kBoxes * 4 >= kRanks * kPackets * 5);

using Batch = Packet[kShardsAtOnce * kPackets];

// A rank sends nothing to itself, so its own box is free for what its peers announce.
DEVICE void announce(Channel& channel, u32 holders) {
  const u32 lane = thread_index() % kWarp, j = lane < kRanks ? lane : 0;
  send_to_twin(channel, j, channel.rank_at(j) * kPackets, {{holders >> j & 1}});
}

// Lane j hears from rank_at(j). Until it has, the warp polls for that rank's piece as well.
struct Announcements {
  static constexpr bool kMayWithdraw = true;
  u32 absent = 0;  // a bit for each place in the ring

  DEVICE void note(const Batch& p) { absent = ballot(p[0].word[0] == 0); }
};

// Receives the pieces of the ranks from rank_at(first) on. The first batch also hears all ranks.
template <bool kIsFirst>
DEVICE void deliver(Channel& channel, const Arguments& args, const Token& token, u32 first,
                    bool stays, Announcements& heard) {
  const u32 lane = thread_index() % kWarp;
  const auto j_of = [&](int i) { return first + i / kPackets; };
  const auto comes = [&](u32 j) { return j < kRanks && !(heard.absent >> j & 1); };
  const auto box_of = [&](int i) { return channel.rank_at(j_of(i)) * kPackets + i % kPackets; };
  const auto is_due = [&](int i) -> bool {
    if (kIsFirst && i < kPackets) return i == 0 && lane > 0 && lane < kRanks;
    return comes(j_of(i)) && token.spot[i % kPackets].bytes;
  };
  Batch p = {};
  if constexpr (kIsFirst) {
    receive_bits(channel, p, box_of, is_due, &heard);
    if (sync_warp_any(channel.fault != kNone) && !channel.fault) channel.fault = kSibling;
    heard.absent = ballot(lane ? p[0].word[0] != 1 : !stays);
    UNROLL for (int v = 0; v < kPackets; ++v) p[v] = token.x[v];
  } else {
    receive_bits(channel, p, box_of, is_due);
  }
  token.write([&](bool whole) {
    UNROLL for (int i = 0; i < kShardsAtOnce * kPackets; ++i) {
      if (j_of(i) >= kRanks) continue;
      const u32 sender = channel.rank_at(j_of(i));
      token.spot[i % kPackets].write(args, whole, 0, sender, p[i], comes(j_of(i)));
    }
  });
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  FOR_EACH_ROW(index, args.matrix) {
    Token token(args, index);
    if (index == block_index()) begin_kernel(args.team);  // all above overlaps it
    token.read(args, reducer);
    channel.next_tile();
    const u32 holders = token.find_route(args).from(args.team.rank);
    in_turns(channel, [&] {
      announce(channel, holders);
      UNROLL for (int v = 0; v < kPackets; ++v) {
        send_bits_to_some(channel, args.team.rank * kPackets + v, token.x[v],
                          [&](int j) { return holders >> j & 1 && token.spot[v].bytes; });
      }
    });

    Announcements heard;
    deliver<true>(channel, args, token, 0, holders & 1, heard);
    for (int first = kShardsAtOnce; first < kRanks; first += kShardsAtOnce) {
      deliver<false>(channel, args, token, first, holders & 1, heard);
    }
    if (const u32 j = thread_index(); token.piece == 0 && j < kRanks) {
      const u64 at = u64{token.number} * kRanks + channel.rank_at(j);
      store<u8>(args.routes.received + at, ~heard.absent >> j & 1);
    }
  }
  end_kernel(channel);
}

}  // namespace commkit
