// A row on the int8 wire, in registers. Neighbouring threads share a block of 128 elements, so a
// whole warp calls each of these.
#pragma once
#include "wire/scales.cuh"

namespace commkit {

constexpr int kPacketsPerCodeBox = sizeof(Packet) / kPack;
constexpr int kCodeBoxes = (kPackets + kPacketsPerCodeBox - 1) / kPacketsPerCodeBox;
constexpr int kCodedBoxes = kCodeBoxes + (kPackets + 3) / 4;

// A thread's codes, and then, in lane i, the scales of the warp's block i. A code travels with 127
// added, so that no word looks like a mailbox's sentinel.
struct Coded {
  Packet box[kCodedBoxes] = {};

  DEVICE u32& codes(int v, int i) {
    const int word = (v * kPack + i) / 4;
    return box[word / 4].word[word % 4];
  }
  DEVICE u32& scale(int v) { return box[kCodeBoxes + v / 4].word[v % 4]; }
};

// Whether this thread sends the box. A receiver keeps its own codes and scales for the others.
DEVICE bool travels(const Tile& tile, int box) {
  if (box < kCodeBoxes) return tile.has(box * kPacketsPerCodeBox);
  return thread_index() % kWarp < kWarp / kWireBlockThreads && tile.has((box - kCodeBoxes) * 4);
}

// A thread's part of a row, in fp32.
struct WideRow {
  Floats at[kPackets];

  WideRow() = default;
  DEVICE explicit WideRow(const Packets& x) {
    UNROLL for (int v = 0; v < kPackets; ++v) at[v] = Floats(x[v]);
  }
  DEVICE explicit WideRow(Coded row) { add(row); }

  // Poison has NaN for its scales.
  DEVICE void add(Coded row) {
    const u32 block = thread_index() % kWarp / kWireBlockThreads;
    UNROLL for (int v = 0; v < kPackets; ++v) {
      const float scale = as_float(shuffle(row.scale(v), block));
      UNROLL for (int i = 0; i < kPack; ++i) {
        const i32 code = static_cast<i32>(row.codes(v, i) >> i % 4 * 8 & 0xFF) - kLargestCode;
        at[v].at[i] += scale * code;
      }
    }
  }

  DEVICE Coded coded() const {
    Coded row;
    UNROLL for (int v = 0; v < kPackets; ++v) {
      const float scale = scale_for(at[v]);
      UNROLL for (int i = 0; i < kPack; ++i) {
        const u32 code = code_of(at[v].at[i], scale) + kLargestCode;
        row.codes(v, i) |= code << i % 4 * 8;
      }
      row.scale(v) = shuffle(as_bits(scale), thread_index() * kWireBlockThreads % kWarp);
    }
    return row;
  }

  DEVICE void round_into(Packets& x) const {
    UNROLL for (int v = 0; v < kPackets; ++v) x[v] = at[v].rounded();
  }
};

// The result of a sum that every rank has made for itself. Above two ranks it is quantised once
// more, to have the bits of a sum that has travelled.
DEVICE void finish_own_sum(const WideRow& sum, Packets& x) {
  if constexpr (kRanks == 2) sum.round_into(x);
  else WideRow(sum.coded()).round_into(x);
}

}  // namespace commkit
