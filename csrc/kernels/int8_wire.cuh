// One pass from a tensor or from the int8 wire, to either. commkit/core/wire.py has the format.
// A warp has a block of 128 elements.
#pragma once
#include "wire/scales.cuh"

namespace commkit {

struct Arguments {
  const u8* source;
  u8* target;
  u64 blocks;         // to write
  u64 tensor_blocks;  // those past the tensor's end are zeros
  u64 shard_blocks, shard_bytes;
  u32 addends;  // the shards to sum
  u32 width;
  Matrix matrix;
  Team team;
};

constexpr u32 kHeld = kWireBlock / kWarp;
using Values = float[kHeld];

// This thread's elements of a block in the tensor.
struct InTensor {
  u64 offset;
  u32 count;

  DEVICE InTensor(const Arguments& args, u64 block) {
    const u32 row_blocks = (args.width + kWireBlock - 1) / kWireBlock;
    const u32 column = block % row_blocks * kWireBlock + thread_index() % kWarp * kHeld;
    offset = block / row_blocks * args.width + column;
    count = block < args.tensor_blocks && column < args.width ? args.width - column : 0;
  }
};

// Where this thread's codes and their scale lie on the wire.
struct OnWire {
  u64 codes, scale;

  DEVICE OnWire(const Arguments& args, u64 block) {
    const u64 shard = block / args.shard_blocks * args.shard_bytes, at = block % args.shard_blocks;
    codes = shard + at * kWireBlock + thread_index() % kWarp * kHeld;
    scale = shard + args.shard_blocks * kWireBlock + at * sizeof(float);
  }
};

DEVICE void read_tensor(const Arguments& args, u64 block, Values& x) {
  const InTensor place(args, block);
  const Element* from = reinterpret_cast<const Element*>(args.source) + place.offset;
  UNROLL for (u32 i = 0; i < kHeld; ++i) {
    if (i < place.count) x[i] = to_float(Element{load(&from[i].bits)});
  }
}

DEVICE void read_wire(const Arguments& args, u64 block, Values& x) {
  const OnWire place(args, block);
  for (u32 addend = 0; addend < args.addends; ++addend) {
    const u8* shard = args.source + addend * args.shard_bytes;
    const u32 codes = load(reinterpret_cast<const u32*>(shard + place.codes));
    const float scale = load(reinterpret_cast<const float*>(shard + place.scale));
    UNROLL for (u32 i = 0; i < kHeld; ++i) x[i] += scale * static_cast<signed char>(codes >> 8 * i);
  }
}

DEVICE void write_tensor(const Arguments& args, u64 block, const Values& x) {
  const InTensor place(args, block);
  Element* to = reinterpret_cast<Element*>(args.target) + place.offset;
  Floats wide;
  UNROLL for (u32 i = 0; i < kHeld; ++i) wide.at[i] = x[i];
  const Packet rounded = wide.rounded();
  UNROLL for (u32 i = 0; i < kHeld; ++i) {
    if (i < place.count) store(&to[i].bits, element_of(rounded, i));
  }
}

DEVICE void write_wire(const Arguments& args, u64 block, const Values& x) {
  u32 largest = 0;
  UNROLL for (u32 i = 0; i < kHeld; ++i) largest = greater(largest, as_bits(x[i]) << 1 >> 1);
  const float scale = scale_for(reduce_neighbours<Max>(largest));
  u32 codes = 0;
  UNROLL for (u32 i = 0; i < kHeld; ++i) codes |= (code_of(x[i], scale) & 0xFFu) << 8 * i;
  const OnWire place(args, block);
  store(reinterpret_cast<u32*>(args.target + place.codes), codes);
  if (thread_index() % kWarp) return;
  store(reinterpret_cast<float*>(args.target + place.scale), scale);
}

KERNEL(Arguments args) {
  constexpr u32 kWarps = kThreads / kWarp;
  wait_for_prior_grid();
  const u64 first = block_index() * kWarps + thread_index() / kWarp;
  for (u64 block = first; block < args.blocks; block += block_count() * kWarps) {
    Values x = {};
    if constexpr (kFromWire) read_wire(args, block, x);
    else read_tensor(args, block, x);
    if constexpr (kToWire) write_wire(args, block, x);
    else write_tensor(args, block, x);
  }
}

}  // namespace commkit
