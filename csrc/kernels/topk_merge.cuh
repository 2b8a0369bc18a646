// The k best of all ranks' candidates. A block has a token, and the matrix has k columns.
#pragma once
#include "protocol/candidates.cuh"

namespace commkit {

struct Arguments {
  i64* candidates;  // [lists, tokens]
  float *values, *lse;
  i64* indices;
  u32 lists;
  Matrix matrix;
  Team team;
};

// How many of a list come before a column of another. `wins_ties` is for one that both lists have.
DEVICE u32 count_better(const Candidates& list, u32 k, u32 key, i64 index, bool wins_ties) {
  u32 low = 0, high = k;
  while (low < high) {
    const u32 middle = (low + high) / 2, their_key = key_of(load(list.values + middle));
    const i64 their_index = load(list.indices + middle);
    const bool is_earlier = their_index < index || (their_index == index && wins_ties);
    if (their_key > key || (their_key == key && is_earlier)) low = middle + 1;
    else high = middle;
  }
  return low;
}

template <class ListOf>
DEVICE float log_sum_exp(ListOf list_of, u32 lists) {
  u32 key = kNoKey;
  for (u32 list = 0; list < lists; ++list) key = greater(key, key_of(load(list_of(list).lse)));
  const float largest = value_of_key(key);
  if (!is_finite(largest)) return largest;
  float total = 0;
  for (u32 list = 0; list < lists; ++list) total += exponential(load(list_of(list).lse) - largest);
  return largest + logarithm(total);
}

KERNEL(Arguments args) {
  const u32 k = args.matrix.columns;
  wait_for_prior_grid();
  FOR_EACH_ROW(token, args.matrix) {
    const auto list_of = [&](u64 list) {
      return Candidates(args.candidates, list * args.matrix.rows + token, k);
    };
    for (u32 i = thread_index(); i < args.lists * k; i += kThreads) {
      const u32 own = i / k;
      const float value = load(list_of(own).values + i % k);
      const i64 index = load(list_of(own).indices + i % k);
      u32 place = i % k;
      for (u32 list = 0; list < args.lists && place < k; ++list) {
        if (list != own) place += count_better(list_of(list), k, key_of(value), index, list < own);
      }
      if (place >= k) continue;
      store(args.values + u64{token} * k + place, value);
      store<i64>(args.indices + u64{token} * k + place, index == kNoIndex ? -1 : index);
    }
    if (thread_index() == kThreads - 1) store(args.lse + token, log_sum_exp(list_of, args.lists));
  }
}

}  // namespace commkit
