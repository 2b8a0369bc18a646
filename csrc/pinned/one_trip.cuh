// A sum in one trip. A rank's hash and its data leave together, with no fence between them, and the
// data is its own signal. Readers first wait for the hashes, since polls of data that has not come
// would fill the link.
//
// They then poll until no word is the sentinel, as in transport/mailbox.cuh. Only its writer
// changes a slot: each use of a board empties the slot of two uses ago. Every peer has ended that
// launch, since we have heard of its next. No peer polls the slot before it has heard of our next
// launch.
#pragma once
#include "pinned/board.cuh"

namespace commkit {

static_assert(kOneRow);

DEVICE u32 one_trip_slot(const Board& board, u32 uses_ahead = 0) {
  return kSlots + (board.found.one_trips + uses_ahead) % kSlots;
}

DEVICE void empty_old_slot(const Board& board) {
  const u32 parity = board.found.one_trips % 2;
  const u32 packets = parity ? board.found.one_trip_packets[1] : board.found.one_trip_packets[0];
  NO_UNROLL for (u32 box = 0; box * kThreads + thread_index() < packets; ++box) {
    store_relaxed(board.place(0, one_trip_slot(board, 2), box), sentinel_packet(), !board.fault);
  }
  const bool records = thread_index() == 0 && !board.fault;
  store_relaxed(board.state()->one_trip_packets + parity, kPackets * kThreads, records);
  store_relaxed(&board.state()->one_trips, board.found.one_trips + 1, records);
}

// Replaces packet v of our row by its sum.
DEVICE void sum_as_it_comes(Board& board, int v, bool is_due, Packet& x) {
  Packet p[kRanks];
  bool late[kRanks];
  UNROLL for (int rank = 0; rank < kRanks; ++rank) {
    p[rank] = x, late[rank] = is_due && rank != board.team.rank;
  }

  const auto has_all_come = [&] {
    UNROLL for (int rank = 0; rank < kRanks; ++rank) {
      const Packet* at = board.place(places_to(board.team, rank), one_trip_slot(board), v);
      load_relaxed(p[rank], at, late[rank]);
    }
    bool waits = false;
    UNROLL for (int rank = 0; rank < kRanks; ++rank) waits |= late[rank] &= is_incomplete(p[rank]);
    return !waits;
  };
  if (!board.fault) wait_until(board.team, board.fault, has_all_come);
  Floats sum;
  UNROLL for (int rank = 0; rank < kRanks; ++rank) sum.add(p[rank]);
  x = sum.rounded();
}

DEVICE void sum_in_one_trip(Board& board, const Tile& tile, Packets& x) {
  board.announce<false>();
  UNROLL for (int v = 0; v < kPackets; ++v) {
    Packet* at = board.place(0, one_trip_slot(board), v);
    store_relaxed(at, escaped(x[v]), tile.has(v) && !board.fault);
  }
  board.await_peers();
  UNROLL for (int v = 0; v < kPackets; ++v) sum_as_it_comes(board, v, tile.has(v), x[v]);
  empty_old_slot(board);
  board.share_fault();
  UNROLL for (int v = 0; v < kPackets; ++v) {
    if (RARELY(board.fault && tile.has(v))) x[v] = sentinel_packet();
  }
}

}  // namespace commkit
