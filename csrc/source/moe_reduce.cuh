// Every expert has a row for every token.
#pragma once
#include "source/experts.cuh"

namespace commkit {

struct SourceArguments {
  Experts experts;
};

DEVICE void read_source(const SourceArguments& args, const Tile& tile, Packets& x) {
  const Experts& experts = args.experts;
  sum_experts(experts, tile, x, [&](u32 expert) {
    const u64 row = u64{expert} * experts.table_rows + tile.row;
    return Term{experts.table + row * experts.table_columns, expert_weight(experts, row)};
  });
}

}  // namespace commkit
