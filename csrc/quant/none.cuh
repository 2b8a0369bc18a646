// No quantiser.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

struct QuantiserArguments {};

DEVICE void pad_scales(const QuantiserArguments&) {}
DEVICE void quantise(const QuantiserArguments&, const Tile&, const Packets&, RowReducer&) {}

}  // namespace commkit
