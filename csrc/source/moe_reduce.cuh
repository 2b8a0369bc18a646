// Every expert has a row for every token.
#pragma once
#include "source/experts.cuh"

namespace commkit {

DEVICE void read_source(const Arguments& args, const Tile& tile, Packets& x) {
  const Fusion& fusion = args.fusion;
  sum_experts(args, tile, x, [&](u32 expert) {
    const u64 row = u64{expert} * fusion.expert_rows + tile.row;
    return Term{fusion.experts + row * args.columns, expert_weight(fusion, row)};
  });
}

}  // namespace commkit
