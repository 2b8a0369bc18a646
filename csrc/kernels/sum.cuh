// The exact sum of tensors on this GPU: fp32, from zero, in their order.
#pragma once
#include "core/tile.cuh"

namespace commkit {

struct Arguments {
  const Element* addends[kParts];
  Element* output;
  Matrix matrix;
  Team team;
};

KERNEL(Arguments args) {
  wait_for_prior_grid();
  FOR_EACH_ROW(index, args.matrix) {
    const Tile tile(args.matrix, 0, index);
    Packets x[kParts];
    UNROLL for (int part = 0; part < kParts; ++part) tile.read(args.addends[part], x[part]);
    UNROLL for (int v = 0; v < kPackets; ++v) {
      Floats sum;
      UNROLL for (int part = 0; part < kParts; ++part) sum.add(x[part][v]);
      x[0][v] = sum.rounded();
    }
    tile.write(args.output, x[0]);
  }
}

}  // namespace commkit
