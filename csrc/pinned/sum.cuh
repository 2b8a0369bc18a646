// The exact sum: fp32, from zero, in rank order.
#pragma once
#include "pinned/board.cuh"

namespace commkit {

// Replaces x by its sum with the peers' rows at `first_box`.
DEVICE void sum_posted_rows(const Board& board, u32 first_box, const Tile& tile, Packets& x) {
  Floats sum[kPackets];
  UNROLL for (int first = 0; first < kRanks; first += kShardsAtOnce) {
    Packets rows[kShardsAtOnce];
    UNROLL for (int s = 0; s < kShardsAtOnce && first + s < kRanks; ++s) {
      const u32 j = places_to(board.team, first + s);
      UNROLL for (int v = 0; v < kPackets; ++v) {
        rows[s][v] = x[v];
        board.read(rows[s][v], j, first_box + v, j > 0 && tile.has(v));
      }
    }
    UNROLL for (int s = 0; s < kShardsAtOnce && first + s < kRanks; ++s) {
      UNROLL for (int v = 0; v < kPackets; ++v) sum[v].add(rows[s][v]);
    }
  }
  UNROLL for (int v = 0; v < kPackets; ++v) x[v] = sum[v].rounded();
}

// The steps of an all-reduce. Addends lie in the first boxes, and sums in as many after them.
constexpr u32 kRowBoxes = kPackets;

DEVICE void post_addends(const Board& board, const Tile& tile, const Packets& x) {
  post_row(board, 0, tile, x);
}

DEVICE void sum_addends(const Board& board, const Tile& tile, Packets& x) {
  sum_posted_rows(board, 0, tile, x);
}

DEVICE void sum_and_post(const Board& board, const Tile& tile, Packets& x) {
  sum_addends(board, tile, x);
  post_row(board, kRowBoxes, tile, x);
}

DEVICE void read_sums(const Board& board, u32 j, const Tile& tile, Packets& x) {
  read_row(board, j, kRowBoxes, tile, x);
}

}  // namespace commkit
