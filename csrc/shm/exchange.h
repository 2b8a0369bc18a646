// Ranks of one host that take turns through shared memory.
//
// Each rank has two slots, used by alternate epochs. In an epoch a rank fills its slot, publishes
// it, and waits until all have published. Publishing epoch e guarantees that the rank has done
// with all slots of e - 1, so a rank that has passed e may read or overwrite its slot of e - 1.
#pragma once
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

namespace commkit::shm {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

constexpr int kMaxRanks = 64;  // one bit each in a word

// How a call ended; commkit/backends/shm_memory.py mirrors these.
enum Status : int {
  kDone, kMismatch, kTimeout, kPeerLeft, kInterrupted, kOverlap, kPeerFailed, kCancelled
};

// One for each rank, at the start of the window. Only `sleepers` is written by other ranks.
struct alignas(128) Control {
  std::atomic<u32> epoch, sleepers;
  u64 call[2], longest[2];  // published with each slot
  std::atomic<int> core;    // on which it last published
  alignas(64) std::atomic<u32> busy;
  std::atomic<u32> failed;  // the Status with which it gave up
  u64 missing;              // a bit for each rank that it then blamed
  std::atomic<u32> cancelled;  // set by another thread of its process
  // For its own process to read, while it waits and afterwards.
  std::atomic<u64> asleep_since_ns, late;
  std::atomic<u64> waited_ns[kMaxRanks];
};
static_assert(sizeof(Control) == 640, "commkit/backends/shm_memory.py mirrors it");

struct Team {
  char* window;  // a Control for each rank, then two slots for each
  u64 slot_bytes, rank, size;
  int64_t descriptor;  // each living rank holds a lock on its own byte of this file
  u64 spin_ns, timeout_ns;
};

inline u64 now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * u64{1000000000} + time.tv_nsec;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One call on one rank.
class Exchange {
  static constexpr long kNapNs = 50000000;  // between looks at signals, the peers and the deadline

  const Team& team_;
  const u64 call_;
  bool (*const is_interrupted_)();
  Control& own_;
  u32 epoch_ = 0;
  u64 charged_until_ = 0;

 public:
  const u64 rank, size, slot_bytes;
  Status status = kDone;

  // `call` is a hash of all that the ranks must agree on.
  Exchange(const Team& team, u64 call, bool (*is_interrupted)())
      : team_(team), call_(call), is_interrupted_(is_interrupted), own_(control(team.rank)),
        rank(team.rank), size(team.size), slot_bytes(team.slot_bytes) {
    if (own_.busy.exchange(1, std::memory_order_acquire)) status = kOverlap;
    else epoch_ = own_.epoch.load(std::memory_order_relaxed);
  }
  ~Exchange() {
    if (status != kOverlap) own_.busy.store(0, std::memory_order_release);
  }

  char* outbox() const { return slot(rank, epoch_ + 1); }

  // Valid from one `trade` to the next. A rank may write over what is meant for it alone.
  char* inbox(u64 from) const { return slot(from, epoch_); }
  u64 longest(u64 of) const { return control(of).longest[epoch_ % 2]; }

  // Publishes the outbox and waits for all others. If this fails, `status` says why. After a
  // mismatch, which all ranks see in the same epoch, the next call works.
  bool trade(u64 longest = 0) {
    ++epoch_;
    own_.call[epoch_ % 2] = call_, own_.longest[epoch_ % 2] = longest;
    own_.core.store(sched_getcpu(), std::memory_order_relaxed);
    // Sequentially consistent: either we see a sleeper, or it sees this epoch before it sleeps.
    own_.epoch.store(epoch_);
    if (own_.sleepers.load()) syscall(SYS_futex, &own_.epoch, FUTEX_WAKE, INT_MAX, 0, 0, 0);
    u64 since = 0;
    for (u64 peer = 0; peer < size; ++peer) {
      if (!has_come(peer) && !await(peer, since)) return false;
      if (control(peer).call[epoch_ % 2] != call_) status = kMismatch;
    }
    return status == kDone;
  }

