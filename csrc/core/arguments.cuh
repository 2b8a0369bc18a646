// What the arguments of all kernels have. Each kernel, source, epilogue and quantiser declares the
// rest in its own header. commkit/kernels/arguments.py reads these declarations, so they hold only
// pointers, u32, u64, float and such structs, and no two fields of a kernel share a name.
//
// A kernel's source is a few constants followed by includes (commkit/kernels/kernel.py):
//   Element       the type of the data
//   kRanks        the group's size
//   kShards       1, or kRanks where each rank owns a part of the data
//   kThreads      threads a block, and kBlocksPerSm blocks must fit on an SM
//   kPackets      packets that a thread holds of a row
//   kCluster      blocks that share a row
//   kTokens       rows that a block of QK-norm holds at once
//   kBoxes        mailboxes that a thread has for a tile
//   kOneRow       each block has a single row, so the kernel has no loop
//   kRagged       rows may start or end inside a packet
//   kStreamed     the message is too large to stay in the cache
//   kPaced        a block sends to one peer at a time, as PCIe needs
//   kBounded      waits have a deadline; off only to measure what that costs
#pragma once
#include "core/ptx.cuh"

namespace commkit {

constexpr int kMostRanks = 72;
constexpr int kMaskWords = 3;  // one bit a rank

// It lies in host memory; commkit/memory/reports.py mirrors it.
struct Report {
  // Why the group stopped. `fault` is written last.
  u32 fault, op, sequence;
  u32 missing[kMaskWords];
  u32 call;
  u32 called[2][kMostRanks];

  u32 cancelled;  // the one word that the host writes

  // The last long wait.
  u32 stalled_op, stalled_call;
  u32 is_late[kMostRanks];
  u64 stall;  // its launch's sequence number, above its length in ticks of 2^20 ns
  u64 waited_ns[kMostRanks];
};

// Tables are in ring order: entry j belongs to rank (rank + j) % kRanks, so entry 0 is our own.
struct Team {
  u32 rank;
  u32 launch_id;  // eager launches count in even numbers, and captured ones in odd
  u32 op;
  u32 call;  // a hash of the call and the kernel, whose lowest bit is 0
  u32 timeout_ticks;
  u32 signals_early;  // the next grid may start before our last store
  u32 controls, mailboxes;  // where this launch's channels lie in a window
  u32 slot_bytes, tiles_per_epoch;
  char* window[kRanks];
  char* multicast;
  char* state;  // on this GPU: our own window, unless the windows lie in host memory
  Report* report;
};

// The elements [begin, end) of a tensor.
struct Shard {
  u64 begin, end;
  u64 first_row;
};

// The data as rows. Data without rows of its own is cut into some.
struct Matrix {
  u32 rows, columns;  // of the longest shard
  Shard shard[kShards];
};

}  // namespace commkit
