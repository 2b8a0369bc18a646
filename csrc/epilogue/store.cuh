// The result as it is.
//
// An epilogue is constructed before the exchange, so that its own loads overlap the wait.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

constexpr bool kNeedsWholeRow = false;

struct EpilogueArguments {
  Element* output;
  QuantiserArguments quantiser;
};

struct Epilogue {
  DEVICE Epilogue(const EpilogueArguments&, const Tile&) {}

  DEVICE void finish(const EpilogueArguments& args, const Tile& tile, Packets& x, RowReducer&) {
    tile.write(args.output, x);
  }
};

}  // namespace commkit
