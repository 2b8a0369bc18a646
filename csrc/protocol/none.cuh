// No exchange: a source or an epilogue on its own, around another library's collective.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

DEVICE void begin_exchange(Channel&) {}
DEVICE void exchange(Channel&, const Tile&, Packets&) {}

}  // namespace commkit
