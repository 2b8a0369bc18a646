// Writes each token straight into the outputs of the ranks that hold its experts.
#pragma once
#include "protocol/direct.cuh"
#include "protocol/tokens.cuh"

namespace commkit {

// The ids lie in a token's first piece, so the barrier of this very channel has ordered them.
// Lane k reads id k of every sender.
DEVICE void note_arrivals(const Arguments& args, u32 token, bool failed) {
  const u32 lane = thread_index() % kWarp;
  i32* ids = reinterpret_cast<i32*>(args.part[kIds].target[0]) + u64{token} * args.top_k + lane;
  i32 id[kRanks];
  UNROLL for (int sender = 0; sender < kRanks; ++sender) {
    i32* at = ids + offset_of(args.routes, args.top_k, sender);
    if (RARELY(failed) && lane < args.top_k) store(at, -1);
    id[sender] = lane < args.top_k ? load(at) : -1;
  }
  u32 senders = 0;
  UNROLL for (int sender = 0; sender < kRanks; ++sender) {
    senders |= ballot(id[sender] >= 0) ? 1u << sender : 0;
  }
  u8* received = args.routes.received + u64{token} * kRanks;
  if (lane < kRanks) store<u8>(received + lane, senders >> lane & 1);
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  agree_on_tensors(channel, args.identity);
  FOR_EACH_ROW(index, args.matrix) {
    Token token(args, index);
    token.read(args, reducer);
    const u32 holders = token.find_route(args).from(args.team.rank);
    if (channel.fault) continue;
    token.write([&](bool whole) {
      UNROLL for (int j = 0; j < kRanks; ++j) {
        UNROLL for (int v = 0; v < kPackets; ++v) {
          token.spot[v].write(args, whole, j, args.team.rank, token.x[v], holders >> j & 1);
        }
      }
    });
  }
  channel.barrier();
  u32 turn = 0;  // the warps take the tokens in turn
  FOR_EACH_ROW(index, args.matrix) {
    if (index % kPieces == 0 && turn++ % (kThreads / kWarp) == thread_index() / kWarp) {
      note_arrivals(args, index / kPieces, channel.fault);
    }
  }
  end_kernel(channel);
}

}  // namespace commkit
