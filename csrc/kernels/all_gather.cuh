// Every rank gets every shard, bit for bit, and runs the epilogue on it.
#pragma once
#include "core/kernel.cuh"
#include "protocol/shards.cuh"

namespace commkit {

static_assert(kBoxes * 4 >= kShardBoxes * 5);

KERNEL(commkit_all_gather, Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel();
  FOR_EACH_ROW(index, args) {
    const Tile ours = Tile(args, args.shard[0], index).within(args.shard[0]);
    Packets x;
    ours.read(args.input, x);
    begin_tile(channel);
    broadcast_row(channel, 0, ours, x);
    collect<kHearsItself>(channel, args, index, 0, x, [&](int, const Tile& tile, Packets& row) {
      Epilogue(args, tile).finish(args, tile, row, reducer);
    });
  }
  pad_scales(args.fusion);
  end_kernel(channel);
}

}  // namespace commkit
