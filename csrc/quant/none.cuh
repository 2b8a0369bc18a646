// No quantiser.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

DEVICE void pad_scales(const Fusion&) {}
DEVICE void quantise(const Fusion&, const Tile&, const Packets&, RowReducer&) {}

}  // namespace commkit
