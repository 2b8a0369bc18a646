// Each rank sums its shard straight from every rank's input.
#pragma once
#include "core/kernel.cuh"
#include "protocol/direct.cuh"
#include "protocol/sum.cuh"

namespace commkit {

struct Arguments {
  const Element* inputs[kRanks];  // in rank order
  Element* output;
  u64 identity;
  Matrix matrix;
  Team team;
};

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  agree_on_tensors(channel, args.identity);
  FOR_EACH_ROW(index, args.matrix) {
    const Tile tile(args.matrix, 0, index), own = tile.within(args.matrix.shard[0]);
    if (channel.fault) {
      poison(own, args.output);
      continue;
    }
    Packets total;
    sum_directly(args.inputs, tile, total);
    own.write(args.output, total);
  }
  channel.barrier();  // until no peer reads our input
  end_kernel(channel);
}

}  // namespace commkit
