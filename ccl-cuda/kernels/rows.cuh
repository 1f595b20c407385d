// One warp loads and stores rows of bytes at any alignment, with a vector of each row in each thread.
//
// Memory is always reached in aligned vectors, and shuffles move the bytes into place. Nothing past
// a row's end is read, and nothing outside it is written.
#pragma once

#include "memory.cuh"

// A source or a destination, in shared memory. Null destinations are skipped.
struct alignas(16) BufferRef {
  char* data;
  // Whether it is a caller's buffer, which passes through the cache once.
  bool streamed;
  bool own;
  bool raw;
  // If it is LL lines, their flag.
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

// The sixteen bytes from byte `first` on, where `high` follows `low`.
INLINE uint4 shift_bytes(uint4 low, uint4 high, u32 first) {
  u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (u32 i = 0; i < 6; i++) words[i] = first & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (u32 i = 0; i < 5; i++) words[i] = first & 4 ? words[i + 1] : words[i];
  auto word = [&](u32 i) { return __funnelshift_r(words[i], words[i + 1], first % 4 * 8); };
  return {word(0), word(1), word(2), word(3)};
}

// The first `bytes`, fewer than all, of an aligned vector.
INLINE uint4 load_prefix(const char* at, u32 bytes) {
  u64 eight = bytes & 8 ? load<u64>(at) : 0;
  u32 four = bytes & 4 ? load<u32>(at + (bytes & 8)) : 0;
  u32 two = bytes & 2 ? load<u16>(at + (bytes & 12)) : 0;
  u32 one = bytes & 1 ? load<u8>(at + (bytes & 14)) : 0;
  u32 last = two | one << (bytes & 2) * 8, x = bytes & 4 ? four : last;
  return bytes & 8 ? uint4{u32(eight), u32(eight >> 32), x, last} : uint4{x, last};
}

// Loads the whole aligned vectors of `count` sources. Slot `row * WIDTH + source` gets each row,
// and the slots of missing sources get `filler`. All loads are in flight before the first is used.
template <u32 WIDTH, u32 SLOTS>
INLINE void load_rows(const BufferRef* sources, u32 count, Tile tile, uint4 filler, uint4 (&slots)[SLOTS]) {
  u32 start = opaque(threadIdx.x) % WARP * VECTOR;
#pragma unroll
  for (u32 k = 0; k < WIDTH; k++) {
    BufferRef from = sources[k < count ? k : 0];
    const char* at = from.data + tile.offset;
    u32 shift = low_bits(at) % VECTOR;
    int left = k < count ? shift + tile.bytes - start : 0;
#pragma unroll
    for (u32 row = 0; row < SLOTS / WIDTH; row++) {
      slots[row * WIDTH + k] = load_vector(at - shift + start + row * ROW, from.streamed, left >= int(row * ROW + VECTOR), filler);
    }
  }
}

// Thread `slot` has what follows the row's whole vectors, and says where the row starts and ends.
OUTLINED uint4 realign_row(uint4 loaded, uint4 rest, u32 shift_and_end, u32 slot) {
  u32 lane = threadIdx.x % WARP;
  rest = shuffle(rest, slot);
  shift_and_end = __shfl_sync(~0u, shift_and_end, slot);
  if (lane == shift_and_end / VECTOR / VECTOR) loaded = rest;
  uint4 next = shuffle(loaded, (lane + 1) % WARP);
  return shift_bytes(loaded, lane == WARP - 1 ? rest : next, shift_and_end % VECTOR);
}

// Completes the rows of `load_rows` that do not start and end with a vector. `width` is a power of two.
template <u32 SLOTS>
INLINE void realign_rows(const BufferRef* sources, u32 count, u32 width, Tile tile, uint4 (&slots)[SLOTS]) {
  u32 slot = opaque(threadIdx.x) % WARP, source = slot & width - 1, row = slot >> __ffs(width) - 1;
  u32 bytes = source < count && slot < SLOTS ? tile.row_bytes(row) : 0;
  const char* at = sources[bytes ? source : 0].data + tile.offset + row * ROW;
  u32 shift = bytes ? low_bits(at) % VECTOR : 0, end = shift + bytes;
  u32 ragged = __ballot_sync(~0u, shift || end % VECTOR);
  if (!ragged) return;
  uint4 rest = load_prefix(at - shift + end / VECTOR * VECTOR, end % VECTOR);
#pragma unroll
  for (u32 k = 0; k < SLOTS; k++) {
    if (ragged >> k & 1) slots[k] = realign_row(slots[k], rest, end * VECTOR + shift, k);
  }
}

// Half of the warp also stores a byte each before the aligned vectors, and half a byte after them.
OUTLINED void store_ragged_row(char* at, uint4 value, u32 bytes, bool streamed) {
  u32 lane = threadIdx.x % WARP, head = min(-low_bits(at) % VECTOR, bytes), whole = (bytes - head) / VECTOR;
  uint4 aligned = shift_bytes(value, shuffle(value, (lane + 1) % WARP), head);
  if (lane < whole) store_vector(at + head + lane * VECTOR, aligned, streamed);
  u32 byte = lane < VECTOR ? lane : head + whole * VECTOR + lane - VECTOR;
  uint4 holder = shuffle(value, byte / VECTOR % WARP);
  if (byte < (lane < VECTOR ? head : bytes)) store(at + byte, u8(shift_bytes(holder, {}, byte % VECTOR).x));
}

// Stores the tile, which is in the first ROWS slots or fewer, in each destination.
template <u32 ROWS, u32 SLOTS>
INLINE void store_rows(const BufferRef* destinations, u32 count, Tile tile, const uint4 (&slots)[SLOTS]) {
  u32 start = opaque(threadIdx.x) % WARP * VECTOR;
#pragma unroll 1
  for (u32 k = 0; k < count; k++) {
    BufferRef to = destinations[k];
    if (!to.data) continue;
    char* at = to.data + tile.offset;
    if ((low_bits(at) | tile.bytes) % VECTOR == 0) {
#pragma unroll
      for (u32 row = 0; row < ROWS; row++) {
        if (start + row * ROW >= tile.bytes) break;
        store_vector(at + start + row * ROW, slots[row], to.streamed);
      }
    } else {
#pragma unroll
      for (u32 row = 0; row < ROWS; row++) {
        if (row * ROW < tile.bytes) store_ragged_row(at + row * ROW, slots[row], tile.row_bytes(row), to.streamed);
      }
    }
  }
}
