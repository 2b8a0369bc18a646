// The one parameter of every kernel; commkit/kernels/arguments.py mirrors it field by field.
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
//   kSignalsEarly the next grid may start before our last store
//   kBounded      waits have a deadline; off only to measure what that costs
#pragma once
#include "core/ptx.cuh"

namespace commkit {

constexpr int kMaskWords = 3;  // one bit a rank

// Why a group stopped. It lies in host memory, and `fault` is written last.
struct Report {
  u32 fault, op, sequence;
  u32 missing[kMaskWords];
};

// Tables are in ring order: entry j belongs to rank (rank + j) % kRanks, so entry 0 is our own.
struct Team {
  u32 rank;
  u32 launch_id;  // eager launches count in even numbers, and captured ones in odd
  u32 op;
  u32 timeout_ticks;
  u32 controls, mailboxes;  // where this launch's channels lie in a window
  u32 slot_bytes, tiles_per_epoch;
  char* window[kRanks];
  char* multicast;
  Report* report;
};

// The elements [begin, end) of a tensor.
struct Shard {
  u64 begin, end;
  u64 first_row;
  const Element* input;  // this rank's tensors, where peers reach them directly
  Element* output;
};

// A pointer is null where the caller left the tensor out.
struct Fusion {
  const Element *residual, *add_in, *weight, *weight_2;
  Element *residual_out, *norm, *norm_2;
  u8 *quant, *scale;
  const float* given_scale;  // where null, `given_scale_value` holds
  const Element* experts;
  const void *expert_weights, *expert_indices;
  u64 stride, stride_2;
  u32 width, width_2;
  u32 terms, expert_rows;
  u32 quant_rows;
  float inverse_width, inverse_width_2, eps, eps_2;
  float weight_bias, routed_scale, given_scale_value;
};

struct Arguments {
  const Element* input;
  Element* output;
  u32 rows, columns;  // of the longest shard; data without rows is cut into some
  u64 run;            // a gather along an inner dimension interleaves runs of this length
  Team team;
  Shard shard[kShards];
  Fusion fusion;
};

}  // namespace commkit
