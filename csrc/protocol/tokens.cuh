// A token as moe_dispatch sends it: the packets of its ids, weights, scales and row, in turn.
// Only the first kMixedPackets of a thread can belong to anything but the row.
#pragma once
#include "core/kernel.cuh"
#include "protocol/routes.cuh"

namespace commkit {

enum { kIds, kRow = kParts - 1 };

struct Part {
  const u8* source;
  u8* target[kRanks];  // in ring order; only the direct kernel knows its peers'
  u32 bytes;           // of a row
  u32 first;           // its first packet in a token
};

struct Arguments {
  const Element* input;  // of the quantiser, which writes this rank's rows of the targets
  Part part[kParts];
  Routes routes;
  u32 experts, top_k;
  u32 id_words;  // 2 for int64
  u64 identity;
  QuantiserArguments quantiser;
  Matrix matrix;
  Team team;
};

DEVICE i64 id_of(const Arguments& args, u32 token, u32 k) {
  const u8* at = args.part[kIds].source + (u64{token} * args.top_k + k) * args.id_words * 4;
  if (args.id_words == 2) return load(reinterpret_cast<const i64*>(at));
  return load(reinterpret_cast<const i32*>(at));
}

// From a warp's ids of one token. The first experts % kRanks ranks hold one expert more.
DEVICE Route route_of(const Arguments& args, i64 id) {
  const u32 fewest = args.experts / kRanks, fuller = args.experts % kRanks;
  u32 ranks = 0, first = 0;
  UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
    const u32 held = fewest + (rank < fuller);
    ranks |= ballot(static_cast<u32>(id) - first < held) ? 1u << rank : 0;
    first += held;
  }
  const bool is_bad = ballot(id < -1 || id >= args.experts);
  return {is_bad ? 0 : ranks, is_bad};
}

DEVICE bool is_in_words(const u8* at, u32 bytes) {
  return (reinterpret_cast<u64>(at) | bytes) % 4 == 0;
}

// These two are for a packet that is short or not aligned.
OUT_OF_LINE Packet load_bytes(const u8* from, u32 bytes) {
  Packet p = {};
  if (is_in_words(from, bytes)) {
    UNROLL for (u32 w = 0; w < 4; ++w) {
      if (4 * w < bytes) p.word[w] = load(reinterpret_cast<const u32*>(from) + w);
    }
    return p;
  }
  UNROLL for (u32 i = 0; i < sizeof(Packet); ++i) {
    if (i < bytes) p.word[i / 4] |= u32{load(from + i)} << i % 4 * 8;
  }
  return p;
}

OUT_OF_LINE void store_bytes(u8* to, u32 bytes, Packet p) {
  if (is_in_words(to, bytes)) {
    UNROLL for (u32 w = 0; w < 4; ++w) {
      if (4 * w < bytes) store(reinterpret_cast<u32*>(to) + w, p.word[w]);
    }
    return;
  }
  UNROLL for (u32 i = 0; i < sizeof(Packet); ++i) {
    if (i < bytes) store<u8>(to + i, p.word[i / 4] >> i % 4 * 8);
  }
}

// Where one of a thread's packets lies.
struct Spot {
  u32 part = kRow, bytes, row_bytes;
  u64 offset;  // in the rows of one rank

  Spot() = default;
  DEVICE Spot(const Arguments& args, u32 token, u32 piece, int v) {
    const u32 packet = (piece * kPackets + v) * kThreads + thread_index();
    UNROLL for (int next = 1; next < kParts; ++next) {
      part -= v < kMixedPackets && packet < args.part[next].first;
    }
    const u32 at = (packet - args.part[part].first) * sizeof(Packet);
    row_bytes = args.part[part].bytes;
    bytes = at < row_bytes ? lesser<u32>(row_bytes - at, sizeof(Packet)) : 0;
    offset = u64{token} * row_bytes + at;
  }

  DEVICE bool is_whole() const { return bytes && row_bytes % sizeof(Packet) == 0; }
  DEVICE bool is_ragged() const { return bytes && row_bytes % sizeof(Packet) != 0; }

  DEVICE Packet read(const Arguments& args, bool exists) const {
    Packet p = {};
    const u8* from = args.part[part].source + offset;
    load_packet<kStreamed>(p, from, exists && part != kIds && is_whole());
    return RARELY(exists && part != kIds && is_ragged()) ? load_bytes(from, bytes) : p;
  }

  // In the output of rank_at(j). A token that is not delivered leaves ids of -1, and no more.
  // It writes a whole packet only if `whole`, and a ragged one only if not.
  DEVICE void write(const Arguments& args, bool whole, u32 j, u32 sender, Packet p,
                    bool delivered) const {
    const bool is_due = delivered || part == kIds;
    if (part == kIds && !delivered) p = sentinel_packet();
    u8* to = args.part[part].target[j] + offset + offset_of(args.routes, row_bytes, sender);
    if (whole) store_packet<kStreamed>(to, p, is_due && is_whole());
    else if (is_due && is_ragged()) store_bytes(to, bytes, p);
  }
};

// This thread's share of tile `index`. With a quantiser, a tile is a whole token.
struct Token {
  u32 number, piece;
  Spot spot[kPackets];
  Packets x;
  i64 id;

  DEVICE Token(const Arguments& args, u32 index) : number(index / kPieces), piece(index % kPieces) {
    UNROLL for (int v = 0; v < kPackets; ++v) spot[v] = Spot(args, number, piece, v);
  }

  DEVICE void read(const Arguments& args, RowReducer& reducer) {
    const bool exists = number < args.routes.tokens;
    const u32 k = thread_index() % kWarp;
    if (kQuantises && exists) {
      const Tile tile(args.matrix, 0, number);
      tile.read(args.input, x);
      quantise(args.quantiser, tile, x, reducer);
      sync_block();
    }
    UNROLL for (int v = 0; v < kPackets; ++v) x[v] = spot[v].read(args, exists);
    id = exists && k < args.top_k ? id_of(args, number, k) : -1;
  }

  // The first wait for those loads. The token's first warp also packs the ids, as 32 bits each,
  // and notes the route for the combine.
  DEVICE Route find_route(const Arguments& args) {
    const Route route = route_of(args, id);
    if (piece == 0 && thread_index() < kWarp) {
      UNROLL for (u32 w = 0; w < 4; ++w) {
        const u32 word = shuffle(id, (4 * thread_index() + w) % kWarp);
        if (spot[0].part == kIds && 4 * w < spot[0].bytes) x[0].word[w] = word;
      }
      if (number < args.routes.tokens) write_route(args.routes.sent, number, route);
    }
    return route;
  }

  // writes(whole) runs a second time only for a thread with a ragged packet.
  template <class Writes>
  DEVICE void write(Writes writes) const {
    bool has_ragged = false;
    UNROLL for (int v = 0; v < kPackets; ++v) has_ragged |= spot[v].is_ragged();
    writes(true);
    if (RARELY(has_ragged)) writes(false);
  }
};

}  // namespace commkit
