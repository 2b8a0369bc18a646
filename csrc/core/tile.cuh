// The part of one row that a thread holds, and masked access to it.
#pragma once
#include "core/arguments.cuh"
#include "core/numbers.cuh"

namespace commkit {

using Packets = Packet[kPackets];

constexpr u32 kNoColumn = ~0u;  // past the end of any row

DEVICE bool is_aligned(const void* at) { return reinterpret_cast<u64>(at) % sizeof(Packet) == 0; }

// Whether a packet lies all inside its row or all outside, and so is one access.
DEVICE bool is_whole(const void* at, u32 column, u32 width) {
  return !kRagged || column >= width || (is_aligned(at) && column + kPack <= width);
}

// The packet at `column` of a row of `width`, with zeros past the end.
template <bool kStream = kStreamed>
DEVICE Packet load_masked(const Element* row, u32 column, u32 width) {
  Packet p = {};
  const Element* at = row + column;
  if (is_whole(at, column, width)) return load_packet<kStream>(p, at, column < width), p;
  UNROLL for (u32 i = 0; i < kPack; ++i) {
    const u32 bit = i * sizeof(Element) * 8;
    if (column + i < width) p.word[bit / 32] |= u32{load(&at[i].bits)} << bit % 32;
  }
  return p;
}

DEVICE Element::Bits element_of(Packet p, u32 i) {
  const u32 bit = i * sizeof(Element) * 8;
  return static_cast<Element::Bits>(p.word[bit / 32] >> bit % 32);
}

DEVICE void store_masked(Element* row, u32 column, u32 width, Packet p) {
  Element* at = row + column;
  if (is_whole(at, column, width)) return store_packet<kStreamed>(at, p, column < width);
  UNROLL for (u32 i = 0; i < kPack; ++i) {
    if (column + i < width) store(&at[i].bits, element_of(p, i));
  }
}

struct Tile {
  u64 offset;  // of the row's first element in its tensor
  u32 row;
  u32 width;  // 0 past the end of the shard
  u32 column[kPackets];

  // Row `index` of shard j.
  DEVICE Tile(const Matrix& matrix, u32 j, u32 index) : Tile(matrix, matrix.shard[j], index) {}
  DEVICE Tile(const Matrix& matrix, const Shard& shard, u32 index)
      : offset(shard.begin + u64{index} * matrix.columns),
        row(shard.first_row + index),
        width(offset < shard.end ? lesser<u64>(shard.end - offset, matrix.columns) : 0) {
    UNROLL for (int v = 0; v < kPackets; ++v) column[v] = column_of(v);
  }

  static DEVICE u32 column_of(u32 v) {
    return ((v * kCluster + block_index() % kCluster) * kThreads + thread_index()) * kPack;
  }

  // The same row in a tensor that holds this shard alone.
  DEVICE Tile within(const Shard& shard) const {
    Tile local = *this;
    local.offset -= shard.begin;
    local.row -= shard.first_row;
    return local;
  }

  DEVICE bool has(int v) const { return column[v] < width; }

  DEVICE Packet read(const Element* tensor, int v) const {
    return load_masked(tensor + offset, column[v], width);
  }
  DEVICE void read(const Element* tensor, Packets& x) const {
    UNROLL for (int v = 0; v < kPackets; ++v) x[v] = read(tensor, v);
  }
  DEVICE void write(Element* tensor, const Packets& x) const {
    UNROLL for (int v = 0; v < kPackets; ++v) store_masked(tensor + offset, column[v], width, x[v]);
  }
};

// Blocks take rows in turn. Every block has at least one.
#define FOR_EACH_ROW(index, matrix)                                                             \
  for (u32 index = block_index() / kCluster, again = 0; kOneRow ? !again : index < matrix.rows; \
       index += block_count() / kCluster, again = 1)

// How many things of `packets` packets each a thread keeps in flight, out of `count`.
constexpr int batch_of(int count, int packets) {
  const int fitting = packets < 8 ? 8 / packets : 1;
  return fitting < count ? fitting : count;
}
constexpr int kShardsAtOnce = batch_of(kRanks, kPackets);

}  // namespace commkit
