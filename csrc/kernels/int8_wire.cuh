// One pass from a tensor or from the int8 wire, to either. commkit/core/wire.py has the format.
// A thread has a packet of a block.
#pragma once
#include "wire/scales.cuh"

namespace commkit {

struct Arguments {
  const u8* source;
  u8* target;
  u64 shard_bytes;
  u32 blocks;         // to write
  u32 tensor_blocks;  // those past the tensor's end are zeros
  u32 shard_blocks;
  u32 addends;  // the shards to sum
  u32 width;
  Matrix matrix;
  Team team;
};

constexpr int kCodeWords = kPack / 4;

DEVICE u32 place_in_block() { return thread_index() % kWireBlockThreads * kPack; }

// This thread's packet of a block in the tensor.
struct InTensor {
  u64 row_offset;
  u32 column, width;

  DEVICE InTensor(const Arguments& args, u32 block) {
    const u32 row_blocks = (args.width + kWireBlock - 1) / kWireBlock;
    row_offset = u64{block / row_blocks} * args.width;
    column = block % row_blocks * kWireBlock + place_in_block();
    width = block < args.tensor_blocks ? args.width : 0;
  }
};

// Where this thread's codes and their scale lie on the wire.
struct OnWire {
  u64 codes, scale;

  DEVICE OnWire(const Arguments& args, u32 block) {
    const u64 shard = block / args.shard_blocks * args.shard_bytes, at = block % args.shard_blocks;
    codes = shard + at * kWireBlock + place_in_block();
    scale = shard + u64{args.shard_blocks} * kWireBlock + at * sizeof(float);
  }
};

DEVICE Floats read_tensor(const Arguments& args, u32 block) {
  const InTensor place(args, block);
  const Element* row = reinterpret_cast<const Element*>(args.source) + place.row_offset;
  return Floats(load_masked(row, place.column, place.width));
}

DEVICE Floats read_wire(const Arguments& args, u32 block) {
  const OnWire place(args, block);
  Floats x;
  for (u32 addend = 0; block < args.blocks && addend < args.addends; ++addend) {
    const u8* shard = args.source + addend * args.shard_bytes;
    const float scale = load(reinterpret_cast<const float*>(shard + place.scale));
    UNROLL for (int w = 0; w < kCodeWords; ++w) {
      const u32 codes = load(reinterpret_cast<const u32*>(shard + place.codes) + w);
      UNROLL for (int i = 0; i < 4; ++i) {
        x.at[4 * w + i] += scale * static_cast<signed char>(codes >> 8 * i);
      }
    }
  }
  return x;
}

DEVICE void write_tensor(const Arguments& args, u32 block, const Floats& x) {
  const InTensor place(args, block);
  Element* row = reinterpret_cast<Element*>(args.target) + place.row_offset;
  store_masked(row, place.column, place.width, x.rounded());
}

DEVICE void write_wire(const Arguments& args, u32 block, const Floats& x) {
  const float scale = scale_for(x);
  if (block >= args.blocks) return;
  const OnWire place(args, block);
  UNROLL for (int w = 0; w < kCodeWords; ++w) {
    u32 codes = 0;
    UNROLL for (int i = 0; i < 4; ++i) codes |= (code_of(x.at[4 * w + i], scale) & 0xFFu) << 8 * i;
    store(reinterpret_cast<u32*>(args.target + place.codes) + w, codes);
  }
  if (place_in_block() == 0) store(reinterpret_cast<float*>(args.target + place.scale), scale);
}

// Whole warps stay in the loop, since they share their largest magnitudes.
KERNEL(Arguments args) {
  constexpr u32 kAtOnce = kThreads / kWireBlockThreads;
  wait_for_prior_grid();
  for (u32 first = block_index() * kAtOnce; first < args.blocks; first += block_count() * kAtOnce) {
    const u32 block = first + thread_index() / kWireBlockThreads;
    const Floats x = kFromWire ? read_wire(args, block) : read_tensor(args, block);
    if constexpr (kToWire) write_wire(args, block, x);
    else write_tensor(args, block, x);
  }
}

}  // namespace commkit
