// The simulated GPUs, and the thread that is running. Only machine.cpp includes this.
#pragma once
#include <setjmp.h>

#include <deque>
#include <list>
#include <map>
#include <random>
#include <string>
#include <unordered_map>
#include <vector>

#include "machine.h"

namespace sim {
namespace {

// kState is a rank's counters, where its window is on the host.
enum Kind { kInput, kOutput, kWindow, kMulticast, kReport, kState };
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

}  // namespace
}  // namespace sim
