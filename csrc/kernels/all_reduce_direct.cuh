// All-reduce on tensors that peers reach directly: each byte is read once and written once.
#pragma once
#include "core/kernel.cuh"
#include "protocol/direct.cuh"
#include "protocol/sum.cuh"

namespace commkit {

struct Arguments {
  const Element* inputs[kRanks];  // in rank order
  Element* outputs[kRanks];
  u64 identity;  // a hash of where the tensors lie
  Matrix matrix;
  Team team;
};

DEVICE void sum_row(const Arguments& args, const Tile& tile) {
  Packets total;
  sum_directly(args.inputs, tile, total);
  UNROLL for (int rank = 0; rank < kRanks; ++rank) tile.write(args.outputs[rank], total);
}

DEVICE void poison_rows(const Arguments& args) {
  FOR_EACH_ROW(index, args.matrix) {
    for (const Shard& shard : args.matrix.shard) {
      poison(Tile(args.matrix, shard, index), args.outputs[args.team.rank]);
    }
  }
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  agree_on_tensors(channel, args.identity);
  if (!channel.fault) {
    FOR_EACH_ROW(index, args.matrix) sum_row(args, Tile(args.matrix, 0, index));
  }
  channel.barrier();
  if (channel.fault) poison_rows(args);
  end_kernel(channel);
}

}  // namespace commkit
