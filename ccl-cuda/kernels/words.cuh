// Eight bytes of a caller's buffer, at any alignment and perhaps cut short by its end.
#pragma once

#include "memory.cuh"

constexpr u32 WORD = 8;

// A short word's last byte is loaded again, since a branch would make each load wait for the one before.
OUTLINED u64 load_bytes(const char* from, u32 bytes) {
  u32 last = min(bytes, WORD) - 1;
  u64 word = 0;
#pragma unroll
  for (u32 i = 0; i < WORD; i++) word |= u64(load<u8>(from + min(i, last))) << 8 * i;
  return word & ~0ull >> 8 * (WORD - 1 - last);
}

OUTLINED void store_bytes(char* to, u32 bytes, u64 word) {
#pragma unroll
  for (u32 i = 0; i < WORD; i++) {
    if (i < bytes) store(to + i, u8(word >> 8 * i));
  }
}

INLINE bool covers(const Span& span, u32 at) { return at < u32(span.bytes); }

INLINE bool is_whole_word(const Span& span, u32 at) {
  return low_bits(span.data) % WORD == 0 && at + WORD <= u32(span.bytes);
}

INLINE u64 load_word(const Span& span, u32 at) {
  if (is_whole_word(span, at)) return load<u64>(span.data + at);
  return load_bytes(span.data + at, u32(span.bytes) - at);
}

INLINE void store_word(const Span& span, u32 at, u64 word) {
  if (is_whole_word(span, at)) store(span.data + at, word);
  else store_bytes(span.data + at, u32(span.bytes) - at, word);
}
