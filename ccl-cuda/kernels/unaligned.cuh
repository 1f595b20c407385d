// One warp loads and stores rows that do not start or end with a vector.
//
// Memory is still reached in aligned vectors, and shuffles move the bytes into place. Nothing past
// a tile's end is read, and nothing outside it is written.
#pragma once

#include "rows.cuh"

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

// The row that starts at byte `first` of `row`. The first thread's `after` follows `row`.
INLINE uint4 shift_row(uint4 row, uint4 after, u32 first) {
  u32 lane = threadIdx.x % WARP;
  return shift_bytes(row, shuffle(lane ? row : after, (lane + 1) % WARP), first);
}

// Completes what `load_rows` has loaded. Each of the first threads works out where one slot's row is.
template <u32 SLOTS>
INLINE void realign_rows(const BufferRef* sources, u32 count, u32 width, Tile tile, uint4 (&slots)[SLOTS]) {
  u32 lane = opaque(threadIdx.x) % WARP, rows = TILE_SLOTS >> __ffs(width) - 1, source = source_in(lane, width), row = lane & rows - 1;
  u32 bytes = lane < SLOTS && source < count ? tile.row_bytes(row) : 0;
  const char* at = sources[bytes ? source : 0].data + tile.offset + row * ROW;
  u32 shift = bytes ? low_bits(at) % VECTOR : 0, end = shift + bytes;
  // What follows the row's whole vectors, unless the next slot starts with that.
  u32 rest_bytes = row + 1 < rows && shift + tile.row_bytes(row + 1) >= VECTOR ? 0 : end % VECTOR;
  uint4 rest = load_prefix(at - shift + end / VECTOR * VECTOR, rest_bytes);
  u32 with_rest = __ballot_sync(~0u, rest_bytes), shifted = __ballot_sync(~0u, shift);
#pragma unroll
  for (u32 k = 0; k < SLOTS; k++) {
    uint4 after = slots[(k + 1) % SLOTS];
    if (with_rest >> k & 1) {
      after = shuffle(rest, k);
      if (lane == __shfl_sync(~0u, end / VECTOR, k)) slots[k] = after;
    }
    if (shifted >> k & 1) slots[k] = shift_row(slots[k], after, __shfl_sync(~0u, shift, k));
  }
}

// Half of the warp stores a byte each before the aligned vectors, and half a byte after them.
OUTLINED void store_edges(char* at, u32 bytes, u32 head_bytes, uint4 head, uint4 tail) {
  u32 lane = threadIdx.x % WARP, whole = (bytes - head_bytes) / VECTOR;
  head = shuffle(head, 0), tail = shuffle(tail, whole % WARP);
  u32 byte = lane < VECTOR ? lane : head_bytes + whole * VECTOR + lane - VECTOR;
  u8 value = u8(shift_bytes(lane < VECTOR ? head : tail, {}, lane % VECTOR).x);
  if (byte < (lane < VECTOR ? head_bytes : bytes)) store(at + byte, value);
}

// As `store_rows`.
template <u32 SLOTS>
INLINE void store_unaligned_rows(char* at, u32 bytes, const uint4 (&slots)[SLOTS]) {
  u32 start = start_of_column(), head_bytes = min(-low_bits(at) % VECTOR, bytes), left = bytes - head_bytes;
  uint4 last{};
#pragma unroll
  for (u32 row = 0; row < TILE_ROWS; row++) {
    // Without a branch for each row, their shuffles overlap.
    if (row == 2 && left <= 2 * ROW) break;
    uint4 shifted = shift_row(slots[row], slots[(row + 1) % TILE_ROWS], head_bytes);
    if (start + row * ROW + VECTOR <= left) store_vector(at + head_bytes + start + row * ROW, shifted, true);
    if (row * ROW < left) last = shifted;
  }
  store_edges(at, bytes, head_bytes, slots[0], last);
}
