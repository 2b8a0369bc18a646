// Each delivered token's weighted sum over its experts here: fp32, from zero, in their order.
#pragma once
#include "core/tile.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  const float* weights;
  const i32* places;  // a token's rows, and then -1
  Element* output;
  u32 top_k;
  Matrix matrix;
  Team team;
};

KERNEL(Arguments args) {
  const u32 width = args.matrix.columns;
  wait_for_prior_grid();
  FOR_EACH_ROW(token, args.matrix) {
    const i32* places = args.places + u64{token} * args.top_k;
    if (load(places) < 0) continue;
    for (u32 column = thread_index() * kPack; column < width; column += kThreads * kPack) {
      Floats sum;
      UNROLL_BY(4) for (u32 k = 0; k < args.top_k; ++k) {
        const i64 row = load(places + k);
        if (row < 0) continue;
        const Floats x(load_masked(args.input + row * width, column, width));
        const float weight = load(args.weights + row);
        UNROLL for (int i = 0; i < kPack; ++i) sum.at[i] += weight * x.at[i];
      }
      store_masked(args.output + u64{token} * width, column, width, sum.rounded());
    }
  }
}

}  // namespace commkit
