// The quantiser alone, for norms that another library has gathered.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

struct Epilogue {
  DEVICE Epilogue(const Arguments&, const Tile&) {}

  DEVICE void finish(const Arguments& args, const Tile& tile, Packets& x, RowReducer& reducer) {
    quantise(args.fusion, tile, x, reducer);
  }
};

}  // namespace commkit
