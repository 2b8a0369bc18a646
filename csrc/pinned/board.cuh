// A board connects block b of every rank through host memory. A rank posts its data once, in its
// own window, and its peers read it there. Counters that need atomics stay on the GPU.
//
// In each epoch a rank publishes what it has posted, by releasing its call's hash to every peer,
// and then acquires every peer's. Slots are used in turn, and a rank may post for the next epoch
// before it has heard of this one. That slot was last read three epochs ago, and every peer's hash
// of the last epoch was released after those reads.
#pragma once
#include "core/kernel.cuh"

namespace commkit {

constexpr u32 kSlots = 4;  // a board has twice as many; pinned/one_trip.cuh uses the others

// On the GPU, after the header. commkit/memory/pinned.py has the sizes.
struct alignas(16) BoardState {
  u32 state;
  u32 one_trips;
  u32 one_trip_packets[2];  // that the last two posted
};

class Board {
  u32 epoch_ = 0;
  Order order_;
  bool has_compared_ = false;

  struct Opening {
    BoardState found;
    u32 fault;
  };

 public:
  const Team& team;
  u32 fault = kNone;  // a block with a fault posts nothing and reads poison
  BoardState found;   // as the last launch left it

  DEVICE explicit Board(const Team& team) : team(team) {}

  DEVICE BoardState* state() const {
    return reinterpret_cast<BoardState*>(team.state + 128) + block_index();
  }

  // This thread's packet of a box, in the window of the rank j places on.
  DEVICE Packet* place(u32 j, u32 slot, u32 box) const {
    const u32 offset = team.mailboxes + (block_index() * 2 * kSlots + slot) * team.slot_bytes;
    return reinterpret_cast<Packet*>(team.window[j] + offset) + box * kThreads + thread_index();
  }

  // Issue loads first: their latency hides this.
  DEVICE void open() {
    Opening& opening = block_shared<Opening>();
    if (thread_index() == 0) opening = claim();
    order_.look(team);
    sync_block();
    found = opening.found, fault = opening.fault;
    epoch_ = found.state & ~kOwnerTag;
  }

  // For the next epoch.
  DEVICE void post(u32 box, Packet p, bool when) const {
    store_relaxed(place(0, (epoch_ / kEpoch + 1) % kSlots, box), p, when && !fault);
  }

  // Begins the next epoch, after all of the block's posts and reads.
  DEVICE void publish() {
    sync_block();
    announce<true>();
  }

  template <bool kRelease>
  DEVICE void announce() {
    if (!fault) epoch_ += kEpoch;
    if (thread_index() >= kRanks || fault) return;
    Control* theirs = control_of(team, thread_index());
    u32* called = theirs->called[epoch_ / kEpoch % 2] + team.rank;
    if constexpr (kRelease) store_release(called, call_in(team, epoch_));
    else store_relaxed(called, call_in(team, epoch_));
    store_relaxed(theirs->entered + team.rank, epoch_);  // only to name a late rank
  }

  // If a peer has made another call, the wait goes on until its deadline finds that.
  DEVICE void await_peers() {
    compare_orders();
    if (!fault) wait_until(team, fault, [&] { return has_heard(); });
    share_fault();
  }

  DEVICE void share_fault() {
    if (sync_block_any(fault != kNone) && !fault) fault = kSibling;
  }

  // What the rank j places on has published for this epoch.
  DEVICE void read(Packet& p, u32 j, u32 box, bool when) const {
    load_relaxed(p, place(j, epoch_ / kEpoch % kSlots, box), when && !fault);
    if (RARELY(when && fault)) p = sentinel_packet();
  }

  DEVICE void close() {
    store_relaxed(&state()->state, epoch_, thread_index() == 0 && !fault);
    if (RARELY(fault)) report_fault(team, fault, epoch_);
  }

 private:
  // Once a launch, after its first posts, which this would hold up.
  DEVICE void compare_orders() {
    if (has_compared_) return;
    has_compared_ = true;
    order_.tell_if_alike(team, fault);
    order_.extend(team, fault);
  }

  // Thread j follows the rank j places on. Reads of one line of host memory queue up, so no more
  // threads may. Whether that rank has announced our call for this epoch.
  DEVICE bool has_heard() const {
    if (thread_index() == 0 || thread_index() >= kRanks) return true;
    const u32* called = control_of(team)->called[epoch_ / kEpoch % 2];
    return load_acquire(called + around_ring(team.rank, thread_index())) == call_in(team, epoch_);
  }

  DEVICE Opening claim() const {
    Header* header = own_header_of(team);
    const u32 claimed = atomic_or(&state()->state, owner_tag_of(team.launch_id));
    Packet own = {}, news = {};
    load_relaxed(own, reinterpret_cast<const Packet*>(state()), true);
    load_relaxed(news, reinterpret_cast<const Packet*>(header), true);
    const auto [unused, reported, launches, launch_id] = news.word;

    const bool counts = block_index() == 0;
    const bool counts_launch_id = counts && is_eager(team.launch_id);
    store_relaxed(&header->launches, launches + 1, counts);
    store_relaxed(&header->launch_id, team.launch_id, counts_launch_id);
    const bool overtook = counts_launch_id && team.launch_id != launch_id + 2;
    const bool overlaps = overtook || (claimed & kOwnerTag);
    const u32 fault = reported ? kSibling : overlaps ? found_here(team, kOverlap) : kNone;
    return {{claimed, own.word[1], {own.word[2], own.word[3]}}, fault};
  }
};

// Takes the block's rows through the board, each posted while the one before is on its way to us.
// post(index, own, opens) posts a row and keeps what use(index, own) needs of it.
template <class Post, class Use>
DEVICE void for_each_posted_row(Board& board, const Matrix& matrix, Post post, Use use) {
  const u32 step = block_count() / kCluster;
  Packets ahead;
  post(block_index() / kCluster, ahead, true);
  FOR_EACH_ROW(index, matrix) {
    Packets own;
    UNROLL for (int v = 0; v < kPackets; ++v) own[v] = ahead[v];
    board.publish();
    if (!kOneRow && index + step < matrix.rows) post(index + step, ahead, false);
    board.await_peers();
    use(index, own);
  }
}

DEVICE void post_row(const Board& board, u32 first_box, const Tile& tile, const Packets& x) {
  UNROLL for (int v = 0; v < kPackets; ++v) board.post(first_box + v, x[v], tile.has(v));
}

DEVICE void read_row(const Board& board, u32 j, u32 first_box, const Tile& tile, Packets& x) {
  UNROLL for (int v = 0; v < kPackets; ++v) board.read(x[v], j, first_box + v, tile.has(v));
}

DEVICE u32 places_to(const Team& team, u32 rank) { return around_ring(rank, kRanks - team.rank); }

}  // namespace commkit
