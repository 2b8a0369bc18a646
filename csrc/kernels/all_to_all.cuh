// Shard j of the input goes to rank j, and shard j of the output comes from it.
#pragma once
#include "core/kernel.cuh"
#include "protocol/trade.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  Matrix matrix;
  Team team;
};

static_assert(kBoxes * 4 >= kShardBoxes * 5);

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    trade_row(channel, args.input, args.output, args.matrix, args.matrix, index);
  }
  end_kernel(channel);
}

}  // namespace commkit
