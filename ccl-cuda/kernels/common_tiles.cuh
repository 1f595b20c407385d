// The tiles that training moves most: aligned copies, and aligned sums and averages of f32, bf16 and f16.
//
// Each has the same loads, arithmetic and stores as any other tile, but in one run of code. Jumps over
// the rare cases cost a large call up to a third of its time, probably in the instruction cache.
#pragma once

#include "reduce.cuh"

template <u32 ROWS, u32 SLOTS>
INLINE void store_in_each(const BufferRef* destinations, u32 count, Tile tile, const uint4 (&slots)[SLOTS]) {
#pragma unroll 1
  for (u32 k = 0; k < count; k++) store_rows<ROWS>(destinations[k], tile, slots);
}

// A sum is an average that scales nothing. `raw` has a bit for each slot to scale.
template <class T, u32 WIDTH>
INLINE void add_tile(const Operator& how, Move move, const BufferRef* refs, Tile tile, u32 raw) {
  Slots slots;
  load_rows<WIDTH, true>(refs, move.sources, tile, how.filler(), slots);
  Reducer<T, AVG>(how.arithmetic, {{}, WIDTH, raw}).template run<true>(slots);
  store_in_each<TILE_SLOTS / WIDTH>(refs + move.sources, move.destinations, tile, slots);
}

// Says whether the tile was such a one.
INLINE bool move_common_tile(const Operator& how, Move move, const BufferRef* refs, Tile tile) {
  // Half of the threads look at a slot's source, and half at a destination.
  u32 lane = opaque(threadIdx.x) % WARP, width = width_of(move.sources);
  u32 index = lane < TILE_SLOTS ? min(source_in(lane, width), move.sources - 1u) : move.sources + lane - TILE_SLOTS;
  BufferRef ref = refs[min(index, move.sources + move.destinations - 1u)];
  bool fits = (low_bits(ref.data) | tile.bytes) % VECTOR == 0 && move.sources <= TILE_SLOTS && move.destinations <= TILE_SLOTS;
  if (!__all_sync(~0u, fits)) return false;
  if (move.copies) {
    uint4 rows[TILE_ROWS];
    load_rows<2, true>(refs, 1, tile, {}, rows, refs[0].streamed);
    store_in_each<TILE_ROWS>(refs + 1, move.destinations, tile, rows);
    return true;
  }

  Type type = how.arithmetic.data_type;
  if (!only_adds(how.arithmetic, move.final) || (type != F32 && type != BF16 && type != F16)) return false;
  u32 raw = __ballot_sync(~0u, ref.raw);
  auto add = [&](auto type) INLINE_LAMBDA {
    using T = decltype(type);
    if (width == 2) add_tile<T, 2>(how, move, refs, tile, raw);
    else if (width == 4) add_tile<T, 4>(how, move, refs, tile, raw);
    else if (width == 8) add_tile<T, 8>(how, move, refs, tile, raw);
    else add_tile<T, TILE_SLOTS>(how, move, refs, tile, raw);
  };
  if (type == F32) add(Float{});
  else if (type == BF16) add(Bfloat{});
  else add(Half{});
  return true;
}
