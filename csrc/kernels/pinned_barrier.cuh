// Ends a round of copies through host memory: it returns once every rank has ended that round.
#pragma once
#include "pinned/board.cuh"

namespace commkit {

// Copies cannot be stopped, so after a fault the last barrier poisons what they have brought.
struct Arguments {
  u8* received[kRanks];
  u64 received_bytes[kRanks];
  Matrix matrix;
  Team team;
};

KERNEL(Arguments args) {
  Board board(args.team);
  begin_kernel(args.team);
  board.open();
  board.publish();
  // A peer that gave up has gone on copying, perhaps into what we were reading. It told us first.
  const u32 told = load_acquire(&header_of(args.team)->fault, thread_index() == kThreads - 1);
  if (!board.fault) board.fault = told;
  board.await_peers();
  NO_UNROLL for (int part = 0; board.fault && part < kRanks; ++part) {
    for (u64 at = thread_index(); at < args.received_bytes[part]; at += kThreads) {
      store<u8>(args.received[part] + at, 0xFF);
    }
  }
  board.close();
}

}  // namespace commkit
