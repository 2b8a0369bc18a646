// GPUs as fibers under a seeded, hostile scheduler, with weak memory between them.
#undef _FORTIFY_SOURCE  // it forbids a longjmp to another stack
#include "machine.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <unordered_map>
#include <vector>

namespace sim {
namespace {

constexpr u64 kStackBytes = 64 << 10;
constexpr u64 kIdleSweepNs = 1 << 20;
constexpr int kDeadlockSweeps = 200, kDeadlockSweepsWithClock = 20000;

enum Kind { kInput, kOutput, kWindow, kMulticast, kReport, kState };  // the last: windows are on the host
struct Region { u64 begin, bytes; int rank; Kind kind; };
struct Counts { u64 sent_bytes, trips, peer_changes, alias_fences; };
struct Launch {
  void (*entry)(const void*);
  std::vector<char> args;
  u32 blocks, threads, cluster;
  Counts* counts;
  u32 number;  // within its stream
};

// A store that its own block can see, and nobody else yet.
struct Pending { u64 value; u32 thread, barrier, trips, launch, bytes = 4; };
// How many one-way trips led to a word's value, within a launch.
struct Origin { u32 trips, launch; };

struct Barrier { u32 arrived = 0, passed = 0; };
struct Warp : Barrier { u32 values[2][32]; };
struct Thread {
  jmp_buf context;
  char* stack = nullptr;
  const u32* gate = nullptr;  // asleep until this changes
  u32 gate_value = 0, trips = 0;
  bool waited = false, done = false;  // for the prior grid
};
struct Stream;
struct Block : Barrier {
  Stream* stream;
  u32 index, running, votes[2] = {}, trips[2] = {};
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Block*> cluster;
  u32 cluster_arrivals = 0;
  int peer = -1;  // that it last sent data to, and after which barrier
  u32 peer_since = 0;
  bool signalled = false;  // one thread's signal to the next grid counts for its block
  std::map<const void*, std::vector<char>> shared;
  std::map<u32*, Pending> pending;
};
struct Stream {
  int rank;
  std::deque<Launch> queue;
  std::list<Block> resident;
  u32 next_block = 0, launches = 0;
  bool stalled = false;
};

struct Machine {
  std::mt19937_64 random;
  u32 residency;
  std::vector<Region> regions;
  std::map<int, Stream> streams;
  std::unordered_map<const u32*, Origin> origins;
  std::string error;
  u64 clock = 1, progress = 0;
  bool clock_runs;
  bool chance(u32 one_in) { return random() % one_in == 0; }
} *machine;

std::vector<char*> spare_stacks;
jmp_buf scheduler;
Block* block;
Thread* thread;

const Launch& launch() { return block->stream->queue.front(); }

void yield() {
  if (!_setjmp(thread->context)) _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const std::string& what) {
  machine->error = what + " in launch " + std::to_string(launch().number) + " of rank " +
                   std::to_string(block->stream->rank) + ", block " + std::to_string(block->index);
  _longjmp(scheduler, 1);
}

void meet(Barrier& barrier, u32 members) {
  if (++barrier.arrived == members) {
    barrier.arrived = 0, ++barrier.passed;
    return;
  }
  thread->gate = &barrier.passed, thread->gate_value = barrier.passed;
  yield();
}

const Region& region_of(const void* at, u64 bytes, u64 alignment) {
  const u64 address = reinterpret_cast<u64>(at);
  if (!thread->waited) fail("an access before the wait for the prior grid");
  if (address % alignment) fail("a misaligned access");
  const Region* found = nullptr;
  for (const Region& region : machine->regions) {
    const bool inside = address >= region.begin && address + bytes <= region.begin + region.bytes;
    if (inside && (!found || region.kind > found->kind)) found = &region;
  }
  if (!found) fail("an access outside every buffer");
  return *found;
}

const Region& shared_region_of(const u32* at, int count) {
  const Region& region = region_of(at, 4 * count, 4 * count);
  if (region.kind == kMulticast) fail("an ordinary access to a multicast address");
  if (region.kind < kWindow) fail("a system-scope access outside the windows");
  return region;
}

template <class Picks>
void land(Block& from, Picks picks) {
  for (auto it = from.pending.begin(); it != from.pending.end();) {
    if (!picks(it->second)) {
      ++it;
      continue;
    }
    std::memcpy(it->first, &it->second.value, it->second.bytes);
    machine->origins[it->first] = {it->second.trips, it->second.launch};
    ++machine->progress;
    it = from.pending.erase(it);
  }
}

void thread_main() {
  launch().entry(launch().args.data());
  thread->done = true, --block->running, ++machine->progress;
  _longjmp(scheduler, 1);
}

void run_thread(Thread& next) {
  thread = &next;
  if (_setjmp(scheduler)) return;
  if (next.stack) _longjmp(next.context, 1);
  if (spare_stacks.empty()) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* stack = mmap(0, kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    spare_stacks.push_back(static_cast<char*>(stack));
  }
  next.stack = spare_stacks.back(), spare_stacks.pop_back();
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {next.stack, 0, kStackBytes};
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

// Some warps run until they wait, and some stores land. A fair turn leaves nothing behind.
void take_turn(Block& turn, bool fair) {
  block = &turn;
  for (u32 first = 0; first < turn.threads.size(); first += 32) {
    if (!fair && machine->chance(3)) continue;
    for (u32 i = first; i < first + 32 && machine->error.empty(); ++i) {
      Thread& next = turn.threads[i];
      if (next.done || (next.gate && *next.gate == next.gate_value)) continue;
      next.gate = nullptr;
      run_thread(next);
    }
  }
  // Per path, so that a rank's own memory can lag far behind what it has sent.
  const bool holds_own = !fair && !machine->chance(32);
  const u32 one_in = fair ? 1 : 1 + machine->random() % 4;
  land(turn, [&](const Pending& p) { return !(holds_own && !p.trips) && machine->chance(one_in); });
}

void release_stacks(Block& finished) {
  for (Thread& each : finished.threads) {
    if (each.stack) spare_stacks.push_back(each.stack), each.stack = nullptr;
  }
}

// Blocks start in order, a cluster at a time, and a launch ends only when its stores have landed.
void dispatch(Stream& stream) {
  const auto is_over = [](const Block& b) { return !b.running && b.pending.empty(); };
  for (Block& each : stream.resident) {
    if (!each.running) release_stacks(each);
  }
  if (stream.queue.empty()) return;
  if (stream.next_block == stream.queue.front().blocks) {
    if (!std::all_of(stream.resident.begin(), stream.resident.end(), is_over)) return;
    stream.resident.clear(), stream.queue.pop_front(), stream.next_block = 0, ++machine->progress;
    if (stream.queue.empty()) return;
  }
  const Launch& next = stream.queue.front();
  u32 running = 0;
  for (Block& each : stream.resident) running += each.running > 0;
  if (running && running + next.cluster > machine->residency) return;
  std::vector<Block*> cluster;
  for (u32 i = 0; i < next.cluster; ++i) {
    Block& started = stream.resident.emplace_back();
    started.stream = &stream, started.index = stream.next_block++, started.running = next.threads;
    started.threads.resize(next.threads), started.warps.resize(next.threads / 32);
    cluster.push_back(&started);
  }
  for (Block* each : cluster) each->cluster = cluster;
  ++machine->progress;
}

bool sweep(bool fair) {
  bool busy = false;
  for (auto& [id, stream] : machine->streams) {
    busy |= !stream.queue.empty();
    if (machine->chance(stream.stalled ? 60 : 40)) stream.stalled = !stream.stalled;
    if (stream.stalled && !fair) continue;
    dispatch(stream);
    for (Block& each : stream.resident) {
      const bool has_work = each.running || !each.pending.empty();
      if (has_work && (fair || !machine->chance(4))) take_turn(each, fair);
    }
  }
  return busy;
}

}  // namespace

void wait_for_prior_grid() { thread->waited = true; }
void launch_next_grid() { block->signalled = true; }

u32 thread_index() { return thread - block->threads.data(); }
u32 block_index() { return block->index; }
u32 block_count() { return launch().blocks; }
u64 now_ns() { return machine->clock; }
void poll() { yield(); }
void fence_aliases() { launch().counts->alias_fences += thread_index() == 0; }

bool sync_block(bool vote) {
  const u32 parity = block->passed % 2;
  if (block->arrived == 0) block->votes[parity] = 0;
  block->votes[parity] |= vote;
  block->trips[parity] = std::max(block->trips[parity], thread->trips);
  ++machine->progress;
  meet(*block, block->threads.size());
  thread->trips = block->trips[parity];
  return block->votes[parity];
}

static const u32* trade_in_warp(u32 value) {
  Warp& warp = block->warps[thread_index() / 32];
  u32* values = warp.values[warp.passed % 2];
  values[thread_index() % 32] = value;
  meet(warp, 32);
  return values;
}
u32 shuffle(u32 value, u32 from) { return ++machine->progress, trade_in_warp(value)[from]; }

// No progress, since polls vote.
u32 ballot(bool vote) {
  const u32* votes = trade_in_warp(u32{vote} << thread_index() % 32);
  return std::accumulate(votes, votes + 32, 0u);
}

void cluster_arrive() { ++block->cluster[0]->cluster_arrivals, ++machine->progress; }
void cluster_wait() {
  while (block->cluster[0]->cluster_arrivals < launch().cluster * launch().threads) yield();
}

void* shared(const void* tag, u64 bytes) {
  return block->shared.try_emplace(tag, bytes, '\x55').first->second.data();
}

u32* in_cluster(u32* at, u32 other) {
  Block& target = *block->cluster.at(other);
  if (!target.running) fail("a store to the shared memory of a block that has ended");
  ++machine->progress;
  for (auto& [tag, bytes] : block->shared) {
    const u64 offset = reinterpret_cast<char*>(at) - bytes.data();
    if (offset < bytes.size()) return reinterpret_cast<u32*>(target.shared.at(tag).data() + offset);
  }
  fail("an access outside shared memory");
}

void check(const void* at, u64 bytes, u64 alignment, bool writes) {
  const Region& region = region_of(at, bytes, alignment);
  if (region.kind > kOutput) fail("a plain access to a window");
  if (writes && region.kind == kInput) fail("a store to an input");
  if (writes && block->signalled) fail("a store after the signal to the next grid");
  if (region.rank < 0 || region.rank == block->stream->rank) return;
  launch().counts->sent_bytes += bytes;
  for (const auto& [id, owner] : machine->streams) {
    const bool runs = owner.rank == region.rank && owner.next_block > 0;
    if (runs && owner.queue.front().number == launch().number) return;
  }
  fail("an access to a peer's tensor outside that peer's launch");
}

void load(const u32* at, u32* words, int count) {
  const bool remote = shared_region_of(at, count).rank != block->stream->rank;
  if (remote) launch().counts->sent_bytes += 4 * count;
  yield();
  for (int i = 0; i < count; ++i) {
    const auto own = block->pending.find(const_cast<u32*>(at + i));
    words[i] = own == block->pending.end() ? at[i] : own->second.value;
  }
  const auto origin = machine->origins.find(at);
  if (count > 1 && origin != machine->origins.end() && origin->second.launch == launch().number) {
    thread->trips = std::max(thread->trips, origin->second.trips);
    launch().counts->trips = std::max<u64>(launch().counts->trips, thread->trips);
  }
}

void store(u32* at, const u32* words, int count, Order order) {
  const Region& region = shared_region_of(at, count);
  const bool remote = region.kind == kWindow && region.rank != block->stream->rank;
  if (remote) launch().counts->sent_bytes += 4 * count;
  if (remote && count > 1) {
    const bool changes = block->peer >= 0 && block->peer != region.rank;
    launch().counts->peer_changes += changes && block->peer_since == block->passed;
    block->peer = region.rank, block->peer_since = block->passed;
  }
  if (order == kRelease) {  // releases this thread's stores, and all from before the barrier
    land(*block, [](const Pending& p) {
      return p.thread == thread_index() || p.barrier < block->passed;
    });
  }
  for (int i = 0; i < count; ++i) {  // a second store to a word replaces the first, in order
    const u32 trips = remote ? thread->trips + 1 : 0;
    block->pending[at + i] = {words[i], thread_index(), block->passed, trips, launch().number};
  }
  ++machine->progress;
}

u64 load(const u64* at) {
  u32* words = reinterpret_cast<u32*>(const_cast<u64*>(at));
  if (shared_region_of(words, 2).rank != block->stream->rank) launch().counts->sent_bytes += 8;
  yield();
  const auto own = block->pending.find(words);
  return own == block->pending.end() ? *at : own->second.value;
}

void store(u64* at, u64 value) {
  u32* words = reinterpret_cast<u32*>(at);
  const bool remote = shared_region_of(words, 2).rank != block->stream->rank;
  if (remote) launch().counts->sent_bytes += 8;
  block->pending[words] = {value, thread_index(), block->passed, remote, launch().number, 8};
  ++machine->progress;
}

u32 atomic_or(u32* at, u32 bits) {
  const auto is_state = [](const Region& region) { return region.kind == kState; };
  const bool are_on_host = std::any_of(machine->regions.begin(), machine->regions.end(), is_state);
  if (are_on_host != is_state(shared_region_of(at, 1))) fail("an atomic on host memory");
  const u32 old = *at;
  return *at |= bits, old;
}

int copies_of(const void* at, u32** copies) {
  const Region& multicast = region_of(at, 4, 4);
  if (multicast.kind != kMulticast) fail("a multicast instruction on an ordinary address");
  int count = 0;
  for (const Region& region : machine->regions) {
    const u64 address = region.begin + reinterpret_cast<u64>(at) - multicast.begin;
    if (region.kind == kWindow) copies[count++] = reinterpret_cast<u32*>(address);
  }
  return count;
}

extern "C" {

void sim_begin(u64 seed, u32 residency, bool clock_runs) {
  machine = new Machine{std::mt19937_64(seed), residency};
  machine->clock_runs = clock_runs;
}

void sim_region(u64 begin, u64 bytes, int rank, Kind kind) {
  machine->regions.push_back({begin, bytes, rank, kind});
}

void sim_launch(int rank, int id, void (*entry)(const void*), const char* args, u64 bytes,
                u32 blocks, u32 threads, u32 cluster, Counts* counts) {
  Stream& stream = machine->streams[id * 1000 + rank];
  stream.rank = rank;
  stream.queue.push_back(
      {entry, {args, args + bytes}, blocks, threads, cluster, counts, ++stream.launches});
}

// Runs all launches, and returns what went wrong. A running clock jumps ahead when all are idle.
const char* sim_run() {
  for (int idle = 0; machine->error.empty();) {
    const u64 before = machine->progress;
    if (!sweep(idle > 8)) break;
    idle = machine->progress == before ? idle + 1 : 0;
    if (machine->clock_runs && idle > 16) machine->clock += kIdleSweepNs;
    const auto patience = machine->clock_runs ? kDeadlockSweepsWithClock : kDeadlockSweeps;
    if (idle > patience) machine->error = "a deadlock";
  }
  static std::string error;
  error = machine->error;
  for (auto& [id, stream] : machine->streams) {
    for (Block& each : stream.resident) release_stacks(each);
  }
  delete machine;
  return error.c_str();
}
}

}  // namespace sim
