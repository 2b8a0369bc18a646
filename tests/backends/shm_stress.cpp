// Ranks as threads, so that the sanitizers see every access: mixed calls, on every instruction set.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "shm/experts.h"

using namespace commkit::shm;
using Floats = std::vector<float>;

static void require(bool holds, const char* what) {
  if (!holds) std::fprintf(stderr, "wrong: %s\n", what), std::exit(1);
}
static char* bytes(Floats& x) { return reinterpret_cast<char*>(x.data()); }
static float value(u64 rank, u64 i, int turn) { return (rank * 3 + i + turn) % 11; }

// Token t of every rank goes to the experts t % 5 - 1 and t % 3, one on each of the first ranks.
static void there_and_back(Exchange& all, const Arithmetic& math, u64 tokens) {
  constexpr u64 kMost = 40, kWidth = 900, kRow = kWidth * sizeof(float);
  const u64 ranks = all.size;
  std::vector<i32> ids(2 * tokens), delivered_ids(2 * ranks * kMost);
  std::vector<u8> received(kMost * ranks), sent(tokens * ranks);
  Floats x(tokens * kWidth), rows(ranks * kMost * kWidth), out(x.size());
  for (u64 t = 0; t < tokens; ++t) ids[2 * t] = t % 5 - 1, ids[2 * t + 1] = t % 3;
  for (u64 i = 0; i < x.size(); ++i) x[i] = value(all.rank, i, 1);
  const Routes routes = {received.data(), sent.data(), tokens, kMost};
  const Dispatch args = {reinterpret_cast<char*>(ids.data()), delivered_ids.data(), 4, 2, ranks,
                         {{}, {}, {bytes(x), bytes(rows), kRow}}, routes};
  require(dispatch(all, args), "dispatch");
  require(combine(all, math, bytes(rows), bytes(out), kRow, routes), "combine");
  for (u64 i = 0; i < x.size(); ++i) {
    const i32 first = ids[i / kWidth * 2], second = ids[i / kWidth * 2 + 1];
    const bool is_bad = std::max(first, second) >= static_cast<i32>(ranks);
    const int holders = first < 0 || first == second ? 1 : 2;
    require(is_bad ? out[i] != out[i] : out[i] == holders * x[i], "tokens");
  }
}

static void run_rank(Team team, Arithmetic math) {
  std::mt19937 shared(team.size), own(team.rank);
  const u64 rank = team.rank, ranks = team.size;
  for (int turn = 0; turn < 60; ++turn) {
    u64 sizes[kMaxRanks], sent[kMaxRanks], total = 0;
    for (u64 r = 0; r < ranks; ++r) total += sizes[r] = shared() % 3 ? shared() % 9000 * 4 : 0;
    const Shards shards(sizes, ranks);
    const auto sum_at = [&](u64 i) {
      float sum = 0;
      for (u64 r = 0; r < ranks; ++r) sum += value(r, i, turn);
      return sum;
    };
    Floats x(total / 4), whole(total / 4), shard(sizes[rank] / 4), spare(total / 4);
    for (u64 i = 0; i < x.size(); ++i) x[i] = value(rank, i, turn);
    if (own() % 8 == 0) usleep(own() % 600);  // long enough for the others to sleep

    Exchange all(team, turn, [] { return false; });
    require(reduce_scatter(all, math, bytes(x), bytes(shard), shards), "scatter");
    require(all_gather(all, bytes(shard), bytes(whole), shards), "gather");
    for (u64 i = 0; i < x.size(); ++i) require(whole[i] == sum_at(i), "scatter, then gather");

    Floats weight(x.size(), 1), received(ranks * shard.size());
    const Norm norm = {bytes(x), nullptr, bytes(weight), bytes(spare), bytes(whole), 1, 0};
    require(!total || all_reduce_norm(all, math, bytes(x), nullptr, total, x.size(), norm), "norm");
    for (u64 i = 0; i < x.size(); ++i) require(spare[i] == sum_at(i) + x[i], "residual");

    std::fill(sent, sent + ranks, sizes[rank]);
    require(all_to_all(all, bytes(x), bytes(received), shards, {sent, ranks}), "all-to-all");
    for (u64 i = 0; i < received.size(); ++i) {
      const u64 at = shards.begin[rank] / 4 + i % shard.size();
      require(received[i] == value(i / shard.size(), at, turn), "parts");
    }
    if (turn % 6 == 0) there_and_back(all, math, own() % 41);
    require(all_reduce(all, math, bytes(x), bytes(x), total), "all-reduce");
    for (u64 i = 0; i < x.size(); ++i) require(x[i] == sum_at(i), "sum in place");
  }
}

int main() {
  std::vector<Arithmetic> sets = {Baseline<F32>::kAll, sums_of<F32>()};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) sets.push_back(Avx2<F32>::kAll);
#endif
  for (const u64 ranks : {2, 3, 5}) {
    constexpr u64 kSlot = 40 << 10;
    std::vector<Control> window(ranks + ranks * 2 * kSlot / sizeof(Control));
    for (u64 rank = 0; rank < ranks; ++rank) window[rank].epoch = -20;  // about to wrap
    std::vector<std::thread> threads;
    for (u64 rank = 0; rank < ranks; ++rank) {
      const Team team = {reinterpret_cast<char*>(window.data()),
                         kSlot, rank, ranks, -1, 20000, ~u64{0}};
      threads.emplace_back(run_rank, team, sets[rank % sets.size()]);
    }
    for (std::thread& thread : threads) thread.join();
  }
}
