// The gathers of several tensors in one launch. The tiles of each follow those of the last.
#pragma once
#include "core/kernel.cuh"
#include "protocol/shards.cuh"

namespace commkit {

struct Part {
  const Element* input;
  Element* output;
  Matrix matrix;
};

struct Arguments {
  Part part[kParts];
  Matrix matrix;  // its rows are the tiles of all parts
  Team team;
};

static_assert(kBoxes * 4 >= kShardBoxes * 5);

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  FOR_EACH_ROW(overall, args.matrix) {
    u32 which = 0, index = overall;
    while (index >= args.part[which].matrix.rows) index -= args.part[which++].matrix.rows;
    const Part& part = args.part[which];
    const Tile ours = Tile(part.matrix, 0, index).within(part.matrix.shard[0]);
    Packets x;
    ours.read(part.input, x);
    begin_tile(channel);
    broadcast_row(channel, 0, ours, x);
    const auto write = [&](int, const Tile& tile, Packets& row) { tile.write(part.output, row); };
    collect<kHearsItself, true>(channel, part.matrix, index, 0, x, write);
  }
  end_kernel(channel);
}

}  // namespace commkit
