// What every launch does first and last.
#pragma once

#include "watch.cuh"

// Tells other streams and the host when a launch outside a graph has ended.
//
// That delays the next launch by about two microseconds, so a launch leaves it to the next on its
// stream if the host has issued one. Asking the host costs as much, so kernels keep its last answer.
class Reporter {
  // Kept in shared memory: the run of launches that this block knows of.
  INLINE static uint4& run() {
    __shared__ uint4 known;
    return known;
  }

  INLINE static bool is_followed(const Receipt& receipt) { return u32(receipt.number) - run().x < run().y - run().x; }
  INLINE static bool is_last_block() { return blockIdx.x == gridDim.x - 1; }

 public:
  // Returns once the launch before this one has ended.
  INLINE static void begin(const Receipt& receipt) {
    bool reports = threadIdx.x == 0 && receipt.number;
    if (reports) {
      u64 known = peek_wide(&receipt.state->run);
      run() = {u32(known), u32(known >> 32)};
      if (is_last_block() && !is_followed(receipt)) start_fetch(&run(), &receipt.status->run);
    }
    await_predecessor();
    if (reports && blockIdx.x == 0) receipt.state->ended_before = receipt.previous;
  }

  // The block must have synchronised since its last store.
  INLINE static void end(const Receipt& receipt) {
    if (threadIdx.x != 0 || !receipt.number) return;
    u32* blocks_ended = &receipt.state->blocks_ended;
    await_fetch();
    if (is_last_block()) poke_wide(&receipt.state->run, u64(run().y) << 32 | run().x);
    if (is_followed(receipt)) {
      atomicAdd(blocks_ended, 1);
      return;
    }
    if (is_last_block()) {
      while (gridDim.x > 1 && peek(blocks_ended) + 1 != u32(receipt.last_block)) {}
      fence();
      poke_wide(&receipt.status->ended, receipt.number);
    }
    count_up(blocks_ended);
  }
};

// One collective's launch. Its number comes from device memory, so that a graph can replay it.
//
// The last warp of block 0 sends the call's signature to every rank that shares memory with this
// one, and checks theirs. That catches ranks that disagree, whatever protocol each has picked. It
// also shows that they have all finished the previous call, so two buffers in turn need no credits.
struct Launch {
  const Collective& call;
  u32 sequence;
  bool failed;
  // In the last warp, the first that this thread greets.
  Neighbour neighbour{};

  INLINE explicit Launch(const Collective& call) : call(call) {
    if (in_last_warp() && threadIdx.x % WARP < call.neighbours) neighbour = neighbours_of(state())[threadIdx.x % WARP];
    Reporter::begin(call.receipt);
    sequence = __ldcg(&state()->sequence[blockIdx.x]) + 1;
    failed = __ldcg(&state()->failed);
  }

  INLINE State* state() const { return call.receipt.state; }
  INLINE Signature signature() const { return {sequence, call.shape, call.count}; }
  INLINE u32 stamp() const { return stamp_of(sequence); }
  INLINE u32 parity() const { return sequence & 1; }
  INLINE static bool in_last_warp() { return threadIdx.x >= blockDim.x - WARP; }

  // With any access but PRIVATE, each greeting also carries that rank's entry of `offers`.
  INLINE void greet(Access access = PRIVATE, const Offer* offers = nullptr) const {
    if (blockIdx.x != 0 || !in_last_warp()) return;
    if (sequence % SCRUB_PERIOD >= SCRUB_PERIOD - 2) scrub();
    for (u32 i = threadIdx.x % WARP; i < call.neighbours; i += WARP) {
      if (failed) break;
      Neighbour peer = neighbour_at(i);
      char* at = peer.outgoing + parity() * GREETING_BYTES;
      if (access != PRIVATE) {
        Offer offer = offers[peer.rank];
        Line::of(reinterpret_cast<u64>(offer.source), stamp()).write(at + Header::BYTES);
        Line::of(reinterpret_cast<u64>(offer.target), stamp()).write(at + Header::BYTES + sizeof(Line));
      }
      Header{signature(), 0, access}.write(at, stamp());
    }
  }

  INLINE bool check_greetings() const {
    bool agreed = !failed;
    if (blockIdx.x != 0 || !in_last_warp()) return agreed;
    for (u32 i = threadIdx.x % WARP; agreed && i < call.neighbours; i += WARP) {
      Neighbour peer = neighbour_at(i);
      agreed = Header{signature(), 0}.expect(state(), incoming(peer), stamp(), u32(peer.rank));
    }
    return __all_sync(~0u, agreed);
  }

  // Checks the greeting of this thread's neighbour, lowers `access` to what it grants, and puts its
  // offer in `offers`. The greeting may be an old one, from a rank that has given up since.
  INLINE bool take_offer(Access& access, Offer* offers, const u32* abandoned) const {
    u32 peer = u32(neighbour.rank);
    const char* at = incoming(neighbour);
    Line source, target;
    u32 culprit;
    auto read_offer = [&] {
      source = Line::read(at + Header::BYTES), target = Line::read(at + Header::BYTES + sizeof(Line));
      culprit = peek(abandoned);
    };
    auto has_offer = [&] { return source.has(stamp()) && target.has(stamp()); };
    Header header{signature(), 0};
    if (!header.expect(state(), at, stamp(), peer, read_offer)) return false;
    if (header.access < access) access = header.access;
    if (access == PRIVATE) return true;
    bool arrived = has_offer() || await(state(), signature(), [&] { return read_offer(), has_offer() ? NOBODY : peer; });
    offers[peer] = {reinterpret_cast<char*>(source.payload()), reinterpret_cast<char*>(target.payload())};
    return arrived && (!culprit || sources_held(state(), signature()));
  }

  // Every thread of the block must get here.
  INLINE void finish() const {
    u32* numbers = state()->sequence;
    if (blockIdx.x == 0) {
      for (u32 idle = gridDim.x + threadIdx.x; idle < MAX_BLOCKS; idle += blockDim.x) numbers[idle] = sequence;
    }
    __syncthreads();
    if (threadIdx.x == 0) numbers[blockIdx.x] = sequence;
    Reporter::end(call.receipt);
  }

 private:
  INLINE Neighbour neighbour_at(u32 index) const { return index < WARP ? neighbour : neighbours_of(state())[index]; }
  INLINE const char* incoming(const Neighbour& peer) const { return peer.incoming + parity() * GREETING_BYTES; }

  // Clears the idle half of the flagged buffers before stamps can repeat. No peer writes there
  // until it has this call's greeting.
  INLINE void scrub() const {
    u32 bytes = state()->flagged_bytes / 2;
    char* idle = state()->flagged + (parity() ^ 1) * bytes;
#pragma unroll 1
    for (u32 at = threadIdx.x % WARP * 16; at < bytes; at += WARP * 16) Line{}.write(idle + at);
    fence();
    __syncwarp();
  }
};
