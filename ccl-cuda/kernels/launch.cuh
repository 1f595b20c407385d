// What every launch does first and last.
#pragma once

#include "wait.cuh"

// Tells other streams and the host when a launch outside a graph has ended.
//
// A report delays the next launch by about two microseconds, so it is skipped if the host has already
// issued a later launch on the same stream. Reading that from host memory costs as much, so kernels
// cache the last value in the device's state.
class Reporter {
  // Kept in shared memory: this block's copy of Status::run.
  INLINE static uint4& run() {
    __shared__ uint4 known;
    return known;
  }

  INLINE static bool is_followed(const Completion& completion) { return u32(completion.number) - run().x < run().y - run().x; }
  INLINE static bool is_last_block() { return blockIdx.x == gridDim.x - 1; }

 public:
  // Returns once the launch before this one has ended.
  INLINE static void begin(const Completion& completion) {
    bool reports = threadIdx.x == 0 && completion.number;
    if (threadIdx.x == 0) launch_facts().is_replay = !completion.number;
    if (reports) {
      u64 known = load_relaxed_64(&completion.state->run);
      run() = {u32(known), u32(known >> 32)};
      if (is_last_block() && !is_followed(completion)) start_fetch(&run(), &completion.status->run);
    }
    await_predecessor();
    timing::Timer::begin(completion.state);
    if (reports && blockIdx.x == 0) completion.state->ended_before = completion.previous, completion.state->started = completion.number;
  }

  // The block must have synchronised since its last store.
  INLINE static void end(const Completion& completion) {
    if (threadIdx.x != 0 || !completion.number) return;
    u32* blocks_ended = &completion.state->blocks_ended;
    await_fetch();
    if (is_last_block()) store_relaxed_64(&completion.state->run, u64(run().y) << 32 | run().x);
    if (is_followed(completion)) {
      increment_relaxed(blocks_ended);
      return;
    }
    if (is_last_block()) {
      while (gridDim.x > 1 && load_relaxed(blocks_ended) + 1 != completion.last_block) {}
      fence();
      store_relaxed_64(&completion.status->ended, completion.number);
    }
    increment_release(blocks_ended);
  }
};

// A launch of collectives. Their numbers come from device memory, so that a graph can replay it.
//
// In the handshake, the last warp of block 0 sends the call's signature to every other rank of the P2P
// domain, and checks theirs. That catches ranks that disagree, whatever protocol each has picked. It
// also shows that they have all finished the previous call, so double buffering needs no credits.
struct Launch {
  const Collective& call;
  // The numbers of the current call and of its handshake. A group's calls may share a handshake.
  Sequence sequence;
  // The current call's signature.
  u32 shape;
  u64 count;
  bool failed;

  INLINE explicit Launch(const Collective& call) : call(call), shape(call.shape), count(call.count) {
    LocalPeer peer{};
    if (in_last_warp() && threadIdx.x % WARP < call.local_peers) peer = local_peers_of(state())[threadIdx.x % WARP];
    Reporter::begin(call.completion);
    u64 before = load<u64>(reinterpret_cast<char*>(&state()->sequence[blockIdx.x]));
    sequence = {u32(before) + 1, u32(before >> 32) + 1};
    failed = __ldcg(&state()->failed);
    if (in_last_warp()) first_peer() = peer;
  }

  INLINE State* state() const { return call.completion.state; }
  INLINE Signature signature() const { return {sequence.calls, shape, count}; }
  INLINE u32 flag() const { return flag_of(sequence.handshakes); }
  INLINE u32 parity() const { return sequence.handshakes & 1; }
  INLINE static bool in_last_warp() { return opaque(threadIdx.x) >= blockDim.x - WARP; }

  // The launch's first handshake, unless the kernel that waits for the peers has sent it.
  INLINE void send_handshake(const Offers* offers = nullptr, u64 digest = 0) const {
    if (!call.has_sent_handshake) send_next_handshake(offers, digest);
  }

  // It also carries each rank's entry of `offers`, or a group's `digest` if that is not 0.
  INLINE void send_next_handshake(const Offers* offers = nullptr, u64 digest = 0) const {
    if (blockIdx.x != 0 || !in_last_warp()) return;
    if (sequence.handshakes % SCRUB_PERIOD >= SCRUB_PERIOD - 2) scrub();
    Access access = offers ? offers->access : PRIVATE;
    for (u32 i = opaque(threadIdx.x) % WARP; i < call.local_peers; i += WARP) {
      if (failed) break;
      LocalPeer peer = local_peer_at(i);
      char* at = peer.outgoing + parity() * HANDSHAKE_BYTES;
      if (access != PRIVATE) {
        Offer offer = offers->to[peer.rank];
        Line::of(reinterpret_cast<u64>(offer.source), flag()).write(at + Header::BYTES);
        Line::of(reinterpret_cast<u64>(offer.target), flag()).write(at + Header::BYTES + sizeof(Line));
      }
      if (digest) Line::of(digest, flag()).write(at + Header::BYTES);
      Header{signature(), 0, access, digest != 0}.write(at, flag());
    }
    __syncwarp();
  }

