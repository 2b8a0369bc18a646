// What pinned/sum.cuh does, over the int8 wire.
#pragma once
#include "pinned/board.cuh"
#include "wire/int8.cuh"

namespace commkit {

constexpr u32 kRowBoxes = kCodedBoxes;

DEVICE void post_coded(const Board& board, u32 first_box, const Tile& tile, const Coded& row) {
  UNROLL for (int i = 0; i < kCodedBoxes; ++i) {
    board.post(first_box + i, row.box[i], travels(tile, i));
  }
}

DEVICE void read_coded(const Board& board, u32 j, u32 first_box, const Tile& tile, Coded& row) {
  UNROLL for (int i = 0; i < kCodedBoxes; ++i) {
    board.read(row.box[i], j, first_box + i, (j > 0 || board.fault) && travels(tile, i));
  }
}

DEVICE WideRow sum_coded(const Board& board, const Tile& tile, const Packets& x) {
  const Coded own = WideRow(x).coded();
  WideRow sum;
  UNROLL for (int rank = 0; rank < kRanks; ++rank) {
    Coded row = own;
    read_coded(board, places_to(board.team, rank), 0, tile, row);
    sum.add(row);
  }
  return sum;
}

DEVICE void post_addends(const Board& board, const Tile& tile, const Packets& x) {
  post_coded(board, 0, tile, WideRow(x).coded());
}

DEVICE void sum_addends(const Board& board, const Tile& tile, Packets& x) {
  finish_own_sum(sum_coded(board, tile, x), x);
}

DEVICE void sum_and_post(const Board& board, const Tile& tile, Packets& x) {
  const Coded sums = sum_coded(board, tile, x).coded();
  post_coded(board, kRowBoxes, tile, sums);
  WideRow(sums).round_into(x);
}

DEVICE void read_sums(const Board& board, u32 j, const Tile& tile, Packets& x) {
  Coded sums = WideRow().coded();
  read_coded(board, j, kRowBoxes, tile, sums);
  WideRow(sums).round_into(x);
}

}  // namespace commkit
