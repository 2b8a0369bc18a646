// Where tokens go among the ranks that hold the experts. Each warp finds that out for itself.
// A token is cut into kPieces tiles.
#pragma once
#include "core/row_reducer.cuh"

namespace commkit {

static_assert(kRanks <= kWarp);

// A route is a byte for each token and rank: 0, 1 if the token travels between us, or kBadId.
constexpr u8 kBadId = 2;

struct Routes {
  u8 *received, *sent;
  u32 tokens, max_tokens;  // of this rank, and of any
};

struct Route {
  u32 ranks;  // a bit each
  bool is_bad;

  DEVICE bool has(u32 rank) const { return ranks >> rank & 1; }

  // The same bits in ring order.
  DEVICE u32 from(u32 rank) const { return (u64{ranks} << kRanks | ranks) >> rank; }
};

// Reads the routes of a block's tiles one tile ahead, since the loads of rows depend on them.
class RouteReader {
  const u8* routes_;
  u32 tokens_, index_ = block_index(), code_;

  DEVICE void fetch() {
    const u32 token = index_ / kPieces, rank = thread_index() % kWarp;
    code_ = token < tokens_ && rank < kRanks ? load(routes_ + u64{token} * kRanks + rank) : 0;
  }

 public:
  DEVICE RouteReader(const u8* routes, u32 tokens) : routes_(routes), tokens_(tokens) { fetch(); }

  DEVICE Route next() {
    const Route route = {ballot(code_ == 1), ballot(code_ == kBadId) != 0};
    if (!kOneRow) index_ += block_count(), fetch();
    return route;
  }
};

DEVICE void write_route(u8* routes, u32 token, Route route) {
  if (const u32 rank = thread_index(); rank < kRanks) {
    store<u8>(routes + u64{token} * kRanks + rank, route.is_bad ? kBadId : route.has(rank));
  }
}

// The piece of a row of `width` that tile `index` covers.
DEVICE Tile piece_of(const Matrix& matrix, u32 width, u32 index) {
  const u64 row = index / kPieces;
  return Tile(matrix, Shard{row * width, (row + 1) * width, 0}, index % kPieces);
}

// Where the rows of rank `owner` start among those of all ranks.
DEVICE u64 offset_of(const Routes& routes, u32 width, u32 owner) {
  return u64{routes.max_tokens} * width * owner;
}

}  // namespace commkit
