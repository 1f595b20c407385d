// One thread copies or reduces eight bytes, between plain memory and LL lines.
#pragma once

#include "move.cuh"
#include "wait.cuh"
#include "words.cuh"

// `bytes` is where plain memory ends. Lines go on to the end of the piece.
template <class PeerOf>
struct WordMover {
  State* state;
  const Signature& signature;
  const BufferRef* refs;
  u32 bytes;
  // The rank behind each source.
  PeerOf peer_of;

  INLINE bool read(u32 source, u32 at, u64& word) const {
    BufferRef from = refs[source];
    if (!from.flag) return word = at < bytes ? load_word({from.data, bytes}, at) : 0, true;
    Line line;
    bool ok = await(state, signature, [&] { return (line = Line::read(from.data + 2 * at)).has(from.flag) ? NOBODY : peer_of(source); });
    return word = line.payload(), ok;
  }

  // All sources are polled together.
  template <u32 WIDTH>
  INLINE bool add(const Arithmetic& how, u32 sources, u32 at, u64& sum) const {
    u64 words[WIDTH] = {};
    u32 missing = 0, raw = 0;
#pragma unroll
    for (u32 k = 0; k < WIDTH; k++) {
      if (k >= sources) break;
      BufferRef from = refs[k];
      raw |= u32(from.raw) << k;
      if (from.flag) missing |= 1 << k;
      else if (at < bytes) words[k] = load_word({from.data, bytes}, at);
    }
    bool ok = await(state, signature, [&] {
      Line lines[WIDTH] = {};
#pragma unroll
      for (u32 k = 0; k < WIDTH; k++) {
        if (missing >> k & 1) lines[k] = Line::read(refs[k].data + 2 * at);
      }
#pragma unroll
      for (u32 k = 0; k < WIDTH; k++) {
        if (missing >> k & 1 && lines[k].has(refs[k].flag)) words[k] = lines[k].payload(), missing ^= 1 << k;
      }
      return missing ? peer_of(__ffs(missing) - 1) : NOBODY;
    });
    sum = with_common_type(how.data_type, [&](auto type) { return add_up<decltype(type)>(words, sources, scale_of(how), raw); });
    return ok;
  }

  INLINE bool fold(const Arithmetic& how, Move move, u32 at, u64& result) const {
    Fold fold;
    u32 raw = 0;
#pragma unroll 1
    for (u32 k = 0; k < move.sources; k++) {
      u64 word;
      if (!read(k, at, word)) return false;
      u32 held = k % Fold::WIDTH;
      fold.words[held] = how.op == PREMULSUM && refs[k].own ? premultiply(how, word) : word;
      raw = raw & (1 << held) - 1 | u32(refs[k].raw) << held;
      if (held + 1 == Fold::WIDTH || k + 1 == move.sources) result = fold.add(how, k - held, held + 1, move.sources, raw, move.final);
    }
    return true;
  }

  INLINE bool move(const Arithmetic& how, Move move, u32 at) const {
    u64 word;
    bool ok = move.copies                                              ? read(0, at, word)
              : !only_adds(how, move.final) || move.sources > LL_WIDTH ? fold(how, move, at, word)
              : move.sources <= 2                                      ? add<2>(how, move.sources, at, word)
                                                                       : add<LL_WIDTH>(how, move.sources, at, word);
    if (!ok) return false;
#pragma unroll 1
    for (u32 k = move.sources; k < move.sources + move.destinations; k++) {
      BufferRef to = refs[k];
      if (to.flag) Line::of(word, to.flag).write(to.data + 2 * at);
      else if (at < bytes) store_word({to.data, bytes}, at, word);
    }
    return true;
  }
};

template <class PeerOf>
INLINE WordMover<PeerOf> word_mover(State* state, const Signature& signature, const BufferRef* refs, u32 bytes, PeerOf peer_of) {
  return {state, signature, refs, bytes, peer_of};
}
