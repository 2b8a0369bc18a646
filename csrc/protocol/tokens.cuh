// A token as moe_dispatch sends it: the packets of its ids, weights, scales and row, in turn.
#pragma once
#include "core/kernel.cuh"
#include "protocol/routes.cuh"

namespace commkit {

enum { kIds };  // the first part

struct Part {
  const u8* source;
  u8* target[kRanks];  // in rank order; only the direct kernel knows its peers'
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

struct Or {
  static DEVICE u32 of(u32 a, u32 b) { return a | b; }
};

DEVICE i64 id_of(const Arguments& args, u32 token, u32 k) {
  const u8* at = args.part[kIds].source + (u64{token} * args.top_k + k) * args.id_words * 4;
  if (args.id_words == 2) return load(reinterpret_cast<const i64*>(at));
  return load(reinterpret_cast<const i32*>(at));
}

// The first experts % kRanks ranks hold one expert more.
DEVICE u32 holder_of(u32 expert, u32 experts) {
  const u32 fewest = experts / kRanks, fuller = experts % kRanks;
  return expert < fuller * (fewest + 1) ? expert / (fewest + 1) : (expert - fuller) / fewest;
}

// From a warp's ids of one token.
DEVICE Route route_of(const Arguments& args, i64 id) {
  if (sync_warp_any(id < -1 || id >= args.experts)) return {0, true};
  return {reduce_neighbours<Or>(id < 0 ? 0 : 1u << holder_of(id, args.experts)), false};
}

// Where one of a thread's packets lies.
struct Spot {
  u32 part = 0, at, bytes;

  Spot() = default;
  DEVICE Spot(const Arguments& args, u32 piece, int v) {
    const u32 packet = (piece * kPackets + v) * kThreads + thread_index();
    UNROLL for (int next = 1; next < kParts; ++next) part += packet >= args.part[next].first;
    at = (packet - args.part[part].first) * sizeof(Packet);
    const u32 all = args.part[part].bytes;
    bytes = at < all ? lesser<u32>(all - at, sizeof(Packet)) : 0;
  }

  DEVICE Packet read(const Arguments& args, u32 token) const {
    Packet p = {};
    if (token >= args.routes.tokens || !bytes) return p;
    if (part == kIds) {
      UNROLL for (u32 w = 0; w < 4; ++w) {
        if (4 * w < bytes) p.word[w] = id_of(args, token, at / 4 + w);
      }
      return p;
    }
    const u8* from = args.part[part].source + u64{token} * args.part[part].bytes + at;
    if (bytes == sizeof(Packet) && is_aligned(from)) return load_packet<kStreamed>(p, from, true), p;
    UNROLL for (u32 i = 0; i < sizeof(Packet); ++i) {
      if (i < bytes) p.word[i / 4] |= u32{load(from + i)} << i % 4 * 8;
    }
    return p;
  }

  // In the output of rank `holder`. A token that is not delivered leaves ids of -1, and no more.
  DEVICE void write(const Arguments& args, u32 holder, u32 sender, u32 token, Packet p,
                    bool delivered) const {
    if (!bytes || !(delivered || part == kIds)) return;
    if (!delivered) p = sentinel_packet();
    const u64 row = u64{sender} * args.routes.max_tokens + token;
    u8* to = args.part[part].target[holder] + row * args.part[part].bytes + at;
    if (bytes == sizeof(Packet) && is_aligned(to)) return store_packet<kStreamed>(to, p);
    NO_UNROLL for (u32 i = 0; i < bytes; ++i) {
      const u32 word = i < 8 ? i < 4 ? p.word[0] : p.word[1] : i < 12 ? p.word[2] : p.word[3];
      store<u8>(to + i, word >> i % 4 * 8);
    }
  }
};

// This thread's share of tile `index`. With a quantiser, a tile is a whole token.
struct Token {
  u32 number, piece;
  Spot spot[kPackets];
  Packets x;
  i64 id;

  DEVICE Token(const Arguments& args, u32 index, RowReducer& reducer)
      : number(index / args.routes.pieces), piece(index % args.routes.pieces) {
    if (kQuantises && number < args.routes.tokens) {
      const Tile tile(args.matrix, 0, number);
      tile.read(args.input, x);
      quantise(args.quantiser, tile, x, reducer);
      sync_block();
    }
    UNROLL for (int v = 0; v < kPackets; ++v) {
      spot[v] = Spot(args, piece, v);
      x[v] = spot[v].read(args, number);
    }
    const u32 k = thread_index() % kWarp;
    id = number < args.routes.tokens && k < args.top_k ? id_of(args, number, k) : -1;
  }

  // Also notes it for the combine. This is the first wait for the loads above.
  DEVICE Route find_route(const Arguments& args) const {
    const Route route = route_of(args, id);
    if (piece == 0 && number < args.routes.tokens) write_route(args.routes.sent, number, route);
    return route;
  }
};

}  // namespace commkit
