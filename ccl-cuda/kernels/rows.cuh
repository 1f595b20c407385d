// One warp loads and stores aligned rows of bytes, with a vector of each row in each thread.
#pragma once

#include "memory.cuh"

// A source or a destination, in shared memory.
struct alignas(16) BufferRef {
  char* data;
  // Whether it is a caller's buffer, which passes through the cache once.
  bool streamed;
  bool own;
  bool raw;
  // If it is LL lines, their flag. The Simple kernel keeps an offset here.
  u32 flag;
};
static_assert(sizeof(BufferRef) == BUFFER_REF_BYTES);

constexpr u32 VECTOR = sizeof(uint4);
constexpr u32 ROW = WARP * VECTOR;
static_assert(ROW == ROW_BYTES);

// The same bytes of each operand. They are not empty.
struct Tile {
  u64 offset;
  u32 bytes;

  INLINE u32 row_bytes(u32 row) const { return row * ROW < bytes ? min(bytes - row * ROW, ROW) : 0; }
};

// The vectors that a thread has in flight. Half as many threads with twice as many each measured
// a tenth faster than the reverse.
constexpr u32 TILE_SLOTS = 16;
constexpr u32 TILE_ROWS = TILE_SLOTS / 2;

using Slots = uint4[TILE_SLOTS];

// A source's rows are in consecutive slots. The first has the bits of the source's number in reverse,
// so for any number of sources, a level of the pairwise tree combines two halves. It is its own inverse.
INLINE constexpr u32 first_slot(u32 source) { return (source & 1) << 3 | (source & 2) << 1 | (source & 4) >> 1 | (source & 8) >> 3; }

// `width` is the sources that the slots have room for: 2, 4, 8 or 16.
INLINE u32 source_in(u32 slot, u32 width) { return first_slot(slot) & width - 1; }

// Reduces or copies sources into destinations, which follow them in an array of BufferRef.
struct Move {
  u16 sources;
  u16 destinations;
  bool copies;
  bool final;
};

// The slots that each row takes.
INLINE u32 width_of(u32 sources) { return sources <= 2 ? 2 : sources <= 4 ? 4 : sources <= 8 ? 8 : TILE_SLOTS; }

// Fewer sources leave slots for more rows of each.
INLINE u32 tile_bytes(Move move) { return TILE_SLOTS * ROW >> __ffs(width_of(move.sources)) - 1; }

INLINE u32 start_of_column() { return opaque(threadIdx.x) % WARP * VECTOR; }

// The slots of missing sources get `filler`. All loads are in flight before the first is used. A cache
// policy for each source would stall them. Unless the rows are ALIGNED, this loads the whole vectors
// from the one in which each starts.
template <u32 WIDTH, bool ALIGNED, u32 SLOTS>
INLINE void load_rows(const BufferRef* sources, u32 count, Tile tile, uint4 filler, uint4 (&slots)[SLOTS], bool streamed = true) {
  constexpr u32 ROWS = TILE_SLOTS / WIDTH, SOURCES = SLOTS / ROWS;
  u32 start = start_of_column();
  const char* columns[SOURCES];
#pragma unroll
  for (u32 k = 0; k < SOURCES; k++) columns[k] = sources[min(k, count - 1)].data;
#pragma unroll
  for (u32 k = 0; k < SOURCES; k++) {
    u32 shift = ALIGNED ? 0 : low_bits(columns[k]) % VECTOR;
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) {
      bool is_needed = k < count && start + row * ROW + VECTOR <= shift + tile.bytes;
      slots[first_slot(k) + row] = load_vector(columns[k] - shift + (tile.offset + start) + row * ROW, streamed, is_needed, filler);
    }
  }
}

template <bool ALIGNED>
INLINE void load_rows(const BufferRef* sources, u32 count, u32 width, Tile tile, uint4 filler, Slots& slots) {
  if (width == 2) load_rows<2, ALIGNED>(sources, count, tile, filler, slots);
  else if (width == 4) load_rows<4, ALIGNED>(sources, count, tile, filler, slots);
  else if (width == 8) load_rows<8, ALIGNED>(sources, count, tile, filler, slots);
  else load_rows<TILE_SLOTS, ALIGNED>(sources, count, tile, filler, slots);
}

// Stores the tile, which is in the first ROWS slots or fewer.
template <u32 ROWS, u32 SLOTS>
INLINE void store_rows(BufferRef to, Tile tile, const uint4 (&slots)[SLOTS]) {
  u32 start = start_of_column();
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    if (start + row * ROW < tile.bytes) store_vector(to.data + (tile.offset + start) + row * ROW, slots[row], to.streamed);
  }
}
