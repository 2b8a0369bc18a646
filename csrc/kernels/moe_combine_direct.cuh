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
  RouteReader sent(args.routes.sent, args.routes.tokens);
  agree_on_tensors(channel, args.identity);
  FOR_EACH_ROW(index, args.matrix) {
    if (index / kPieces >= args.routes.tokens) break;
    const Route went = sent.next();
    const Tile tile = piece_of(args.matrix, args.width, index);
    if (went.is_bad || channel.fault) {
      poison(tile, args.output);
      continue;
    }
    Packets sum;
    Tile theirs = tile;
    theirs.offset += offset_of(args.routes, args.width, args.team.rank);
    sum_directly(args.inputs, theirs, sum, went.ranks);
    tile.write(args.output, sum);
  }
  channel.barrier();  // until no peer reads our input
  end_kernel(channel);
}

}  // namespace commkit
