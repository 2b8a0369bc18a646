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
  FOR_EACH_ROW(index, args.matrix) {
    const u32 token = index / args.routes.pieces;
    const bool is_ours = token < args.routes.tokens;
    const Route came = read_route(args.routes.received, token, true);
    const Route went = read_route(args.routes.sent, token, is_ours);
    const auto piece = [&](u32 rank) {
      return piece_of(args.matrix, args.routes, args.width, rank, index);
    };
    const Tile tile = piece(0);

    Packets sum;
    for (int first = 0; first < kRanks; first += kShardsAtOnce) {
      Packets x[kShardsAtOnce] = {};
      UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
        const u32 rank = channel.rank_at(first + s);
        if (first + s < kRanks && came.has(rank)) piece(rank).read(args.input, x[s]);
      }
      if (first == 0) channel.next_tile();
      UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
        const int j = first + s;
        UNROLL for (int v = 0; v < kPackets; ++v) {
          if (j == 0) sum[v] = x[s][v];
          else if (j < kRanks && came.has(channel.rank_at(j))) {
            send(channel, j, args.team.rank * kPackets + v, x[s][v], tile.has(v));
          }
        }
        end_turn();
      }
    }
    sum_arrivals<false>(channel, sum, [&](int v) { return tile.has(v); },
                        [&](u32 rank) { return went.has(rank); });
    UNROLL for (int v = 0; v < kPackets; ++v) {
      if (went.is_bad || channel.fault) sum[v] = sentinel_packet();
    }
    if (is_ours) tile.write(args.output, sum);
  }
  end_kernel(channel);
}

}  // namespace commkit
