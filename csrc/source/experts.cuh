// A token's weighted sum over rows of expert output, plus the shared expert's.
#pragma once
#include "core/tile.cuh"

namespace commkit {

struct Experts {
  const Element* input;  // the shared expert's rows, or null
  const Element* table;
  const ExpertWeight* expert_weights;
  u32 terms, table_rows, table_columns;
  float routed_scale;
};

struct Term {
  u64 offset;   // of its row in the table
  bool exists;  // or else its row is zeros
  float weight;
};

// Whole warps call term_at(first, t) for term first + t, in order and up to a whole batch.
// A sum that starts at +0 is never -0, so the zeros that fill a batch change no bit of it.
template <class TermAt>
DEVICE void sum_experts(const Experts& args, const Tile& tile, Packets& x, TermAt term_at) {
  constexpr int kSums = kPackets % 2 ? 1 : 2, kTerms = 8 / kSums;
  UNROLL for (int v = 0; v < kPackets; v += kSums) {
    Floats sum[kSums];
    UNROLL for (int s = 0; s < kSums; ++s) {
      x[v + s] = args.input ? tile.read(args.input, v + s) : Packet{};
    }
    const bool has_any = ballot(tile.has(v) || tile.has(v + kSums - 1));
    for (u32 first = 0; has_any && first < args.terms; first += kTerms) {
      Term term[kTerms];
      Packet p[kTerms][kSums];
      UNROLL for (int t = 0; t < kTerms; ++t) term[t] = term_at(first, t);
      UNROLL for (int t = 0; t < kTerms; ++t) {
        const u32 width = term[t].exists ? tile.width : 0;
        UNROLL for (int s = 0; s < kSums; ++s) {
          p[t][s] = load_masked(args.table + term[t].offset, tile.column[v + s], width);
        }
      }
      UNROLL for (int t = 0; t < kTerms; ++t) {
        UNROLL for (int s = 0; s < kSums; ++s) sum[s].add(p[t][s], term[t].weight);
      }
    }
    UNROLL for (int s = 0; s < kSums; ++s) {
      sum[s].scale(args.routed_scale);
      sum[s].add(x[v + s]);
      x[v + s] = tile.has(v + s) ? sum[s].rounded() : Packet{};
    }
  }
}

}  // namespace commkit
