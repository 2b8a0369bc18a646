// The k best of this rank's columns. A block has a token, and the matrix has k columns.
//
// The k-th best of the threads' own best columns is a bound that few others reach. Those are
// listed, and each finds its place by counting. If the list overflows, its own k-th best is a
// higher bound.
#pragma once
#include "protocol/candidates.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  i64* candidates;
  u64 start;  // the global index of our first column
  u32 width;
  Matrix matrix;
  Team team;
};

constexpr u32 kCapacity = 4 * kThreads;

// An entry is a value's key above its column's complement, so no two are equal. 0 is none.
struct List {
  u64 entries[kCapacity];
  u64 best, bound;
  u32 length;
};

template <class Use>
DEVICE void for_each_own_column(const Element* row, u32 width, Use use) {
  constexpr u32 kAtOnce = 4, kStep = kThreads * kPack;
  for (u32 first = thread_index() * kPack; first < width; first += kAtOnce * kStep) {
    Packet p[kAtOnce];
    UNROLL for (u32 v = 0; v < kAtOnce; ++v) p[v] = load_masked(row, first + v * kStep, width);
    UNROLL for (u32 v = 0; v < kAtOnce; ++v) {
      const Floats x(p[v]);
      UNROLL for (u32 i = 0; i < kPack; ++i) {
        const u32 column = first + v * kStep + i;
        if (column < width) use(x.at[i], u64{key_of(x.at[i])} << 32 | ~column);
      }
    }
  }
}

// Hands use(place, entry) each of the first `length` entries.
template <class Use>
DEVICE void for_each_in_order(const List& list, u32 length, Use use) {
  for (u32 i = thread_index(); i < length; i += kThreads) {
    const u64 entry = list.entries[i];
    u32 place = 0;
    UNROLL_BY(8) for (u32 other = 0; other < length; ++other) place += list.entries[other] > entry;
    use(place, entry);
  }
}

KERNEL(Arguments args) {
  List& list = block_shared<List>();
  RowReducer reducer;
  const u32 k = args.matrix.columns;
  wait_for_prior_grid();
  FOR_EACH_ROW(token, args.matrix) {
    const Element* row = args.input + u64{token} * args.width;
    u64 own_best = 0;
    for_each_own_column(row, args.width,
                        [&](float, u64 entry) { own_best = greater(own_best, entry); });
    list.entries[thread_index()] = own_best;
    if (thread_index() == 0) list.best = list.bound = 0;
    sync_block();

    u32 length = kThreads;
    float largest, sum;
    do {
      for_each_in_order(list, lesser(length, kCapacity), [&](u32 place, u64 entry) {
        if (place == 0 && length == kThreads) list.best = entry;
        if (place == k - 1) list.bound = entry;
      });
      sync_block();
      if (thread_index() == 0) list.length = 0;
      const u64 bound = list.bound;
      largest = list.best ? value_of_key(list.best >> 32) : negative_infinity();
      sum = 0;
      sync_block();
      for_each_own_column(row, args.width, [&](float x, u64 entry) {
        sum += quick_exponential(x - largest);
        if (!RARELY(entry >= bound)) return;
        const u32 at = count_in_block(&list.length);
        if (at < kCapacity) list.entries[at] = entry;
      });
      sync_block();
      length = list.length;
    } while (length > kCapacity);

    const Candidates own(args.candidates, token, k);
    for_each_in_order(list, length, [&](u32 place, u64 entry) {
      if (place >= k) return;
      const u32 column = ~static_cast<u32>(entry);
      store<i64>(own.indices + place, args.start + column);
      store<double>(own.values + place, to_float(Element{load(&row[column].bits)}));
    });
    if (const u32 place = thread_index(); place >= length && place < k) {
      store(own.indices + place, kNoIndex);
      store<double>(own.values + place, negative_infinity());
    }
    const float total = reducer.reduce<Sum>(Tile(args.matrix, 0, token), {as_bits(sum)});
    if (thread_index() == 0) {
      store<double>(own.lse, is_finite(largest) ? largest + logarithm(total) : largest);
    }
  }
}

}  // namespace commkit
