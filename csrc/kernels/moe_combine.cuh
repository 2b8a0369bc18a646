// Returns each delivered row to the token's rank, which sums them. Both ends know the routes from
// the dispatch, so nothing is announced. A tile is a piece of token t of every rank.
#pragma once
#include "core/kernel.cuh"
#include "protocol/routes.cuh"
#include "protocol/sum.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  u32 width;
  Routes routes;
  Matrix matrix;
  Team team;
};

static_assert(kBoxes >= kRanks * kPackets);

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  RouteReader received(args.routes.received, args.routes.max_tokens);
  RouteReader sent(args.routes.sent, args.routes.tokens);
  FOR_EACH_ROW(index, args.matrix) {
    const Tile tile = piece_of(args.matrix, args.width, index);
    // With a single tile, it is quicker to read all rows than to wait for their route.
    u32 came = kOneRow ? ~0u : received.next().from(args.team.rank);

    Packets sum;
    for (int first = 0; first < kRanks; first += kShardsAtOnce) {
      Packets x[kShardsAtOnce] = {};
      UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
        const u64 offset = offset_of(args.routes, args.width, channel.rank_at(first + s));
        if (first + s < kRanks && came >> (first + s) & 1) tile.read(args.input + offset, x[s]);
      }
      if (first == 0) channel.next_tile();
      if (first == 0 && kOneRow) came = received.next().from(args.team.rank);
      UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
        const int j = first + s;
        UNROLL for (int v = 0; v < kPackets; ++v) {
          if (j == 0) sum[v] = x[s][v];
          else if (j < kRanks) {
            send(channel, j, args.team.rank * kPackets + v, x[s][v], tile.has(v) & came >> j);
          }
        }
        end_turn();
      }
    }
    const Route went = sent.next();
    sum_arrivals<false>(channel, sum, [&](int v) { return tile.has(v); },
                        [&](u32 rank) { return went.has(rank); });
    UNROLL for (int v = 0; v < kPackets; ++v) {
      if (went.is_bad || channel.fault) sum[v] = sentinel_packet();
    }
    if (index / kPieces < args.routes.tokens) tile.write(args.output, sum);
  }
  end_kernel(channel);
}

}  // namespace commkit
