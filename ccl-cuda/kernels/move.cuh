// One warp copies or reduces any tile. Every type, operator and alignment has the same loads in flight.
#pragma once

#include "common_tiles.cuh"
#include "unaligned.cuh"

// Stores the tile, which is in the first slots, in each destination.
template <u32 SLOTS>
INLINE void store_tile(const BufferRef* destinations, u32 count, Tile tile, const uint4 (&slots)[SLOTS]) {
#pragma unroll 1
  for (u32 k = 0; k < count; k++) {
    BufferRef to = destinations[k];
    if ((low_bits(to.data) | tile.bytes) % VECTOR) store_unaligned_rows(to.data + tile.offset, tile.bytes, slots);
    else store_rows<TILE_ROWS>(to, tile, slots);
  }
}

// Loads one source, lets `change` have the rows, and stores them. The tile has at most TILE_ROWS.
template <class Change>
INLINE void pass_tile(const BufferRef* refs, u32 destinations, Tile tile, Change change) {
  uint4 rows[TILE_ROWS];
  BufferRef from = refs[0];
  if ((low_bits(from.data) | tile.bytes) % VECTOR) load_rows<2, false>(&from, 1, tile, {}, rows), realign_rows(refs, 1, 2, tile, rows);
  else load_rows<2, true>(&from, 1, tile, {}, rows, from.streamed);
  change(rows);
  store_tile(refs + 1, destinations, tile, rows);
}

INLINE void copy_tile(const Move& move, const BufferRef* refs, u64 offset, u32 bytes) {
  pass_tile(refs, move.destinations, {offset, bytes}, [](auto&) {});
}

// A move and its arithmetic, in two registers. Read from shared memory, each field would wait behind
// other warps' stores. Each use unpacks them afresh, or all that follows from them would take registers.
class PackedMove {
  const Operator& shared;
  u32 counts, kinds;

 public:
  INLINE PackedMove(const Operator& how, const Move& move)
      : shared(how), counts(opaque(move.sources | move.destinations << 16)),
        kinds(opaque(how.arithmetic.data_type | how.arithmetic.op << 8 | move.copies << 16 | move.final << 24)) {}

  INLINE Move move() const {
    u32 both = opaque(counts), flags = opaque(kinds);
    return {u16(both), u16(both >> 16), bool(flags & 1 << 16), bool(flags & 1 << 24)};
  }

  INLINE Arithmetic how() const {
    u32 flags = opaque(kinds);
    const Arithmetic& rest = shared.arithmetic;
    return {rest.scalar, rest.ranks, Type(u8(flags)), Op(u8(flags >> 8)), rest.scalar_is_address};
  }

  INLINE uint4 filler() const { return shared.filler(); }

  // Whether sums of some sources stay wide, to be joined later.
  INLINE bool is_wide() const { return move().sources > TILE_SLOTS && is_narrow_float(how().data_type); }
};

// Loads `count` sources for a reduction of `width`. For an average, gives a bit for each slot that is raw.
INLINE u32 load_sources(const PackedMove& packed, const BufferRef* sources, u32 count, u32 width, Tile tile, Slots& slots) {
  u32 source = source_in(opaque(threadIdx.x), width);
  BufferRef ref = sources[min(source, count - 1)];
  u32 marked = __ballot_sync(~0u, source < count && (packed.how().op == PREMULSUM ? ref.own : ref.raw));
  uint4 filler = packed.filler();
  if (__all_sync(~0u, (low_bits(ref.data) | tile.bytes) % VECTOR == 0)) load_rows<true>(sources, count, width, tile, filler, slots);
  else load_rows<false>(sources, count, width, tile, filler, slots), realign_rows(sources, count, width, tile, slots);
  if (packed.how().op == PREMULSUM) premultiply_slots(packed.how(), marked, slots);
  return marked;
}

// More sources than slots are reduced a slotful at a time. Those results are subtrees, which the
// same code then joins in pairs.
template <u32 MOST_SOURCES>
INLINE void reduce_tile(const PackedMove& packed, const BufferRef* refs, Tile tile) {
  // Kernels stay within the driver's default stack of 1 KiB, since growing it waits for the device.
  constexpr u32 LEVELS = MOST_SOURCES <= 7 * TILE_SLOTS ? 2 : 4;
  static_assert(MOST_SOURCES <= ((2 << LEVELS) - 1) * TILE_SLOTS);
  Slots slots = {};
  uint4 subtrees[LEVELS][WIDE_VECTORS];
  // The sets of sources so far, and the subtrees on the stack.
#pragma unroll 1
  for (u32 sets = 0, depth = 0;;) {
    u32 sources = packed.move().sources, width = 2, raw = 0;
    bool joins = sets * TILE_SLOTS >= sources || depth >= max(__popc(sets), 1);
    if (joins) {
      depth--;
#pragma unroll
      for (u32 i = 0; i < TILE_ROWS; i++) {
        slots[TILE_ROWS + i] = i < WIDE_VECTORS ? slots[i] : uint4{};
        slots[i] = i < WIDE_VECTORS ? subtrees[depth][i] : uint4{};
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < WIDE_VECTORS; i++) {
        if (sets) subtrees[depth][i] = slots[i];
      }
      depth += sets > 0, width = width_of(sources);
      u32 first = sets++ * TILE_SLOTS;
      raw = load_sources(packed, refs + first, min(sources - first, TILE_SLOTS), width, {tile.offset, opaque(tile.bytes)}, slots);
    }
    bool is_last = sets * TILE_SLOTS >= packed.move().sources && !depth, is_wide = packed.is_wide();
    Arithmetic how = packed.how();
    reduce_slots(how, {joins && is_wide ? F32 : how.data_type, width, raw, is_last && packed.move().final, is_wide && !joins}, slots);
    if (opaque(sets) * TILE_SLOTS >= packed.move().sources && !depth) break;
  }
  if (packed.is_wide()) slots[0] = narrow_vector(packed.how().data_type, slots[0], slots[1], slots[2], slots[3]);
  if (packed.how().op == AVG && divides(packed.how(), packed.move().final)) divide_slots(packed.how(), (tile.bytes + ROW - 1) / ROW, slots);
  Move move = packed.move();
  store_tile(refs + move.sources, move.destinations, tile, slots);
}

// A destination may equal a source. `offset` is a multiple of VECTOR, and `bytes` at most a tile.
template <u32 MOST_SOURCES>
INLINE void move_tile(const Operator& how, const Move& move, const BufferRef* refs, u64 offset, u32 bytes) {
  if (move_common_tile(how, move, refs, {offset, bytes})) return;
  PackedMove packed(how, move);
  if (!packed.move().copies && (packed.move().sources > 1 || packed.how().op != PREMULSUM)) {
    return reduce_tile<MOST_SOURCES>(packed, refs, {offset, bytes});
  }
  pass_tile(refs, packed.move().destinations, {offset, bytes}, [&](auto& rows) {
    if (!packed.move().copies) premultiply_slots(packed.how(), ~0u, rows);
  });
}
