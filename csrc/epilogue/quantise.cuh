// The quantiser alone, for norms that another library has gathered.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

struct EpilogueArguments {
  QuantiserArguments quantiser;
};

struct Epilogue {
  DEVICE Epilogue(const EpilogueArguments&, const Tile&) {}

  DEVICE void finish(const EpilogueArguments& args, const Tile& tile, Packets& x,
                     RowReducer& reducer) {
    quantise(args.quantiser, tile, x, reducer);
  }
};

}  // namespace commkit
