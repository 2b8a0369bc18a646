// RMSNorm of q and of k over their columns on all ranks, in place: one-shot on two floats a token.
#pragma once
#include "core/kernel.cuh"
#include "epilogue/norm.cuh"
#include "transport/mailbox.cuh"

namespace commkit {

struct Arguments {
  Element *q, *k;
  const Element *q_weight, *k_weight;
  u64 q_stride, k_stride;
  u32 q_width, k_width;
  float inverse_q_width, inverse_k_width, eps;
  u32* sums;  // two floats a token, between kMeasure and kApply
  Matrix matrix;
  Team team;
};

// A tile is kTokens tokens. The first warps trade sums with the peers, and open the channel while
// the others load. Those hold pieces of 32 packets: first the pieces of q, then those of k.
constexpr int kTraders = (kTokens * kRanks + kWarp - 1) / kWarp * kWarp;
constexpr int kHolders = kThreads - kTraders;
constexpr int kPieceColumns = kWarp * kPack;
constexpr int kPieces = kPackets * kHolders / kWarp;

// Around another library's all-reduce it runs twice: to write our sums, then to apply the totals.
enum Pass { kWhole, kMeasure, kApply };

struct alignas(16) Squares {
  float piece[kTokens][kPieces][2];  // for q and for k; the other one is 0
  float of_rank[kTokens][2][kRanks];
};

// Where one of a thread's packets lies.
struct Place {
  bool is_k;
  u32 piece, column, width;
  Element* tensor;
  u64 stride;

  Place() = default;
  DEVICE Place(const Arguments& args, u32 q_pieces, int v) {
    const u32 packet = v * kHolders + thread_index() - kTraders;
    piece = packet / kWarp;
    is_k = piece >= q_pieces;
    column = packet * kPack - (is_k ? q_pieces * kPieceColumns : 0);
    width = is_k ? args.k_width : args.q_width;
    tensor = is_k ? args.k : args.q;
    stride = is_k ? args.k_stride : args.q_stride;
  }
};

// One thread for each token and rank trades this rank's two sums for that rank's.
DEVICE void trade_sums(Channel& channel, const Arguments& args, u64 first, u32 tokens) {
  Squares& squares = block_shared<Squares>();
  const u32 token = thread_index() / kRanks, j = thread_index() % kRanks;
  if (token >= tokens) return;
  float q = 0, k = 0;
  for (const auto& piece : squares.piece[token]) q += piece[0], k += piece[1];

  Packet sums[1] = {{{as_bits(q), as_bits(k)}}};
  UNROLL for (int part = 0; part < 2; ++part) {
    const u64 at = 2 * (first + token) + part;
    if (kPass == kMeasure) store(args.sums + at, sums[0].word[part]);
    if (kPass == kApply) sums[0].word[part] = load(args.sums + at);
  }
  send_to_twin(channel, j, 0, sums[0]);
  receive_from_twin(channel, j, sums);
  UNROLL for (int part = 0; part < 2; ++part) {
    squares.of_rank[token][part][channel.rank_at(j)] = as_float(sums[0].word[part]);
  }
}

KERNEL(Arguments args) {
  const u32 q_pieces = (args.q_width + kPieceColumns - 1) / kPieceColumns;
  Squares& squares = block_shared<Squares>();
  Channel channel(args.team);
  Place place[kPackets];
  UNROLL for (int v = 0; v < kPackets; ++v) place[v] = Place(args, q_pieces, v);
  begin_kernel(args.team);

  const bool holds = thread_index() >= kTraders;
  Weights weight[kPackets];
  FOR_EACH_ROW(index, args.matrix) {
    const u64 first = u64{index} * kTokens;
    const u32 tokens = kTokens == 1 ? 1 : lesser<u64>(args.matrix.shard[0].end - first, kTokens);
    const auto row = [&](u32 t, int v) { return place[v].tensor + (first + t) * place[v].stride; };
    const auto width = [&](u32 t, int v) { return t < tokens ? place[v].width : 0; };
    const auto for_each_packet = [&](auto work) {
      if (!holds) return;
      UNROLL for (int t = 0; t < kTokens; ++t) {
        UNROLL for (int v = 0; v < kPackets; ++v) work(t, v);
      }
    };

    Packets x[kTokens];
    for_each_packet([&](int t, int v) {
      x[t][v] = load_masked(row(t, v), place[v].column, width(t, v));
      const Element* weights = place[v].is_k ? args.k_weight : args.q_weight;
      if (t == kTokens - 1 && !again) {
        weight[v] = load_weights(weights, place[v].column, place[v].width);
      }
    });
    if (kPass == kWhole && !(kOneRow && holds)) channel.next_tile();
    for_each_packet([&](int t, int v) {
      const u32 sum = reduce_neighbours<Sum>(as_bits(Floats(x[t][v]).sum_of_squares()));
      const u32 part = thread_index() % kWarp, ours = part == place[v].is_k ? sum : 0;
      if (part < 2) squares.piece[t][place[v].piece][part] = as_float(ours);
    });
    sync_block();
    trade_sums(channel, args, first, tokens);
    sync_block();
    if (kPass == kMeasure) continue;

    for_each_packet([&](int t, int v) {
      const bool is_k = place[v].is_k;
      float sum = 0;
      for (const float theirs : squares.of_rank[t][is_k]) sum += theirs;
      const float inverse_width = is_k ? args.inverse_k_width : args.inverse_q_width;
      const float factor = inverse_rms(sum, inverse_width, args.eps);
      store_masked(row(t, v), place[v].column, width(t, v), normed(x[t][v], factor, weight[v], 0));
    });
  }
  end_kernel(channel);
}

}  // namespace commkit
