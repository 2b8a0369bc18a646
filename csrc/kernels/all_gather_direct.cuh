// Each rank writes its shard straight into every rank's output.
#pragma once
#include "core/kernel.cuh"
#include "protocol/direct.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* outputs[kRanks];  // in rank order
  u64 identity;
  Matrix matrix;
  Team team;
};

KERNEL(Arguments args) {
  Channel channel(args.team);
  const bool is_in_place = args.input == args.outputs[args.team.rank] + args.matrix.shard[0].begin;
  begin_kernel(args.team);
  agree_on_tensors(channel, args.identity);
  FOR_EACH_ROW(index, args.matrix) {
    if (channel.fault) break;
    const Tile tile(args.matrix, 0, index);
    Packets x;
    tile.within(args.matrix.shard[0]).read(args.input, x);
    UNROLL for (int j = 0; j < kRanks; ++j) {
      if (j > 0 || !is_in_place) tile.write(args.outputs[channel.rank_at(j)], x);
    }
  }
  channel.barrier();
  FOR_EACH_ROW(index, args.matrix) {
    if (!channel.fault) break;
    for (const Shard& shard : args.matrix.shard) {
      poison(Tile(args.matrix, shard, index), args.outputs[args.team.rank]);
    }
  }
  end_kernel(channel);
}

}  // namespace commkit
