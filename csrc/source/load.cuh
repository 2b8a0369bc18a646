// The input as it is.
//
// A source that looks its rows up starts on that when it is constructed.
#pragma once
#include "core/tile.cuh"

namespace commkit {

struct SourceArguments {
  const Element* input;
};

struct Source {
  static constexpr bool kLooksUp = false;

  DEVICE Source(const SourceArguments&, const Tile&) {}

  DEVICE void read(const SourceArguments& args, const Tile& tile, Packets& x) const {
    tile.read(args.input, x);
  }
};

}  // namespace commkit
