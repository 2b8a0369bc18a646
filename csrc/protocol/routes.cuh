// Where tokens go among the ranks that hold the experts. Each warp finds that out for itself.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

static_assert(kRanks <= kWarp);

// A route is a byte for each token and rank: 0, 1 if the token travels between us, or kBadId.
constexpr u8 kBadId = 2;

struct Routes {
  u8 *received, *sent;
  u32 tokens, max_tokens;  // of this rank, and of any
  u32 pieces;              // the tiles of a token
};

struct Route {
  u32 ranks;  // a bit each
  bool is_bad;

  DEVICE bool has(u32 rank) const { return ranks >> rank & 1; }
};

DEVICE Route read_route(const u8* routes, u32 token, bool exists) {
  const u32 rank = thread_index() % kWarp;
  const u8 code = exists && rank < kRanks ? load(routes + u64{token} * kRanks + rank) : 0;
  return {ballot(code == 1), ballot(code == kBadId) != 0};
}

DEVICE void write_route(u8* routes, u32 token, Route route) {
  if (const u32 rank = thread_index(); rank < kRanks) {
    store<u8>(routes + u64{token} * kRanks + rank, route.is_bad ? kBadId : route.has(rank));
  }
}

// The piece of a row of `width` that tile `index` covers, in the rows of rank `owner`.
DEVICE Tile piece_of(const Matrix& matrix, const Routes& routes, u32 width, u32 owner, u32 index) {
  const u64 row = u64{owner} * routes.max_tokens + index / routes.pieces;
  return Tile(matrix, Shard{row * width, (row + 1) * width, 0}, index % routes.pieces);
}

}  // namespace commkit
