// A lane joins block b of every rank. Blocks of one rank never wait for each other, so a kernel
// advances however few of them are resident.
//
// A lane has two slots of mailboxes, used by alternate steps. Each rank announces the step that it
// enters, which says that it has emptied all earlier ones. So step s may be written once all have
// entered s - 1: old news by then, and no trip of its own.
#pragma once
#include "core/fault.cuh"
#include "core/numbers.cuh"

namespace commkit {

constexpr u32 kBusy = 1;  // the low bit of a lane's state; steps count in twos
constexpr u32 kStep = 2;

struct alignas(128) Control {
  u32 state;            // the last step, and kBusy
  u32 entered[kRanks];  // written by each rank
  u32 met[kRanks];
};

class Lane {
  static constexpr u32 kBoxBytes = kThreads * sizeof(Packet);
  struct Opening {
    u32 step;
  };

  u32 step_ = 0;
  u32 tiles_ = 0;   // used of this step; 0 until the lane is open
  u32 offset_ = 0;  // of this thread's first mailbox for the current tile
  u32 meetings_ = 0;
  bool has_met_ = false;

 public:
  const Team& team;
  u32 fault = kNone;  // a thread with a fault sends nothing and receives poison

  DEVICE explicit Lane(const Team& team) : team(team) {}

  DEVICE u32 rank_at(u32 j) const {
    const u32 rank = team.rank + j;
    return rank < kRanks ? rank : rank - kRanks;
  }

  DEVICE Packet* mailbox(char* window, u32 box) const {
    return reinterpret_cast<Packet*>(window + offset_) + u64{box} * kThreads;
  }

  // Moves the whole block to empty mailboxes. Issue loads first: their latency hides this.
  DEVICE void next_tile() {
    if (tiles_ == 0) {
      open();
    } else if (tiles_ == team.tiles_per_step) {
      advance();
    } else {
      ++tiles_;
      offset_ += kBoxes * kBoxBytes;
      return;
    }
    tiles_ = 1;
    const u32 slot = block_index() * 2 + step_ / kStep % 2;
    offset_ = team.mailboxes + slot * team.slot_bytes + thread_index() * sizeof(Packet);
  }

  // A lane of the staging pool has no markers and no steps: its two slots hold a chunk of tiles.
  DEVICE Packet* stage(u32 j, u32 tile, u32 box) const {
    const u32 first = team.mailboxes + block_index() * 2 * team.slot_bytes;
    return reinterpret_cast<Packet*>(team.window[j] + first) + thread_index() +
           u64{tile * kBoxes + box} * kThreads;
  }

  // Until every rank has entered this step, and so has ended its last launch.
  DEVICE void await_peers() {
    await(control()->entered, step_, first_look(control()->entered));
    share_fault();
  }

  // A barrier over the lane's blocks that orders all their accesses.
  DEVICE void meet() {
    if (!has_met_) meetings_ = load_relaxed(control()->met + team.rank);
    has_met_ = true, ++meetings_;
    share_fault();
    announce<true>(&Control::met, meetings_);
    await(control()->met, meetings_, first_look(control()->met));
    share_fault();
  }

  DEVICE void share_fault() {
    if (sync_block_any(fault != kNone) && !fault) fault = kSibling;
  }

  DEVICE void close() {
    if (tiles_ == 0) return;
    sync_block();
    if (!RARELY(fault)) {
      if (thread_index() == 0) store_relaxed(&control()->state, step_);
    } else if (fault != kSibling) {
      report_fault(team, fault, control()->entered, step_);
    }
  }

 private:
  DEVICE Control* control(u32 j = 0) const {
    return reinterpret_cast<Control*>(team.window[j] + team.controls) + block_index();
  }

  // All loads are issued before any is used, so opening costs one round trip to the cache.
  DEVICE void open() {
    if (thread_index() < kWarp) {
      Header* header = header_of(team);
      const bool leads = thread_index() == 0, counts = leads && block_index() == 0;
      const u32 state = atomic_or(&control()->state, kBusy, leads);
      fault = load_relaxed(&header->fault, leads);
      const u32 launches = load_relaxed(&header->launches, counts);
      const u32 ticket = load_relaxed(&header->ticket, counts);
      const u32 seen = first_look(control()->entered);

      const bool overtook = counts && team.ticket && team.ticket != next_ticket(ticket);
      if (!fault && (state & kBusy || overtook)) fault = found_here(team, kOverlap);
      store_relaxed(&header->launches, launches + 1, counts);
      store_relaxed(&header->ticket, team.ticket, counts && team.ticket);

      step_ = (shuffle(state, 0) & ~kBusy) + kStep;
      if (leads) block_shared<Opening>().step = step_;
      await(control()->entered, step_ - kStep, seen);
    }
    share_fault();
    step_ = block_shared<Opening>().step;
    announce<false>(&Control::entered, step_);  // the last kernel's end has released its stores
  }

  DEVICE void advance() {
    await_peers();
    if (!fault) step_ += kStep;
    announce<true>(&Control::entered, step_);
  }

  static DEVICE u32 next_ticket(u32 ticket) { return ticket + 1 ? ticket + 1 : 1; }

  template <bool kRelease>
  DEVICE void announce(u32 (Control::*counters)[kRanks], u32 count) const {
    UNROLL for (u32 first = 0; first < kRanks; first += kThreads) {
      const u32 j = first + thread_index();
      u32* ours = (control(j < kRanks ? j : 0)->*counters) + team.rank;
      if constexpr (!kRelease) store_relaxed(ours, count, !fault && j < kRanks);
      else if (!fault && j < kRanks) store_release(ours, count);
    }
  }

  static DEVICE u32 first_look(const u32* counters) {
    return load_acquire(counters + thread_index(), thread_index() < lesser(kRanks, kWarp));
  }

  // The first warp waits, one thread a rank.
  DEVICE void await(const u32* counters, u32 target, u32 seen) {
    if (thread_index() >= kWarp) return;
    UNROLL for (u32 first = 0; first < kRanks; first += kWarp) {
      const u32 rank = first + thread_index();
      if (rank >= kRanks) continue;
      if (first > 0) seen = load_acquire(counters + rank);
      Deadline deadline;
      while (RARELY(is_behind(seen, target)) && deadline.keep_waiting(team, fault)) {
        seen = load_acquire(counters + rank);
      }
    }
  }
};

}  // namespace commkit
