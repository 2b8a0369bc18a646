// A gather along an inner dimension: the output takes `run` elements from each rank in turn.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

struct Epilogue {
  DEVICE Epilogue(const Arguments&, const Tile&) {}

  // Every shard starts at 0 here, and its first_row is its rank.
  DEVICE void finish(const Arguments& args, const Tile& tile, Packets& x, RowReducer&) {
    const u32 rank = tile.row - tile.offset / args.columns;
    UNROLL for (int v = 0; v < kPackets; ++v) {
      if (!tile.has(v)) continue;
      const u64 first = tile.offset + tile.column[v], runs = first / args.run;
      u64 place = first - runs * args.run;
      Element* run = args.output + (runs * kRanks + rank) * args.run;
      if (!kRagged || (is_aligned(run + place) && place + kPack <= args.run)) {
        store_packet<kStreamed>(run + place, x[v]);
        continue;
      }
      UNROLL for (u32 i = 0; i < kPack; ++i) {
        if (tile.column[v] + i < tile.width) store(&run[place].bits, element_of(x[v], i));
        if (++place == args.run) place = 0, run += kRanks * args.run;
      }
    }
  }
};

}  // namespace commkit
