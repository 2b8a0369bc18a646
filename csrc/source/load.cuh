// The input as it is.
#pragma once
#include "core/tile.cuh"

namespace commkit {

struct SourceArguments {
  const Element* input;
};

DEVICE void read_source(const SourceArguments& args, const Tile& tile, Packets& x) {
  tile.read(args.input, x);
}

}  // namespace commkit
