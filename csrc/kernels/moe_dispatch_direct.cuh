// Writes each token straight into the outputs of the ranks that hold its experts.
#pragma once
#include "protocol/direct.cuh"
#include "protocol/tokens.cuh"

namespace commkit {

// The ids lie in a token's first piece, so the barrier of this very channel has ordered them.
DEVICE void note_arrivals(const Arguments& args, u32 token, bool failed) {
  const u32 sender = thread_index() % kWarp;
  if (sender >= kRanks) return;
  i32* ids = reinterpret_cast<i32*>(args.part[kIds].target[args.team.rank]) +
             (u64{sender} * args.routes.max_tokens + token) * args.top_k;
  bool has_come = false;
  for (u32 k = 0; k < args.top_k; ++k) {
    if (failed) store(ids + k, -1);
    else has_come |= load(ids + k) >= 0;
  }
  store<u8>(args.routes.received + u64{token} * kRanks + sender, has_come);
}

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  agree_on_tensors(channel, args.identity);
  FOR_EACH_ROW(index, args.matrix) {
    const Token token(args, index, reducer);
    const Route route = token.find_route(args);
    for (u32 j = 0; j < kRanks && !channel.fault; ++j) {
      const u32 holder = channel.rank_at(j);
      UNROLL for (int v = 0; v < kPackets; ++v) {
        token.spot[v].write(args, holder, args.team.rank, token.number, token.x[v],
                            route.has(holder));
      }
    }
  }
  channel.barrier();
  u32 turn = 0;  // the warps take the tokens in turn
  FOR_EACH_ROW(index, args.matrix) {
    const u32 pieces = args.routes.pieces;
    if (index % pieces == 0 && turn++ % (kThreads / kWarp) == thread_index() / kWarp) {
      note_arrivals(args, index / pieces, channel.fault);
    }
  }
  end_kernel(channel);
}

}  // namespace commkit