  // For the last warp. Says whether `check` holds for every peer, given its rank and its handshake.
  template <class Check>
  INLINE bool each_handshake(Check check) const {
    bool agreed = !failed;
#pragma unroll 1
    for (u32 i = opaque(threadIdx.x) % WARP; agreed && i < call.local_peers; i += WARP) {
      LocalPeer peer = local_peer_at(i);
      agreed = check(u32(peer.rank), peer.incoming + parity() * HANDSHAKE_BYTES);
    }
    return __all_sync(~0u, agreed);
  }

  INLINE bool check_handshakes() const {
    if (blockIdx.x != 0 || !in_last_warp()) return !failed;
    return each_handshake([&](u32 peer, const char* at) { return Header{signature(), 0}.expect(state(), at, flag(), peer); });
  }

  // Checks the handshakes, lowers `access` to what this thread's peers grant, and puts their offers
  // in `offers`. A handshake may be an old one, from a rank that has failed since.
  INLINE bool take_offers(Access& access, Offer* offers, const u32* failed_peer) const {
    return each_handshake([&](u32 peer, const char* at) {
      Line source, target;
      u32 failed_rank;
      auto read_offer = [&] {
        source = Line::read(at + Header::BYTES), target = Line::read(at + Header::BYTES + sizeof(Line));
        failed_rank = load_relaxed(failed_peer);
      };
      auto has_offer = [&] { return source.has(flag()) && target.has(flag()); };
      Header header{signature(), 0};
      // It acquires, since plain loads of the peer's input follow.
      if (!header.expect<true>(state(), at, flag(), peer, read_offer)) return false;
      if (header.access < access) access = header.access;
      if (access == PRIVATE) return true;
      bool arrived = has_offer() || await(state(), signature(), [&] { return read_offer(), has_offer() ? NOBODY : peer; });
      offers[peer] = {reinterpret_cast<char*>(source.payload()), reinterpret_cast<char*>(target.payload())};
      return arrived && (!failed_rank || check_peer_buffers(state(), signature()));
    });
  }

  // Checks the handshakes, and sets `differs` if one of this thread's peers has not this `digest`.
  INLINE bool compare_groups(u64 digest, bool& differs) const {
    return each_handshake([&](u32 peer, const char* at) {
      Line line;
      auto read_digest = [&] { line = Line::read(at + Header::BYTES); };
      Header header{signature(), 0};
      if (!header.expect(state(), at, flag(), peer, read_digest)) return false;
      if (!digest) return true;
      bool arrived = !header.starts_group || line.has(flag()) ||
                     await(state(), signature(), [&] { return read_digest(), line.has(flag()) ? NOBODY : peer; });
      differs |= !header.starts_group || line.payload() != digest;
      return arrived;
    });
  }

  // Every thread of the block must get here. If its warps END_TOGETHER, the last stops the clock
  // while the others store their results, which saves a twentieth of a short replay.
  template <bool END_TOGETHER = false>
  INLINE void finish() const {
    Sequence* numbers = state()->sequence;
    if (blockIdx.x == 0) {
      for (u32 idle = gridDim.x + threadIdx.x; idle < MAX_BLOCKS; idle += blockDim.x) numbers[idle] = sequence;
    }
    if (END_TOGETHER) timing::Timer::end(call.completion, COLLECTIVES, call.shape, call.count);
    __syncthreads();
    if (threadIdx.x == 0) numbers[blockIdx.x] = sequence;
    if (!END_TOGETHER) timing::Timer::end(call.completion, COLLECTIVES, call.shape, call.count);
    Reporter::end(call.completion);
  }

 private:
  // In the last warp, the first peer that this thread does the handshake with.
  INLINE static LocalPeer& first_peer() {
    __shared__ LocalPeer peers[WARP];
    return peers[opaque(threadIdx.x) % WARP];
  }

  INLINE LocalPeer local_peer_at(u32 index) const { return index < WARP ? first_peer() : local_peers_of(state())[index]; }

  // Clears the idle half of the LL buffers before flags can repeat. No peer writes there
  // until it has this call's handshake.
  INLINE void scrub() const {
    u32 bytes = state()->ll_bytes / 2;
    char* idle = state()->ll + (parity() ^ 1) * bytes;
#pragma unroll 1
    for (u32 at = opaque(threadIdx.x) % WARP * 16; at < bytes; at += WARP * 16) Line{}.write(idle + at);
    fence();
    __syncwarp();
  }
};

// Does the next launch's handshake with one warp, so that a late peer keeps no more of the GPU
// from other kernels. The next launch finds the same handshakes, and has no need to wait.
ENTRY(ccl_await_peers, AwaitPeers, WARP) {
  Launch launch(p.call);
  launch.send_handshake(&p.offers, p.digest);
  launch.check_handshakes();
  timing::Timer::end(p.call.completion, PRELUDE, p.call.shape, p.call.count);
  await_fetch();
}
