// Sums each token straight from the experts' outputs on the ranks that it went to.
#pragma once
#include "core/kernel.cuh"
#include "protocol/direct.cuh"
#include "protocol/routes.cuh"
#include "protocol/sum.cuh"

namespace commkit {

struct Arguments {
  const Element* inputs[kRanks];  // in rank order
  Element* output;
  u64 identity;
  u32 width;
  Routes routes;
  Matrix matrix;
  Team team;
};

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  agree_on_tensors(channel, args.identity);
  FOR_EACH_ROW(index, args.matrix) {
    const u32 token = index / args.routes.pieces;
    if (token >= args.routes.tokens) break;
    const Route went = read_route(args.routes.sent, token, true);
    const Tile tile = piece_of(args.matrix, args.routes, args.width, 0, index);
    if (went.is_bad || channel.fault) {
      poison(tile, args.output);
      continue;
    }
    Packets sum;
    const Tile theirs = piece_of(args.matrix, args.routes, args.width, args.team.rank, index);
    sum_directly(args.inputs, theirs, sum, went.ranks);
    tile.write(args.output, sum);
  }
  channel.barrier();  // until no peer reads our input
  end_kernel(channel);
}

}  // namespace commkit
