// Each token names its rows. Index -1 is skipped; any other outside the table makes the token NaN.
#pragma once
#include "source/experts.cuh"

namespace commkit {

DEVICE void read_source(const Arguments& args, const Tile& tile, Packets& x) {
  const Fusion& fusion = args.fusion;
  sum_experts(args, tile, x, [&](u32 choice) {
    const u64 at = u64{tile.row} * fusion.terms + choice;
    const i64 row = load(static_cast<const ExpertIndex*>(fusion.expert_indices) + at);
    const float weight = expert_weight(fusion, at);
    const bool exists = static_cast<u64>(row) < fusion.expert_rows;
    const float otherwise = row == -1 ? 0.0f : as_float(0x7FFFFFFF);
    return Term{exists ? fusion.experts + row * args.columns : nullptr,
                exists ? weight : otherwise};
  });
}

}  // namespace commkit
