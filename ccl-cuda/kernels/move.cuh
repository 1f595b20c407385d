// One warp copies or reduces one tile. Every type, operator and alignment has the same loads in flight.
#pragma once

#include "reduce.cuh"
#include "rows.cuh"

// Reduces or copies sources into destinations, which follow them in an array of BufferRef.
struct Move {
  u16 sources;
  u16 destinations;
  bool copies;
  bool final;
};

constexpr u32 TILE_ROWS = TILE_SLOTS / 2;

// The slots that each row takes.
INLINE u32 width_of(u32 sources) { return sources <= 2 ? 2 : sources <= 4 ? 4 : sources <= 8 ? 8 : TILE_SLOTS; }

// Fewer sources leave slots for more rows of each.
INLINE u32 tile_bytes(Move move) { return TILE_SLOTS * ROW >> __ffs(width_of(move.sources)) - 1; }

// `bytes` is at most a tile.
INLINE void copy_tile(const Move& move, const BufferRef* refs, u64 offset, u32 bytes) {
  uint4 rows[TILE_ROWS];
  load_rows<1>(refs, 1, {offset, bytes}, {}, rows);
  realign_rows(refs, 1, 1, {offset, bytes}, rows);
  store_rows<TILE_ROWS>(refs + 1, move.destinations, {offset, bytes}, rows);
}

// Loads `count` sources for a reduction of `width`. Gives a bit for each slot that is raw.
INLINE u32 load_sources(const Arithmetic& how, const BufferRef* sources, u32 count, u32 width, Tile tile, Slots& slots) {
  u64 word = count < width ? identity(how) : 0;
  uint4 filler{u32(word), u32(word >> 32), u32(word), u32(word >> 32)};
  if (width == 2) load_rows<2>(sources, count, tile, filler, slots);
  else if (width == 4) load_rows<4>(sources, count, tile, filler, slots);
  else if (width == 8) load_rows<8>(sources, count, tile, filler, slots);
  else load_rows<TILE_SLOTS>(sources, count, tile, filler, slots);
  realign_rows(sources, count, width, tile, slots);
  if (how.op != AVG && how.op != PREMULSUM) return 0;

  u32 source = threadIdx.x & width - 1;
  u32 marked = __ballot_sync(~0u, source < count && (how.op == AVG ? sources[source].raw : sources[source].own));
  if (how.op == AVG) return marked;
#pragma unroll
  for (u32 k = 0; k < TILE_SLOTS; k++) {
    if (marked >> k & 1) slots[k] = premultiply(how, slots[k]);
  }
  return 0;
}

// More sources than slots are reduced a slotful at a time. Those results are subtrees, which the
// same code then joins in pairs.
template <u32 MOST_SOURCES>
INLINE void reduce_tile(const Arithmetic& how, const Move& move, const BufferRef* refs, Tile tile) {
  // Kernels stay within the driver's default stack of 1 KiB, since growing it waits for the device.
  constexpr u32 LEVELS = MOST_SOURCES <= 7 * TILE_SLOTS ? 2 : 4;
  static_assert(MOST_SOURCES <= ((2 << LEVELS) - 1) * TILE_SLOTS);
  Slots slots;
  uint4 subtrees[LEVELS][WIDE_VECTORS];
  auto is_wide = [&] { return move.sources > TILE_SLOTS && is_narrow_float(how.data_type); };
  // The sets of sources so far, and the subtrees on the stack.
#pragma unroll 1
  for (u32 sets = 0, depth = 0;;) {
    Reduction reduction{how.data_type, 2};
    if (sets * TILE_SLOTS >= move.sources || depth >= max(__popc(sets), 1)) {
      depth--;
      if (is_wide()) reduction.type = F32;
#pragma unroll
      for (u32 i = WIDE_VECTORS; i--;) slots[2 * i + 1] = slots[i], slots[2 * i] = subtrees[depth][i];
#pragma unroll
      for (u32 k = 2 * WIDE_VECTORS; k < TILE_SLOTS; k++) slots[k] = {};
    } else {
#pragma unroll
      for (u32 i = 0; i < WIDE_VECTORS; i++) {
        if (sets) subtrees[depth][i] = slots[i];
      }
      depth += sets > 0;
      u32 first = sets++ * TILE_SLOTS;
      reduction.width = width_of(move.sources);
      reduction.raw = load_sources(how, refs + first, min(move.sources - first, TILE_SLOTS), reduction.width, tile, slots);
      reduction.stays_wide = is_wide();
    }
    reduction.final = move.final && sets * TILE_SLOTS >= move.sources && !depth;
    reduce_slots(how, reduction, slots);
    if (sets * TILE_SLOTS >= move.sources && !depth) break;
  }
  if (is_wide()) slots[0] = narrow_vector(how.data_type, slots[0], slots[1], slots[2], slots[3]);
  if (divides(how, move.final)) divide_slots(how, (tile.bytes + ROW - 1) / ROW, slots);
  store_rows<TILE_ROWS>(refs + move.sources, move.destinations, tile, slots);
}

// A destination may equal a source.
template <u32 MOST_SOURCES>
INLINE void move_tile(const Arithmetic& how, const Move& move, const BufferRef* refs, u64 offset, u32 bytes) {
  if (move.copies) copy_tile(move, refs, offset, bytes);
  else reduce_tile<MOST_SOURCES>(how, move, refs, {offset, bytes});
}
