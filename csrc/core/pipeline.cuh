// The arguments of a kernel that runs a source, an exchange and an epilogue.
#pragma once
#include "core/kernel.cuh"

namespace commkit {

struct Arguments {
  SourceArguments source;
  Matrix matrix;
  Team team;
  EpilogueArguments epilogue;
};

DEVICE void read_source(const SourceArguments& args, const Tile& tile, Packets& x) {
  Source(args, tile).read(args, tile, x);
}

}  // namespace commkit
