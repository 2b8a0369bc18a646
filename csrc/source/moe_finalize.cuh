// Each token names its rows. Index -1 is skipped; any other outside the table makes the token NaN.
#pragma once
#include "source/experts.cuh"

namespace commkit {

struct SourceArguments {
  Experts experts;
  const ExpertIndex* expert_indices;
};

DEVICE void read_source(const SourceArguments& args, const Tile& tile, Packets& x) {
  const Experts& experts = args.experts;
  sum_experts(experts, tile, x, [&](u32 choice) {
    const u64 at = u64{tile.row} * experts.terms + choice;
    const i64 row = load(args.expert_indices + at);
    const float weight = expert_weight(experts, at);
    const bool exists = static_cast<u64>(row) < experts.table_rows;
    const float otherwise = row == -1 ? 0.0f : as_float(0x7FFFFFFF);
    return Term{exists ? experts.table + row * experts.table_columns : nullptr,
                exists ? weight : otherwise};
  });
}

}  // namespace commkit
