// All-reduce with a sharded residual: each rank norms its own rows between the two halves.
#pragma once
#include "core/pipeline.cuh"
#include "protocol/scatter_sum.cuh"

namespace commkit {

static_assert(kBoxes * 4 >= (kKeepReduced ? 3 : 2) * kShardBoxes * 5);

KERNEL(Arguments args) {
  constexpr u32 kNorms = kShardBoxes, kSums = 2 * kShardBoxes;
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    const Tile ours = Tile(args.matrix, 0, index).within(args.matrix.shard[0]);
    Epilogue epilogue(args.epilogue, ours);
    Packets x;
    scatter_sum(channel, args, index, x);

    const auto share = [&](u32 boxes, auto use) {
      broadcast_row(channel, boxes, ours, x);
      collect<kHearsItself, false>(channel, row_of(args.matrix, index), boxes, x, use);
    };
    if constexpr (kKeepReduced) {
      share(kSums, [&](int, const Tile& tile, Packets& sum) {
        tile.write(args.epilogue.output, sum);
      });
    }
    if (ours.width) epilogue.normalise(args.epilogue, ours, x, reducer);
    share(kNorms, [&](int, const Tile& tile, Packets& norm) {
      Epilogue::emit(args.epilogue, tile, norm, reducer);
    });
  }
  pad_scales(args.epilogue.quantiser);
  end_kernel(channel);
}

}  // namespace commkit
