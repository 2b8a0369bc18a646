// Every rank gets the root's input, bit for bit.
#pragma once
#include "core/kernel.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  u32 root;
  Matrix matrix;
  Team team;
};

static_assert(kBoxes * 4 >= kPackets * 5);

KERNEL(Arguments args) {
  Channel channel(args.team);
  const bool is_root = args.team.rank == args.root;
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    const Tile tile(args.matrix, 0, index);
    Packets x = {};
    if (is_root) tile.read(args.input, x);
    begin_tile(channel);
    in_turns(channel, [&] {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        broadcast_bits(channel, v, x[v], is_root && tile.has(v));
      }
    });
    receive_bits(
        channel, x, [](int v) { return v; },
        [&](int v) { return (kHearsItself || !is_root) && tile.has(v); });
    if (!is_root || args.output != args.input) tile.write(args.output, x);
  }
  end_kernel(channel);
}

}  // namespace commkit
