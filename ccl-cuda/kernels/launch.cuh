// What every launch does first and last.
#pragma once

#include "watch.cuh"

// Tells other streams and the host when a launch outside a graph has ended.
//
// A trip to host memory delays the next launch by about two microseconds. So a launch leaves the
// telling to a later one if the host has issued any. It asks the host about that early on, and only
// if the last answer does not settle it.
struct Reporter {
  INLINE static uint4& issued() {
    __shared__ uint4 fetched;
    return fetched;
  }

  INLINE static bool is_last_block() { return blockIdx.x == gridDim.x - 1; }

  // Returns once the launch before this one has ended.
  INLINE static void begin(const Receipt& receipt) {
    bool reports = threadIdx.x == 0 && receipt.number;
    if (reports && is_last_block()) {
      u64 known = peek_wide(&receipt.state->issued);
      if (known > receipt.number) issued() = {u32(known), u32(known >> 32)};
      else start_fetch(&issued(), &receipt.status->issued);
    }
    await_predecessor();
    if (reports) receipt.state->ended_before = receipt.previous;
  }

  // The block must have synchronised since its last store.
  INLINE static void end(const Receipt& receipt) {
    if (threadIdx.x != 0 || !receipt.number) return;
    u32* blocks_ended = &receipt.state->blocks_ended;
    if (is_last_block()) {
      await_fetch();
      u64 latest = u64(issued().y) << 32 | issued().x;
      poke_wide(&receipt.state->issued, latest);
      if (latest <= receipt.number) {
        while (gridDim.x > 1 && peek(blocks_ended) + 1 != u32(receipt.last_block)) {}
        fence();
        poke_wide(&receipt.status->ended, receipt.number);
      }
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

  INLINE explicit Launch(const Collective& call) : call(call) {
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
      Neighbour neighbour = neighbours_of(state())[i];
      if (failed) break;
      char* at = neighbour.outgoing + parity() * GREETING_BYTES;
      Header{signature(), 0, access}.write(at, stamp());
      if (access == PRIVATE) continue;
      Offer offer = offers[neighbour.rank];
      Line::of(reinterpret_cast<u64>(offer.source), stamp()).write(at + Header::BYTES);
      Line::of(reinterpret_cast<u64>(offer.target), stamp()).write(at + Header::BYTES + sizeof(Line));
    }
  }

  INLINE bool check_greetings() const {
    bool agreed = !failed;
    if (blockIdx.x != 0 || !in_last_warp()) return agreed;
    for (u32 i = threadIdx.x % WARP; agreed && i < call.neighbours; i += WARP) {
      Neighbour neighbour = neighbours_of(state())[i];
      agreed = Header{signature(), 0}.expect(state(), incoming(neighbour), stamp(), u32(neighbour.rank));
    }
    return __all_sync(~0u, agreed);
  }

  // Checks the greeting of neighbour `index`, lowers `access` to what it grants, and puts its offer
  // in `offers`.
  INLINE bool take_offer(u32 index, Access& access, Offer* offers) const {
    Neighbour neighbour = neighbours_of(state())[index];
    u32 peer = u32(neighbour.rank);
    const char* at = incoming(neighbour);
    Header header{signature(), 0};
    if (!header.expect(state(), at, stamp(), peer)) return false;
    if (header.access < access) access = header.access;
    if (access == PRIVATE) return true;
    Line source, target;
    bool arrived = await(state(), signature(), [&] {
      source = Line::read(at + Header::BYTES), target = Line::read(at + Header::BYTES + sizeof(Line));
      return source.has(stamp()) && target.has(stamp()) ? NOBODY : peer;
    });
    offers[peer] = {reinterpret_cast<char*>(source.payload()), reinterpret_cast<char*>(target.payload())};
    return arrived;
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
  INLINE const char* incoming(const Neighbour& neighbour) const {
    return neighbour.incoming + parity() * GREETING_BYTES;
  }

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
