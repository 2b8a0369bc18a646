// All-reduce on tensors that peers reach directly: each byte is read once and written once.
#pragma once
#include "core/kernel.cuh"
#include "transport/mailbox.cuh"

namespace commkit {

struct Arguments {
  const Element* inputs[kRanks];  // in rank order
  Element* outputs[kRanks];
  u64 identity;  // a hash of where the tensors lie
  Matrix matrix;
  Team team;
};

static_assert(kBoxes >= kRanks);

// Hearing from a rank says that its input is ready and that it means the same tensors.
DEVICE void agree_on_tensors(Channel& channel, const Arguments& args) {
  channel.next_tile();
  if (thread_index() == 0) {
    const u64 identity = args.identity;
    const Packet ours = escaped({{static_cast<u32>(identity), static_cast<u32>(identity >> 32)}});
    UNROLL for (int j = 1; j < kRanks; ++j) send(channel, j, channel.team.rank, ours);
    Packet theirs[kRanks];
    UNROLL for (int rank = 0; rank < kRanks; ++rank) theirs[rank] = ours;
    receive<false>(channel, theirs, [](int rank) { return rank; },
                   [&](u32 rank) { return rank != channel.team.rank; });
    UNROLL for (int rank = 0; rank < kRanks; ++rank) {
      const Packet heard = theirs[rank];
      const bool same = heard.word[0] == ours.word[0] && heard.word[1] == ours.word[1];
      if (!same && !channel.fault) channel.fault = found_here(channel.team, kMismatch);
    }
  }
  channel.share_fault();
}

DEVICE void sum_row(const Arguments& args, const Tile& tile) {
  Packets x[kRanks];
  UNROLL for (int rank = 0; rank < kRanks; ++rank) tile.read(args.inputs[rank], x[rank]);
  Packets total;
  UNROLL for (int v = 0; v < kPackets; ++v) {
    Floats sum;
    UNROLL for (int rank = 0; rank < kRanks; ++rank) sum.add(x[rank][v]);
    total[v] = sum.rounded();
  }
  UNROLL for (int rank = 0; rank < kRanks; ++rank) tile.write(args.outputs[rank], total);
}

DEVICE void poison_rows(const Arguments& args) {
  Packets poison;
  UNROLL for (int v = 0; v < kPackets; ++v) poison[v] = sentinel_packet();
  FOR_EACH_ROW(index, args.matrix) {
    for (const Shard& shard : args.matrix.shard) {
      Tile(args.matrix, shard, index).write(args.outputs[args.team.rank], poison);
    }
  }
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  agree_on_tensors(channel, args);
  if (!channel.fault) {
    FOR_EACH_ROW(index, args.matrix) sum_row(args, Tile(args.matrix, 0, index));
  }
  channel.barrier();
  if (channel.fault) poison_rows(args);
  end_kernel(channel);
}

}  // namespace commkit
