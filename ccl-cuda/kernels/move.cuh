// One warp copies or reduces one tile. All of a tile's loads are in flight before the first is used.
#pragma once

#include "arithmetic.cuh"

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

// Reduces or copies sources into destinations, which follow them in an array of BufferRef.
struct Move {
  u16 sources;
  u16 destinations;
  bool copies;
  bool final;
};

constexpr u32 VECTOR = sizeof(uint4);
constexpr u32 ROW = WARP * VECTOR;
// Half as many threads with twice as many loads each measured a tenth faster than the reverse.
constexpr u32 COPY_ROWS = 8;
constexpr u32 SUM_LOADS = 16;

// Fewer sources leave registers for more rows of each.
INLINE u32 tile_bytes(Move move) {
  if (move.copies) return COPY_ROWS * ROW;
  return (move.sources <= 2 ? SUM_LOADS / 2 : move.sources <= 4 ? SUM_LOADS / 4 : SUM_LOADS / 8) * ROW;
}

// The part of a tile that one thread handles: a vector in each row, up to the end.
struct Column {
  u64 tile;
  u32 start;
  u32 end;

  // The tile has at least one vector.
  INLINE Column(u64 tile, u32 bytes) : tile(tile), start(opaque(threadIdx.x) % WARP * VECTOR), end(bytes) {}

  INLINE bool has(u32 row) const { return start + row * ROW < end; }

  // A load that is not needed reads the tile's first vector. If it were skipped, the compiler would
  // keep its registers alive through the whole kernel.
  INLINE uint4 load(const BufferRef& from, u32 row, bool needed = true) const {
    return load_vector(from.data + tile + (needed && has(row) ? start + row * ROW : 0), from.streamed);
  }
};

template <u32 ROWS>
INLINE void store_rows(const BufferRef* to, u32 count, Column column, const uint4 (&rows)[ROWS]) {
#pragma unroll 1
  for (u32 k = 0; k < count; k++) {
    BufferRef ref = to[k];
    if (!ref.data) continue;
    char* at = ref.data + column.tile + column.start;
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) {
      if (!column.has(row)) break;
      store_vector(at + row * ROW, rows[row], ref.streamed);
    }
  }
}

INLINE void copy_rows(Move move, const BufferRef* refs, Column column) {
  BufferRef from = refs[0];
  uint4 rows[COPY_ROWS];
#pragma unroll
  for (u32 row = 0; row < COPY_ROWS; row++) rows[row] = column.load(from, row);
  store_rows(refs + 1, move.destinations, column, rows);
}

// For more than WIDTH / 2 sources, or for one. In a FUSED kernel all of them are raw.
template <u32 WIDTH, bool FUSED>
INLINE void add_tile(const Arithmetic& how, Move move, const BufferRef* refs, Column column) {
  constexpr u32 ROWS = SUM_LOADS / WIDTH;
  uint4 units[ROWS][WIDTH], sums[ROWS];
  u32 raw = FUSED ? ~0u : 0;
  auto load = [&] {
#pragma unroll
    for (u32 k = 0; k < WIDTH; k++) {
      bool needed = (WIDTH > 2 && k <= WIDTH / 2) || k < move.sources;
      BufferRef from = refs[needed ? k : 0];
      raw |= u32(from.raw) << k;
#pragma unroll
      for (u32 row = 0; row < ROWS; row++) units[row][k] = column.load(from, row, needed);
    }
  };
  // Short of registers, the compiler would put some loads after the first additions. It cannot if
  // they come before the branch on the type, but where registers suffice that measured slower.
  if (!FUSED) load();
  with_common_type(how.data_type, [&](auto type) {
    if (FUSED) load();
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) sums[row] = add_up<decltype(type)>(units[row], move.sources, how.scale, raw);
  });
  store_rows(refs + move.sources, move.destinations, column, sums);
}

// The rare paths are kept out of line, so that the common ones have the registers to themselves.

// Returns where the last whole unit ends.
template <class Unit>
OUTLINED u32 copy_narrow(const BufferRef* refs, u32 destinations, u64 offset, u32 done, u32 bytes) {
  constexpr u32 DEPTH = 8, STRIDE = WARP * sizeof(Unit);
  u32 end = bytes / sizeof(Unit) * sizeof(Unit);
#pragma unroll 1
  for (u32 at = done + threadIdx.x % WARP * sizeof(Unit); at < end; at += DEPTH * STRIDE) {
    Unit units[DEPTH];
#pragma unroll
    for (u32 i = 0; i < DEPTH; i++) {
      units[i] = load<Unit>(refs[0].data + offset + (at + i * STRIDE < end ? at + i * STRIDE : at));
    }
#pragma unroll 1
    for (u32 k = 1; k <= destinations; k++) {
      char* to = refs[k].data;
#pragma unroll
      for (u32 i = 0; i < DEPTH; i++) {
        if (to && at + i * STRIDE < end) store(to + offset + at + i * STRIDE, units[i]);
      }
    }
  }
  return end;
}

