// The input as it is.
#pragma once
#include "core/tile.cuh"

namespace commkit {

DEVICE void read_source(const Arguments& args, const Tile& tile, Packets& x) {
  tile.read(args.input, x);
}

}  // namespace commkit
