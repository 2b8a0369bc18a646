// One-shot and two-shot over the int8 wire. In two shots, ranks take turns to own a warp's packets.
#pragma once
#include "transport/mailbox.cuh"
#include "wire/int8.cuh"

namespace commkit {

constexpr int kSumBoxes = kRanks * kCodedBoxes;  // the first after the addends'
static_assert(kBoxes >= kSumBoxes + (kTwoShot ? kCodedBoxes : 0) && !kHearsItself);

DEVICE void begin_exchange(Channel& channel) { begin_tile(channel); }

DEVICE void broadcast_coded(Channel& channel, u32 first_box, const Tile& tile, const Coded& row,
                            bool when) {
  in_turns(channel, [&] {
    UNROLL for (int i = 0; i < kCodedBoxes; ++i) {
      broadcast(channel, first_box + i, row.box[i], when && travels(tile, i));
    }
  });
}

DEVICE void receive_coded(Channel& channel, u32 first_box, const Tile& tile, Coded& row) {
  receive(channel, row.box, [&](int i) { return first_box + i; },
          [&](int i) { return travels(tile, i); });
}

DEVICE WideRow sum_coded(Channel& channel, const Tile& tile, const Coded& own) {
  WideRow sum;
  for (u32 rank = 0; rank < kRanks; ++rank) {
    Coded row = own;
    if (rank != channel.team.rank) receive_coded(channel, rank * kCodedBoxes, tile, row);
    sum.add(row);
  }
  return sum;
}

DEVICE void exchange(Channel& channel, const Tile& tile, Packets& x) {
  const u32 rank = channel.team.rank, own_boxes = rank * kCodedBoxes;
  Coded row = WideRow(x).coded();
  if constexpr (!kTwoShot) {
    broadcast_coded(channel, own_boxes, tile, row, true);
    finish_own_sum(sum_coded(channel, tile, row), x);
    return;
  }
  const u32 turn = tile.row * kCluster + block_index() % kCluster + thread_index() / kWarp;
  const u32 owner = (turn + kRanks - rank) % kRanks;  // 0 is us
  in_turns(channel, [&] {
    UNROLL for (int i = 0; i < kCodedBoxes; ++i) {
      send(channel, owner, own_boxes + i, row.box[i], owner && travels(tile, i));
    }
  });
  if (!owner) row = sum_coded(channel, tile, row).coded();
  broadcast_coded(channel, kSumBoxes, tile, row, !owner);
  if (owner) receive_coded(channel, kSumBoxes, tile, row);
  WideRow(row).round_into(x);
}

}  // namespace commkit
