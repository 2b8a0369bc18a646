// A copy within this GPU. It takes the arguments of kernels/sum.cuh, with one addend.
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
    Packets x;
    tile.read(args.addends[0], x);
    tile.write(args.output, x);
  }
}

}  // namespace commkit
