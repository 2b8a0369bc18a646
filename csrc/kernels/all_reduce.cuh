// Source, protocol, epilogue.
#pragma once
#include "core/pipeline.cuh"

namespace commkit {

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  FOR_EACH_ROW(index, args.matrix) {
    const Tile tile(args.matrix, 0, index);
    if (index == block_index() / kCluster) begin_kernel(args.team);  // all above overlaps it
    Packets x;
    const Source source(args.source, tile);
    if (Source::kLooksUp) begin_exchange(channel);  // wherever a load's latency hides it
    source.read(args.source, tile, x);
    Epilogue epilogue(args.epilogue, tile);
    if (!Source::kLooksUp) begin_exchange(channel);
    exchange(channel, tile, x);
    epilogue.finish(args.epilogue, tile, x, reducer);
  }
  pad_scales(args.epilogue.quantiser);
  end_kernel(channel);
}

}  // namespace commkit
