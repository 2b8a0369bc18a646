// All-reduce with a sharded residual: each rank norms its own rows between the two halves.
#pragma once
#include "core/kernel.cuh"
#include "protocol/scatter_sum.cuh"

namespace commkit {

static_assert(kBoxes * 4 >= (kKeepReduced ? 3 : 2) * kShardBoxes * 5);

KERNEL(commkit_sharded_norm, Arguments args) {
  constexpr u32 kNorms = kShardBoxes, kSums = 2 * kShardBoxes;
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel();
  FOR_EACH_ROW(index, args) {
    const Tile ours = Tile(args, args.shard[0], index).within(args.shard[0]);
    Epilogue epilogue(args, ours);
    Packets x;
    scatter_sum(channel, args, index, x);

    if constexpr (kKeepReduced) {
      broadcast_row(channel, kSums, ours, x);
      collect<kHearsItself>(channel, args, index, kSums, x, [&](int, const Tile& tile, Packets& sum) {
        tile.write(args.output, sum);
      });
    }
    if (ours.width) epilogue.normalise(args, ours, x, reducer);
    broadcast_row(channel, kNorms, ours, x);
    collect<kHearsItself>(channel, args, index, kNorms, x, [&](int, const Tile& tile, Packets& norm) {
      Epilogue::emit(args, tile, norm, reducer);
    });
  }
  pad_scales(args.fusion);
  end_kernel(channel);
}

}  // namespace commkit
