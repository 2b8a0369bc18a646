// Every expert has a row for every token.
#pragma once
#include "source/experts.cuh"

namespace commkit {

struct SourceArguments {
  Experts experts;
};

struct Source {
  static constexpr bool kLooksUp = false;

  DEVICE Source(const SourceArguments&, const Tile&) {}

  DEVICE void read(const SourceArguments& args, const Tile& tile, Packets& x) const {
    const Experts& experts = args.experts;
    sum_experts(experts, tile, x, [&](u32 first, int t) {
      const bool exists = first + t < experts.terms;
      const u64 row = u64{first + t} * experts.table_rows + tile.row;
      ExpertWeight weight = {};
      if (exists) weight.bits = load(&experts.expert_weights[row].bits);
      return Term{row * experts.table_columns, exists, to_float(weight)};
    });
  }
};

}  // namespace commkit
