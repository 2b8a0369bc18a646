// RMSNorm of q and of k over their columns on all ranks, in place: one-shot on two floats a token.
#pragma once
#include "core/kernel.cuh"
#include "epilogue/norm.cuh"
#include "transport/mailbox.cuh"

namespace commkit {

// A tile is kTokens tokens. Warps hold pieces of 32 packets: first those of q, then those of k.
constexpr int kPieceColumns = kWarp * kPack;
constexpr int kPieces = kPackets * kThreads / kWarp;
static_assert(kTokens * kRanks <= kThreads);

// Around another library's all-reduce it runs twice: to write our sums, then to apply the totals.
enum Pass { kWhole, kMeasure, kApply };

struct Squares {
  float piece[kTokens][kPieces];
  float of_rank[kTokens][2][kRanks];
};

// Where one of a thread's packets lies.
struct Place {
  bool is_k;
  u32 piece, column, width;
  Element* tensor;
  u64 stride;

  Place() = default;
  DEVICE Place(const Fusion& fusion, u32 q_pieces, int v) {
    piece = Tile::column_of(v) / kPieceColumns;
    is_k = piece >= q_pieces;
    column = Tile::column_of(v) - (is_k ? q_pieces * kPieceColumns : 0);
    width = is_k ? fusion.width_2 : fusion.width;
    tensor = is_k ? fusion.norm_2 : fusion.norm;
    stride = is_k ? fusion.stride_2 : fusion.stride;
  }
};

// One thread for each token and rank trades this rank's two sums for that rank's.
DEVICE void trade_sums(Lane& lane, const Arguments& args, u32 q_pieces, u64 first, u32 tokens) {
  Squares& squares = block_shared<Squares>();
  const u32 token = thread_index() / kRanks, j = thread_index() % kRanks;
  if (token >= tokens) return;
  float q = 0, k = 0;
  UNROLL for (u32 i = 0; i < kPieces; ++i) (i < q_pieces ? q : k) += squares.piece[token][i];

  Packet sums[1] = {{{as_bits(q), as_bits(k)}}};
  UNROLL for (int part = 0; part < 2; ++part) {
    const u64 at = 2 * (first + token) + part;
    if (kPass == kMeasure) store(reinterpret_cast<u32*>(args.output) + at, sums[0].word[part]);
    if (kPass == kApply) sums[0].word[part] = load(reinterpret_cast<const u32*>(args.input) + at);
  }
  // There, the thread for us is the one kRanks - j places on.
  Packet* theirs = lane.mailbox(lane.team.window[j], 0) - j + (kRanks - j);
  store_relaxed(theirs, escaped(sums[0]), j && !lane.fault);
  receive(lane, sums, [](int) { return 0; }, [&](int) { return j > 0; });
  UNROLL for (int part = 0; part < 2; ++part) {
    squares.of_rank[token][part][lane.rank_at(j)] = as_float(sums[0].word[part]);
  }
}

KERNEL(commkit_qk_norm, Arguments args) {
  const Fusion& fusion = args.fusion;
  const u32 q_pieces = (fusion.width + kPieceColumns - 1) / kPieceColumns;
  Squares& squares = block_shared<Squares>();
  Lane lane(args.team);
  Place place[kPackets];
  UNROLL for (int v = 0; v < kPackets; ++v) place[v] = Place(fusion, q_pieces, v);
  wait_for_prior_grid();

  Packets weight;
  UNROLL for (int v = 0; v < kPackets; ++v) {
    const Element* weights = place[v].is_k ? fusion.weight_2 : fusion.weight;
    weight[v] = load_masked<false>(weights, place[v].column, place[v].width);
  }
  FOR_EACH_ROW(index, args) {
    const u64 first = u64{index} * kTokens;
    const u32 tokens = lesser<u64>(args.shard[0].end - first, kTokens);
    const auto row = [&](u32 t, int v) { return place[v].tensor + (first + t) * place[v].stride; };
    const auto width = [&](u32 t, int v) { return t < tokens ? place[v].width : 0; };

    Packets x[kTokens];
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        x[t][v] = load_masked(row(t, v), place[v].column, width(t, v));
      }
    }
    if (kPass == kWhole) lane.next_tile();
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        const u32 sum = reduce_neighbours<Sum>(as_bits(Floats(x[t][v]).sum_of_squares()));
        if (thread_index() % kWarp == 0) squares.piece[t][place[v].piece] = as_float(sum);
      }
    }
    sync_block();
    trade_sums(lane, args, q_pieces, first, tokens);
    sync_block();
    if (kPass == kMeasure) continue;

    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kPackets; ++v) {
        const bool is_k = place[v].is_k;
        float sum = 0;
        UNROLL for (int rank = 0; rank < kRanks; ++rank) sum += squares.of_rank[t][is_k][rank];
        const float inverse_width = is_k ? fusion.inverse_width_2 : fusion.inverse_width;
        const float factor = inverse_rms(sum, inverse_width, fusion.eps);
        const Packet norm = normed(x[t][v], factor, weight[v], 0);
        store_masked(row(t, v), place[v].column, width(t, v), norm);
      }
    }
  }
  end_kernel(lane);
}

}  // namespace commkit