  // For a fault that only this rank can see. Its peers learn of it when they next wait for it.
  bool fail(Status cause, u64 missing) {
    status = cause, own_.missing = missing;
    own_.failed.store(cause, std::memory_order_release);
    return false;
  }

 private:
  Control& control(u64 of) const { return reinterpret_cast<Control*>(team_.window)[of]; }
  char* slot(u64 of, u32 epoch) const {
    return team_.window + size * sizeof(Control) + (2 * of + epoch % 2) * slot_bytes;
  }

  // Epochs wrap, and a peer is at most one behind or ahead.
  bool has_come(u64 peer) const {
    return control(peer).epoch.load(std::memory_order_acquire) != epoch_ - 1;
  }

  bool is_alive(u64 peer) const {
    flock lock = {};
    lock.l_type = F_WRLCK, lock.l_start = peer, lock.l_len = 1;
    return fcntl(team_.descriptor, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

  bool await(u64 peer, u64& since) {
    if (!since) since = now_ns();
    if (!shares_a_core() && spin(peer, since)) return true;
    own_.asleep_since_ns.store(since, std::memory_order_relaxed);
    const bool has_arrived = sleep_until_come(peer, since);
    own_.asleep_since_ns.store(0, std::memory_order_relaxed);
    return has_arrived;
  }

  // Then a spin would keep a rank that all need from running.
  bool shares_a_core() const {
    const int core = own_.core.load(std::memory_order_relaxed);
    for (u64 peer = 0; peer < size; ++peer) {
      if (peer != rank && control(peer).core.load(std::memory_order_relaxed) == core) return true;
    }
    return false;
  }

  // It never yields, which would give a busy process a whole time slice.
  bool spin(u64 peer, u64 since) const {
    do {
      for (int looks = 0; looks < 16; ++looks) {
        if (has_come(peer)) return true;
        relax();
      }
    } while (now_ns() - since < team_.spin_ns);
    return false;
  }

  bool sleep_until_come(u64 peer, u64 since) {
    for (Control& theirs = control(peer);;) {
      own_.late.store(late_peers(), std::memory_order_relaxed);
      const timespec nap = {0, kNapNs};
      ++theirs.sleepers;
      syscall(SYS_futex, &theirs.epoch, FUTEX_WAIT, epoch_ - 1, &nap, 0, 0);
      --theirs.sleepers;
      charge(late_peers() | u64{1} << peer, since);
      if (has_come(peer)) return true;
      if (!may_still_come(now_ns() - since > team_.timeout_ns)) return false;
    }
  }

  u64 late_peers() const {
    u64 late = 0;
    for (u64 peer = 0; peer < size; ++peer) late |= u64{!has_come(peer)} << peer;
    return late;
  }

  // Adds the time of this wait that has not been counted yet to each of `peers`.
  void charge(u64 peers, u64 since) {
    const u64 now = now_ns(), from = charged_until_ > since ? charged_until_ : since;
    for (u64 peer = 0; peer < size; ++peer) {
      if (peers >> peer & 1) own_.waited_ns[peer].fetch_add(now - from, std::memory_order_relaxed);
    }
    charged_until_ = now;
  }

  // A peer may have published and then ended, so its epoch is read after its state.
  bool may_still_come(bool is_overdue) {
    if (own_.cancelled.load(std::memory_order_relaxed)) return fail(kCancelled, 0);
    if (is_interrupted_()) return fail(kInterrupted, 0);
    u64 late = 0, dead = 0;
    for (u64 peer = 0; peer < size; ++peer) {
      const Control& theirs = control(peer);
      const bool has_left = peer != rank && !is_alive(peer);
      const bool has_failed = theirs.failed.load(std::memory_order_acquire);
      if (has_come(peer)) continue;
      if (has_failed) return fail(kPeerFailed, theirs.missing ? theirs.missing : u64{1} << peer);
      late |= u64{1} << peer, dead |= u64{has_left} << peer;
    }
    if (dead) return fail(kPeerLeft, dead);
    return !(is_overdue && late) || fail(kTimeout, late);
  }
};

}  // namespace commkit::shm
