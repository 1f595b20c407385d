// The low-latency (LL) protocol: small collectives within one P2P domain, in one shot or two.
//
// A warp takes a chunk, and each thread eight bytes of every span. It writes them to peers as LL
// lines and polls for theirs, so a shot costs one trip through memory and no barrier.
#pragma once

#include "arithmetic.cuh"
#include "launch.cuh"
#include "spans.cuh"

namespace ll {

static_assert(LL_ROW_BYTES == WARP * WORD);

// It serves WIDTH ranks at a time, which keeps the unrolled code short for few ranks. Unless there
// are MANY, that is all of them.
template <u32 WIDTH, bool MANY, class Calls>
struct Kernel {
  const Domain& domain;
  const Calls& calls;
  const Chunking& chunking;
  const Launch& launch;
  u32 flag;
  // One serves all widths, or the kernel's stack would have room for each.
  Fold& fold;

  // Some of the ranks.
  struct Share {
    u32 first, end;
  };

#define EACH_SET(share) _Pragma("unroll 1") for (u32 first = MANY ? share.first : 0; first < (MANY ? share.end : 1); first += WIDTH)
#define EACH_RANK _Pragma("unroll") for (u32 k = 0, rank = first; k < WIDTH; k++, rank++)
// For loops with more than an instruction or two for each rank.
#define EACH_RANK_OF(share) EACH_RANK if (MANY && k > 0 && rank >= share.end) break; else

  INLINE Share all_ranks() const { return {0, domain.ranks}; }

  // Calls `visit` with a chunk, this warp's share of its ranks, and this thread's offset in the spans and
  // in the slots. The last warp also does the handshake, so a launch has a spare one if there is room.
  template <class Visit>
  INLINE bool each_chunk(Visit visit) const {
    bool ok = true;
    u32 shares = MANY ? chunking.ll_shares : 1;
#pragma unroll 1
    for (u32 task = opaque(threadIdx.x) / WARP;; task += blockDim.x / WARP) {
      // A chunk stays in one block, so a block waits only for the same block of its peers.
      u32 turn = shares > 1 ? task / shares : task, index = task - turn * shares;
      u32 number = turn * gridDim.x + blockIdx.x, within = opaque(threadIdx.x) % WARP * WORD;
      if (number >= chunking.chunks) break;
      Share share = all_ranks();
      if (shares > 1) share = {index * chunking.ll_share_ranks, min((index + 1) * chunking.ll_share_ranks, share.end)};
      auto chunk = calls.template chunk<u32>(number);
      ok = ok && visit(chunk, share, chunk.number * LL_ROW_BYTES + within, number * LL_ROW_BYTES + within);
    }
    return __all_sync(~0u, ok);
  }

  // The line from `sender` in the first rank's buffer.
  INLINE char* inbox(u32 shot, u32 sender, u32 place) const {
    u32 slot = (launch.parity() * 2 + shot) * domain.ranks + sender;
    return domain.ll + (slot * domain.ll_slot_bytes + 2 * place);
  }

  // A bit for each of the next WIDTH ranks from `first` on that is a peer before `end`, and is `selected`.
  INLINE u32 peers(u32 first, u32 end, u8 selected) const {
    auto bit = [&](u32 rank) { return rank - first < WIDTH ? 1u << rank - first : 0; };
    return (selected == EVERY_RANK ? (1u << min(end - first, WIDTH)) - 1 : bit(selected)) & ~bit(domain.rank);
  }

  // Polls the lines of the ranks that have a bit in `senders`, counted from `first`. Other words are zero.
  INLINE bool gather(u32 shot, u32 first, u32 senders, u32 place, u64 (&words)[WIDTH]) const {
    const char* start = inbox(shot, first, place) + domain.rank * domain.rank_stride;
    Line lines[WIDTH] = {};
    bool ok = await(launch.state(), launch.signature(), [&] {
      EACH_RANK if (senders >> k & 1) lines[k] = Line::read(start + k * domain.ll_slot_bytes);
      EACH_RANK if (lines[k].has(flag)) senders &= ~(1 << k);
      return senders ? first + __ffs(senders) - 1 : NOBODY;
    });
    EACH_RANK words[k] = lines[k].payload();
    return ok;
  }

  // Writes one word to each peer that is `selected`.
  INLINE void replicate(u32 shot, u8 selected, u32 place, u64 word) const {
    char* start = inbox(shot, domain.rank, place);
    Line line = Line::of(word, flag);
    EACH_SET(all_ranks()) {
      u32 receivers = peers(first, domain.ranks, selected);
      EACH_RANK if (receivers >> k & 1) line.write(start + rank * domain.rank_stride);
    }
  }

  template <class Chunk>
  INLINE bool send_whole(const Chunk& chunk, u32 at, u32 place) const {
    const Work& work = chunk.work;
    u8 receiver = work.routing.sends_to;
    Span input = chunk.sends().of(receiver == EVERY_RANK ? 0 : receiver);
    if (!covers(input, at)) return true;
    u64 word = load_word(input, at);
    if (launch.failed) return false;
    if (work.arithmetic.op == PREMULSUM) word = premultiply(work.arithmetic, word);
    replicate(0, receiver, place, word);
    if (work.routing.pattern < ONE_SHOT && selects(receiver, domain.rank)) store_word(chunk.receives().of(domain.rank), at, word);
    return true;
  }