template <class T>
OUTLINED void fold_rows(const Arithmetic& arithmetic, Move move, const BufferRef* refs, u64 offset, u32 done, u32 bytes) {
  Arithmetic how = arithmetic;
  using Unit = uint4;
  using Bits = typename T::Bits;
  typename Fold<T, Unit>::Stack stack;
#pragma unroll 1
  for (u32 at = done + threadIdx.x % WARP * VECTOR; at < bytes; at += ROW) {
    auto is_vector = [&](const char* data) { return low_bits(data) % VECTOR == 0 && at + VECTOR <= bytes; };
    Fold<T, Unit> fold(how, stack);
    Elements<T, Unit> ahead;
    // Each source is loaded while the one before it is added.
#pragma unroll 1
    for (u32 k = 0; k <= move.sources; k++) {
      Unit unit = ahead.unit();
      ahead = {};
      if (k < move.sources) {
        const char* from = refs[k].data + offset + at;
        if (is_vector(from)) ahead = Elements<T, Unit>(load_vector(from, refs[k].streamed));
        else EACH_ELEMENT ahead.set(i, load<Bits>(from + (at + i * sizeof(Bits) < bytes ? i * sizeof(Bits) : 0)));
      }
      if (k > 0) fold.add(unit, refs[k - 1].own, refs[k - 1].raw, k == move.sources);
    }
    Elements<T, Unit> result(fold.result(move.final));
#pragma unroll 1
    for (u32 k = move.sources; k < move.sources + move.destinations; k++) {
      if (!refs[k].data) continue;
      char* to = refs[k].data + offset + at;
      if (is_vector(to)) store_vector(to, result.unit(), refs[k].streamed);
      else EACH_ELEMENT if (at + i * sizeof(Bits) < bytes) store(to + i * sizeof(Bits), result.get(i));
    }
  }
}

// The largest of 1, 2, 4 and 16 that divides every address.
INLINE u32 alignment_of(Move move, const BufferRef* refs) {
  u32 bits = 0;
#pragma unroll 1
  for (u32 k = opaque(threadIdx.x) % WARP; k < move.sources + move.destinations; k += WARP) bits |= low_bits(refs[k].data);
  if (__all_sync(~0u, bits % VECTOR == 0)) return VECTOR;
  return __all_sync(~0u, bits % 4 == 0) ? 4 : __all_sync(~0u, bits % 2 == 0) ? 2 : 1;
}

// `offset` is a multiple of VECTOR, and `bytes` at most a tile.
INLINE void copy_tile(Move move, const BufferRef* refs, u64 offset, u32 bytes) {
  u32 alignment = alignment_of(move, refs), done = 0;
  if (alignment == VECTOR && bytes >= VECTOR) copy_rows(move, refs, {offset, done = bytes / VECTOR * VECTOR});
  else if (alignment == 4) done = copy_narrow<u32>(refs, move.destinations, offset, 0, bytes);
  else if (alignment == 2) done = copy_narrow<u16>(refs, move.destinations, offset, 0, bytes);
  if (done < bytes) copy_narrow<u8>(refs, move.destinations, offset, done, bytes);
}

// A destination may equal a source.
template <bool FUSED>
INLINE void move_tile(const Arithmetic& how, Move move, const BufferRef* refs, u64 offset, u32 bytes) {
  if (move.copies) return copy_tile(move, refs, offset, bytes);
  u32 done = 0;
  if (only_adds(how, move.final) && move.sources <= FUSED_RANKS && bytes >= VECTOR && alignment_of(move, refs) == VECTOR) {
    Column column(offset, done = bytes / VECTOR * VECTOR);
    if (move.sources <= 2) add_tile<2, FUSED>(how, move, refs, column);
    else if (move.sources <= 4) add_tile<4, FUSED>(how, move, refs, column);
    else add_tile<8, FUSED>(how, move, refs, column);
  }
  if (done == bytes) return;
  with_any_type(how.data_type, [&](auto type) { fold_rows<decltype(type)>(how, move, refs, offset, done, bytes); });
}
