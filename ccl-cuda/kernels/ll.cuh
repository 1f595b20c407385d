// The low-latency (LL) kernel: small collectives within one P2P domain, in one shot or two.
//
// Each thread owns eight bytes of every span. It writes them to peers as LL lines and polls
// for theirs, so a shot costs one trip through memory and no barrier.
#pragma once

#include "arithmetic.cuh"
#include "launch.cuh"
#include "words.cuh"

namespace ll {

struct Words {
  u64 of[FUSED_RANKS];
};

// Reduces the first `count` words, of which number `own` is this rank's.
OUTLINED u64 fold_words(Arithmetic how, Words words, u32 count, u32 own) {
  return with_any_type(how.data_type, [&](auto type) {
    using Folder = Fold<decltype(type), u64>;
    typename Folder::Stack stack;
    Folder fold(how, stack);
#pragma unroll 1
    for (u32 k = 0; k < count; k++) fold.add(words.of[k], k == own, true, k + 1 == count);
    return fold.result(true);
  });
}

// RANKS is the rank count rounded up, which keeps the unrolled code short for few ranks.
template <u32 RANKS>
struct Kernel {
  const Fused& p;
  const Launch& launch;

#define EACH_RANK _Pragma("unroll") for (u32 rank = 0; rank < RANKS; rank++)
#define EACH_WORD(bytes)                                                                \
  _Pragma("unroll 1") for (u32 at = (blockIdx.x * p.team_threads + threadIdx.x) * WORD; \
                           at < u32(bytes); at += gridDim.x * p.team_threads * WORD)

  INLINE bool reduces() const { return p.pattern >= ONE_SHOT; }

  INLINE char* inbox(u32 owner, u32 shot, u32 sender, u32 at) const {
    u32 slot = (launch.parity() * 2 + shot) * p.call.arithmetic.ranks + sender;
    return p.region + owner * p.rank_stride + (slot * p.slot_bytes + 2 * at);
  }

  INLINE void send() const {
    const Arithmetic& how = p.call.arithmetic;
    EACH_WORD(p.longest) {
      u64 words[RANKS];
      EACH_RANK if (covers(p.send[rank], at)) words[rank] = load_word(p.send[rank], at);
      if (launch.failed) return;
      if (how.op == PREMULSUM) {
        EACH_RANK if (covers(p.send[rank], at)) words[rank] = fold_words(how, {{words[rank]}}, 1, 0);
      }
      EACH_RANK if (covers(p.send[rank], at)) {
        if (rank != p.rank) Line::of(words[rank], launch.flag()).write(inbox(rank, 0, p.rank, at));
        else if (!reduces()) store_word(p.receive[rank], at, words[rank]);
      }
    }
  }

  // Polls the lines of the ranks in `senders`.
  INLINE bool gather(u32 shot, u32 senders, u32 at, Line (&lines)[RANKS]) const {
    return await(launch.state(), launch.signature(), [&] {
      EACH_RANK if (senders >> rank & 1) lines[rank] = Line::read(inbox(p.rank, shot, rank, at));
      EACH_RANK if (senders >> rank & 1 && lines[rank].has(launch.flag())) senders ^= 1 << rank;
      return senders ? __ffs(senders) - 1 : NOBODY;
    });
  }

  INLINE u64 combine(const u64 (&words)[RANKS]) const {
    const Arithmetic& how = p.call.arithmetic;
    // All words but a lone contributor's are zero.
    if (__popc(p.contributors) == 1) {
      u64 lone = 0;
      EACH_RANK lone |= words[rank];
      return lone;
    }
    if (only_adds(how, true)) {
      return with_common_type(how.data_type, [&](auto type) { return add_up<decltype(type)>(words, how.ranks, how.scale, ~0u); });
    }
    Words all{};
    EACH_RANK all.of[rank] = words[rank];
    return fold_words(how, all, how.ranks, p.rank);
  }

  INLINE bool reduce() const {
    bool contributes = p.contributors >> p.rank & 1;
    EACH_WORD((contributes ? p.send : p.receive)[p.rank].bytes) {
      u64 own = contributes ? load_word(p.send[p.rank], at) : 0;
      Line lines[RANKS] = {};
      if (!gather(0, p.contributors & ~(1 << p.rank), at, lines)) return false;
      u64 words[RANKS];
      EACH_RANK words[rank] = rank == p.rank ? own : lines[rank].payload();
      u64 result = combine(words);
      EACH_RANK if (p.receivers >> rank & 1) Line::of(result, launch.flag()).write(inbox(rank, 1, p.rank, at));
      if (p.receive[p.rank].data) store_word(p.receive[p.rank], at, result);
    }
    return true;
  }

  INLINE void collect() const {
    EACH_WORD(p.longest) {
      u32 senders = 0;
      EACH_RANK if (rank != p.rank && covers(p.receive[rank], at)) senders |= 1 << rank;
      Line lines[RANKS] = {};
      if (!senders || !gather(reduces(), senders, at, lines)) return;
      EACH_RANK if (senders >> rank & 1) store_word(p.receive[rank], at, lines[rank].payload());
    }
  }

  INLINE void run() const {
    send();
    if (launch.failed || (reduces() && !reduce())) return;
    if (p.pattern != ONE_SHOT) collect();
  }
};

}  // namespace ll

ENTRY(ccl_ll, Fused, LL_THREADS + WARP) {
  Launch launch(p.call);
  // The last warp only does the handshake, so that it delays no data.
  if (Launch::in_last_warp()) {
    launch.send_handshake();
    launch.check_handshakes();
  } else if (p.call.arithmetic.ranks <= 2) {
    ll::Kernel<2>{p, launch}.run();
  } else {
    ll::Kernel<FUSED_RANKS>{p, launch}.run();
  }
  launch.finish();
}
