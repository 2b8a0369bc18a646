// Two-shot for large messages, with barriers in place of markers. It moves the same bytes between
// ranks, and writes less than half as many to memory: nothing is emptied, and each sum is written
// once and read by all. A block takes a chunk of rows through each phase, to spread the barriers.
#pragma once
#include "core/kernel.cuh"
#include "protocol/columns.cuh"

namespace commkit {

// Box `rank * kOwned + u` of a staged row holds that rank's addend, or in its own window the sum.
static_assert(kBoxes >= kPackets);

// The tile without the packets that we sum, or with those alone.
DEVICE Tile part_of(Tile tile, bool ours) {
  UNROLL for (int v = 0; v < kPackets; ++v) {
    if ((v % kRanks == 0) != ours) tile.column[v] = kNoColumn;
  }
  return tile;
}

DEVICE void push_addends(const Arguments& args, Lane& lane, const Tile& tile, u32 place) {
  const Tile theirs = part_of(tile, false);
  Packets x;
  read_source(args, theirs, x);
  UNROLL for (int v = 0; v < kPackets; ++v) {
    Packet* box = lane.stage(v % kRanks, place, lane.team.rank * kOwned + v / kRanks);
    store_relaxed(box, x[v], theirs.has(v) && !lane.fault);
  }
}

DEVICE void sum_addends(const Arguments& args, Lane& lane, const Tile& tile, u32 place) {
  Packets own, addend = {};
  UNROLL for (u32 v = 0; v < kPackets; ++v) {
    const u32 u = v / kRanks, rank = v % kRanks;
    const bool is_due = rank != lane.team.rank && tile.has(u * kRanks);
    load_relaxed(addend[v], lane.stage(0, place, rank * kOwned + u), is_due);
  }
  read_source(args, part_of(tile, true), own);
  UNROLL for (u32 u = 0; u < kOwned; ++u) {
    Floats sum;
    UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
      sum.add(rank == lane.team.rank ? own[u * kRanks] : addend[u * kRanks + rank]);
    }
    Packet* box = lane.stage(0, place, lane.team.rank * kOwned + u);
    store_relaxed(box, sum.rounded(), tile.has(u * kRanks) && !lane.fault);
  }
}

DEVICE void pull_sums(Lane& lane, const Tile& tile, u32 place, Packets& x) {
  UNROLL for (int v = 0; v < kPackets; ++v) {
    const u32 j = v % kRanks;
    x[v] = lane.fault ? empty_packet() : Packet{};
    const Packet* box = lane.stage(j, place, lane.rank_at(j) * kOwned + v / kRanks);
    load_relaxed(x[v], box, tile.has(v) && !lane.fault);
  }
}

// The second barrier frees the addends' boxes, and the next chunk's first one frees the sums'.
KERNEL(commkit_staged, Arguments args) {
  Lane lane(args.team);
  RowReducer reducer;
  wait_for_prior_grid();
  lane.next_tile();
  lane.await_peers();  // a launch of another shape may have left sums where our addends go
  const u32 chunk = args.team.tiles_per_step, stride = block_count();
  for (u32 first = block_index(); first < args.rows; first += chunk * stride) {
    const auto for_chunk = [&](auto phase) {
      NO_UNROLL for (u32 place = 0; place < chunk && first + place * stride < args.rows; ++place) {
        Tile tile(args, args.shard[0], first + place * stride);
        arrange(lane, tile);
        phase(tile, place);
      }
    };
    for_chunk([&](const Tile& tile, u32 place) { push_addends(args, lane, tile, place); });
    lane.meet();
    for_chunk([&](const Tile& tile, u32 place) { sum_addends(args, lane, tile, place); });
    lane.meet();
    for_chunk([&](const Tile& tile, u32 place) {
      Packets x;
      pull_sums(lane, tile, place, x);
      Epilogue(args, tile).finish(args, tile, x, reducer);
    });
  }
  pad_scales(args.fusion);
  end_kernel(lane);
}

}  // namespace commkit
