// Each token names its rows. Index -1 is skipped; any other outside the table makes the token NaN.
#pragma once
#include "source/experts.cuh"

namespace commkit {

struct SourceArguments {
  Experts experts;
  const ExpertIndex* expert_indices;
};

// Each lane loads one of a token's choices, and hands it round its warp.
class Source {
  static constexpr u32 kNoRow = ~0u;

  struct Choice {
    ExpertIndex row = -1;
    ExpertWeight weight = {};

    DEVICE Choice(const SourceArguments& args, const Tile& tile, u32 first) {
      const u32 k = first + thread_index() % kWarp;
      const u64 at = u64{tile.row} * args.experts.terms + k;
      if (!tile.width || k >= args.experts.terms) return;
      row = load(args.expert_indices + at);
      weight.bits = load(&args.experts.expert_weights[at].bits);
    }
  } first_;

 public:
  static constexpr bool kLooksUp = true;

  DEVICE Source(const SourceArguments& args, const Tile& tile) : first_(args, tile, 0) {}

  DEVICE void read(const SourceArguments& args, const Tile& tile, Packets& x) const {
    const Experts& experts = args.experts;
    u32 rows = kNoRow, weights = 0;
    sum_experts(experts, tile, x, [&](u32 first, int t) {
      if (t == 0 && first % kWarp == 0) {
        const Choice own = RARELY(first) ? Choice(args, tile, first) : first_;
        const bool exists = static_cast<u64>(i64{own.row}) < experts.table_rows;
        rows = exists ? own.row : kNoRow;
        weights = exists ? as_bits(to_float(own.weight)) : own.row == -1 ? 0 : 0x7FFFFFFF;
      }
      const u32 lane = first % kWarp + t, row = shuffle(rows, lane);
      const float weight = as_float(shuffle(weights, lane));
      return Term{u64{row} * experts.table_columns, row != kNoRow, weight};
    });
  }
};

}  // namespace commkit
