// Sums and maxima over a row.
//
// A row is cut into pieces of 32 packets, and each level adds in a fixed order. The result so
// depends on the row alone, never on the launch shape, the algorithm or the batch.
#pragma once
#include "core/tile.cuh"

namespace commkit {

struct Sum {
  static DEVICE u32 of(u32 a, u32 b) { return as_bits(as_float(a) + as_float(b)); }
};
struct Max {
  static DEVICE u32 of(u32 a, u32 b) { return greater(a, b); }
};

// Over each aligned run of kSpan threads of a warp.
template <class Op, int kSpan = kWarp>
DEVICE u32 reduce_neighbours(u32 bits) {
  UNROLL for (int mask = 1; mask < kSpan; mask *= 2) bits = Op::of(bits, shuffle_xor(bits, mask));
  return bits;
}

class RowReducer {
  static constexpr int kPieces = kPackets * kCluster * kThreads / kWarp;
  static constexpr u32 kAbsent = ~0u;

  // Two sets, so that one barrier a reduction is enough. A cluster has one row and uses each once.
  struct Pieces {
    u32 bits[2][kPieces];
  };
  u32 turn_ = 0;

 public:
  DEVICE RowReducer() {
    if constexpr (kCluster > 1) {
      static_assert(kPieces <= kThreads);
      for (auto& set : block_shared<Pieces>().bits) {
        if (thread_index() < kPieces) set[thread_index()] = kAbsent;
      }
      cluster_arrive();
    }
  }

  // Every thread of the row calls this, with one non-negative value for each of its packets.
  template <class Op>
  DEVICE float reduce(const Tile& tile, const u32 (&bits)[kPackets]) {
    u32* pieces = block_shared<Pieces>().bits[turn_ % 2];
    const u32 lane = thread_index() % kWarp;
    if (kCluster > 1 && turn_ == 0) cluster_wait();
    ++turn_;

    u32 ours[kPackets];
    UNROLL for (int v = 0; v < kPackets; ++v) ours[v] = reduce_neighbours<Op>(bits[v]);
    if (lane < kCluster) {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        u32* at = pieces + tile.column[v] / (kWarp * kPack);
        if constexpr (kCluster > 1) store_in_cluster(at, lane, lesser(ours[v], kAbsent - 1));
        else *at = ours[v];
      }
    }
    if constexpr (kCluster == 1) sync_block();

    u32 total = 0;
    UNROLL for (u32 first = 0; first < kPieces; first += kWarp) {
      const u32 piece = piece_at(pieces + lesser<u32>(first + lane, kPieces - 1));
      total = Op::of(total, first + lane < kPieces ? piece : 0);
    }
    return as_float(reduce_neighbours<Op>(total));
  }

 private:
  // A cluster barrier would wait for all earlier global stores, so poll the piece itself. This
  // needs no deadline: a cluster is resident as a whole, and its own waits are bounded.
  // The warp leaves together, as it does from a mailbox.
  static DEVICE u32 piece_at(const u32* at) {
    if constexpr (kCluster == 1) return *at;
    u32 piece;
    do piece = load_from_cluster(at);
    while (sync_warp_any(piece == kAbsent));
    return piece;
  }
};

}  // namespace commkit
