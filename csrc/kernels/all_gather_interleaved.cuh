// A gather along an inner dimension: the output takes `run` elements from each rank in turn.
#pragma once
#include "core/kernel.cuh"
#include "protocol/shards.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  u64 run;
  Matrix matrix;
  Team team;
};

static_assert(kBoxes * 4 >= kShardBoxes * 5);

// Writes a packet of `count` elements that starts `place` into a run.
DEVICE void store_in_runs(const Arguments& args, Element* run, u64 place, u32 count, Packet p) {
  if (!kRagged || (is_aligned(run + place) && place + kPack <= args.run)) {
    return store_packet<kStreamed>(run + place, p, count > 0);
  }
  UNROLL for (u32 i = 0; i < kPack; ++i) {
    if (i < count) store(&run[place].bits, element_of(p, i));
    if (++place == args.run) place = 0, run += kRanks * args.run;
  }
}

// The one shard is the whole input, so one division serves all ranks.
KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    const Tile ours(args.matrix, 0, index);
    Packets x;
    ours.read(args.input, x);
    Element* first_run[kPackets];  // rank 0's
    u64 place[kPackets];
    UNROLL for (int v = 0; v < kPackets; ++v) {
      place[v] = (ours.offset + ours.column[v]) % args.run;
      first_run[v] = args.output + (ours.offset + ours.column[v] - place[v]) * kRanks;
    }
    begin_tile(channel);
    broadcast_row(channel, 0, ours, x);
    const auto store_row = [&](int j, const Tile&, Packets& row) {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        const u32 count = ours.has(v) ? ours.width - ours.column[v] : 0;
        store_in_runs(args, first_run[v] + channel.rank_at(j) * args.run, place[v], count, row[v]);
      }
    };
    collect<kHearsItself, true>(channel, row_of(args.matrix, index), 0, x, store_row);
  }
  end_kernel(channel);
}

}  // namespace commkit