  template <class Chunk>
  INLINE bool send_parts(const Chunk& chunk, Share share, u32 at, u32 place) const {
    const Work& work = chunk.work;
    auto inputs = chunk.sends();
    char* start = inbox(0, domain.rank, place);
    EACH_SET(share) {
      u64 words[WIDTH] = {}, own = 0;
      u32 sent = 0;
      EACH_RANK_OF(share) {
        Span input = inputs.of(rank);
        if (covers(input, at)) words[k] = load_word(input, at), sent |= 1 << k;
      }
      if (launch.failed) return false;
      if (work.arithmetic.op == PREMULSUM) EACH_RANK if (sent >> k & 1) words[k] = premultiply(work.arithmetic, words[k]);
      EACH_RANK_OF(share) if (sent >> k & 1) {
        if (rank != domain.rank) Line::of(words[k], flag).write(start + rank * domain.rank_stride);
        else own = words[k];
      }
      bool has_own = domain.rank - first < WIDTH && sent >> domain.rank - first & 1;
      if (has_own && work.routing.pattern < ONE_SHOT) store_word(chunk.receives().of(domain.rank), at, own);
    }
    return true;
  }

  INLINE bool send() const {
    return each_chunk([&](const auto& chunk, Share share, u32 at, u32 place) {
      if (chunk.work.routing.divided_sides >> INPUT & 1) return send_parts(chunk, share, at, place);
      // In place, the thread that overwrites a word must be the one that has read it.
      return share.first > 0 || send_whole(chunk, at, place);
    });
  }

  // Waits for the contributions to this rank's word, and combines them with `own`.
  INLINE bool combine(const Work& work, u64 own, u32 place, u64& result) const {
    const Arithmetic& how = work.arithmetic;
    result = 0;
    EACH_SET(all_ranks()) {
      u64 words[WIDTH];
      if (!gather(0, first, peers(first, domain.ranks, work.routing.contributor), place, words)) return false;
      EACH_RANK if (rank == domain.rank) words[k] = own;
      if (work.routing.contributor != EVERY_RANK) {
        // All words but a lone contributor's are zero.
        EACH_RANK result |= words[k];
      } else if (only_adds(how, true) && (!MANY || domain.ranks <= WIDTH)) {
        result = with_common_type(how.data_type, [&](auto type) { return add_up<decltype(type)>(words, domain.ranks, scale_of(how), ~0u); });
      } else {
        EACH_RANK fold.words[k] = words[k];
        result = fold.add(how, first, min(domain.ranks - first, WIDTH), domain.ranks, ~0u, true);
      }
    }
    return true;
  }

  INLINE bool reduce() const {
    return each_chunk([&](const auto& chunk, Share share, u32 at, u32 place) {
      const Work& work = chunk.work;
      bool contributes = selects(work.routing.contributor, domain.rank);
      Span input = chunk.sends().of(domain.rank), output = chunk.receives().of(domain.rank);
      if (work.routing.pattern < ONE_SHOT || share.first > 0 || !covers(contributes ? input : output, at)) return true;
      u64 own = contributes ? load_word(input, at) : 0, result;
      if (work.arithmetic.op == PREMULSUM) own = premultiply(work.arithmetic, own);
      if (!combine(work, own, place, result)) return false;
      if (work.routing.receiver != NO_RANK) replicate(1, work.routing.receiver, place, result);
      if (output.bytes) store_word(output, at, result);
      return true;
    });
  }

  INLINE bool collect() const {
    return each_chunk([&](const auto& chunk, Share share, u32 at, u32 place) {
      Pattern pattern = chunk.work.routing.pattern;
      if (pattern == ONE_SHOT) return true;
      auto outputs = chunk.receives();
      EACH_SET(share) {
        u32 senders = peers(first, share.end, EVERY_RANK);
        EACH_RANK_OF(share) if (senders >> k & 1 && !covers(outputs.of(rank), at)) senders ^= 1 << k;
        u64 words[WIDTH];
        if (!gather(pattern == TWO_SHOTS, first, senders, place, words)) return false;
        EACH_RANK_OF(share) if (senders >> k & 1) store_word(outputs.of(rank), at, words[k]);
      }
      return true;
    });
  }

  // All that follows `send`. The pattern has the phases of every call.
  INLINE bool receive(Pattern pattern) const { return (pattern < ONE_SHOT || reduce()) && (pattern == ONE_SHOT || collect()); }
};

template <u32 WIDTH, bool MANY, class Call>
INLINE void run(const Fused& p, const Call& call, const Launch& launch, Fold& fold) {
  Kernel<WIDTH, MANY, Call> kernel{p.domain, call, p.chunking, launch, launch.flag(), fold};
  // The handshake is checked before this warp waits for data, which would never come after a mismatch.
  // Another block may have failed just as this one started, which only some of a warp's threads saw.
  if (kernel.send() && __all_sync(~0u, launch.check_handshakes())) kernel.receive(p.chunking.pattern);
}

}  // namespace ll

ENTRY(ccl_ll, Ll, MAX_THREADS) {
  Launch launch(p.fused.call);
  Fold fold;
  launch.send_handshake();
  if (p.fused.domain.ranks <= 2) ll::run<2, false>(p.fused, TabledCall{p}, launch, fold);
  else if (p.fused.domain.ranks <= LL_WIDTH && p.fused.chunking.ll_shares == 1) ll::run<LL_WIDTH, false>(p.fused, TabledCall{p}, launch, fold);
  else ll::run<Fold::WIDTH, true>(p.fused, OneCall{p.fused}, launch, fold);
  launch.finish<true>();
}
