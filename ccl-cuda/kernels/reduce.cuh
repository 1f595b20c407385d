// One thread reduces the vectors that it has loaded, for any type and operator.
#pragma once

#include "arithmetic.cuh"
#include "rows.cuh"

// The most elements in a word, and so the vectors that one vector's wide values fill.
constexpr u32 WIDE_VECTORS = 4;

struct Reduction {
  Type type;
  // How many slots give one result: 2, 4, 8 or 16. Results go to the first slots.
  u32 width;
  // A bit for each slot that is raw.
  u32 raw;
  bool final;
  // Whether the one result is not rounded. Slot `i` then has element `i` of each word, as an f32.
  bool stays_wide;
};

INLINE bool is_narrow_float(Type type) { return widens_to_float(type) && type != F32; }

template <class T>
using WordOf = std::conditional_t<sizeof(typename T::Bits) == 8, u64, u32>;

// `bits` in each element of a word.
template <class T>
INLINE WordOf<T> repeated(typename T::Bits bits) {
  return bits * (~WordOf<T>(0) / typename T::Bits(~0ull));
}

// What changes no result of the operator. It stands for sources that are missing.
OUTLINED u64 identity_of(Arithmetic how) {
  return with_any_type(how.data_type, [&](auto type) {
    using T = decltype(type);
    using Bits = typename T::Bits;
    constexpr bool FLOATS = std::is_floating_point_v<typename T::Wide>;
    Bits bits = how.op == PROD                   ? T::narrow(1)
                : how.op == MAX || how.op == MIN ? (FLOATS ? Bits(~0ull) : order_mask<T>(how))
                                                 : Bits(FLOATS) << 8 * sizeof(Bits) - 1;
    return bits * (~0ull / Bits(~0ull));
  });
}

// The arithmetic of a move, in shared memory.
struct Operator {
  Arithmetic arithmetic;
  u64 identity;

  INLINE static Operator of(const Arithmetic& how, bool needs_identity = true) { return {how, needs_identity ? identity_of(how) : 0}; }

  INLINE uint4 filler() const { return {u32(identity), u32(identity >> 32), u32(identity), u32(identity >> 32)}; }
};

// OP is SUM, PROD, MAX for both MAX and MIN, or AVG for floats. Of those it divides all but f64.
template <class T, Op OP>
class Reducer {
  using Wide = typename T::Wide;
  using Word = WordOf<T>;
  static constexpr bool FLOATS = std::is_floating_point_v<Wide>;
  static constexpr u32 BITS = 8 * sizeof(typename T::Bits), RESULTS = TILE_SLOTS / 2;
  // The elements that are reduced side by side.
  static constexpr u32 LANES = BITS < 32 ? 2 : 1;

  const Arithmetic& how;
  Reduction reduction;
  // For an average, what raw values are scaled by, and whether it ends with a division.
  float scale;
  bool has_division;

  INLINE static Wide combine(Wide a, Wide b) { return OP == PROD ? a * b : OP == MAX ? larger(a, b) : a + b; }

  INLINE void widen(Word word, u32 slot, u32 first, u32 raw, Wide (&values)[LANES]) const {
    if (OP == MAX) word ^= repeated<T>(order_mask<T>(how));
    if constexpr (LANES == 2) widen_pair(T{}, word >> first * BITS, values);
    else values[0] = T::widen(word);
    if constexpr (OP == AVG) {
#pragma unroll
      for (Wide& value : values) {
        if (raw >> slot & 1) value *= scale;
      }
    }
  }

  // Reduces LANES elements of each word, from element `first` on.
  INLINE void reduce_elements(const Word (&words)[TILE_SLOTS], u32 first, Word (&results)[RESULTS]) const {
    Wide terms[RESULTS][LANES];
    u32 raw = opaque(reduction.raw);
#pragma unroll
    for (u32 k = 0; k < RESULTS; k++) {
      Wide left[LANES], right[LANES];
      widen(words[k], k, first, raw, left), widen(words[RESULTS + k], RESULTS + k, first, raw, right);
#pragma unroll
      for (u32 i = 0; i < LANES; i++) terms[k][i] = combine(left[i], right[i]);
    }
#pragma unroll
    for (u32 width = 4; width <= TILE_SLOTS; width *= 2) {
#pragma unroll
      for (u32 k = 0; k < TILE_SLOTS / width; k++) {
#pragma unroll
        for (u32 i = 0; i < LANES; i++) {
          if (reduction.width >= width) terms[k][i] = combine(terms[k][i], terms[TILE_SLOTS / width + k][i]);
        }
      }
    }
    if constexpr (OP == MAX || (OP == AVG && BITS < 64)) {
#pragma unroll
      for (u32 k = 0; k < RESULTS; k++) {
        if (OP == AVG && (!has_division || k * reduction.width >= TILE_SLOTS)) break;
#pragma unroll
        for (Wide& term : terms[k]) term = OP == MAX ? in_order<T>(term, how) : Wide(average(term, how));
      }
    }
    if constexpr (FLOATS && LANES == 2) {
      if (reduction.stays_wide) {
        results[first] = __float_as_uint(terms[0][0]), results[first + 1] = __float_as_uint(terms[0][1]);
        return;
      }
    }
#pragma unroll
    for (u32 k = 0; k < RESULTS; k++) {
      if constexpr (LANES == 2) results[k] |= narrow_pair(T{}, terms[k][0], terms[k][1]) << first * BITS;
      else results[k] = T::narrow(terms[k][0]);
    }
  }

  // Replaces the first word of each slot by its result, which goes to the slot's end.
  INLINE void reduce_first_words(Slots& slots) const {
    Word words[TILE_SLOTS], results[RESULTS] = {};
#pragma unroll
    for (u32 k = 0; k < TILE_SLOTS; k++) words[k] = Word(as_word(slots[k]));
#pragma unroll
    for (u32 first = 0; first < 8 * sizeof(Word) / BITS; first += LANES) reduce_elements(words, first, results);
#pragma unroll
    for (u32 k = 0; k < TILE_SLOTS; k++) {
      Word result = k < RESULTS ? results[k] : words[k];
      uint4 old = slots[k];
      slots[k] = sizeof(Word) == 8 ? uint4{old.z, old.w, u32(result), u32(u64(result) >> 32)} : uint4{old.y, old.z, old.w, u32(result)};
    }
  }

 public:
  INLINE Reducer(const Arithmetic& how, Reduction reduction)
      : how(how), reduction(reduction), scale(scale_of(how)), has_division(divides(how, reduction.final)) {}

  // A loop has to rotate the slots, so it is kept for code that would be long and is less used.
  template <bool UNROLLS = BITS >= 32 && OP != AVG>
  INLINE void run(Slots& slots) const {
    constexpr u32 WORDS = sizeof(uint4) / sizeof(Word);
#pragma unroll(UNROLLS ? WORDS : 1)
    for (u32 word = 0; word < WORDS; word++) reduce_first_words(slots);
  }
};

INLINE void reduce_slots(const Arithmetic& how, Reduction reduction, Slots& slots) {
  with_any_type(reduction.type, [&](auto type) {
    using T = decltype(type);
    constexpr Op AVERAGE = std::is_floating_point_v<typename T::Wide> ? AVG : SUM;
    if (how.op == MAX || how.op == MIN) Reducer<T, MAX>(how, reduction).run(slots);
    else if (how.op == PROD) Reducer<T, PROD>(how, reduction).run(slots);
    else if (AVERAGE == AVG && how.op == AVG) Reducer<T, AVERAGE>(how, reduction).run(slots);
    else Reducer<T, SUM>(how, reduction).run(slots);
  });
}

// Ends an average of integers or of f64, whose sums `reduce_slots` has left in `rows` slots.
INLINE void divide_slots(const Arithmetic& how, u32 rows, Slots& slots) {
  if (widens_to_float(how.data_type)) return;
#pragma unroll
  for (u32 k = 0; k < TILE_SLOTS / 2; k++) {
    if (k < rows) slots[k] = average(how, slots[k]);
  }
}

// Multiplies the slots that have a bit in `marked`.
template <u32 SLOTS>
INLINE void premultiply_slots(const Arithmetic& how, u32 marked, uint4 (&slots)[SLOTS]) {
  u64 factor = factor_of(how);
  Type type = how.data_type;
#pragma unroll
  for (u32 k = 0; k < SLOTS; k++) {
    if (marked >> k & 1) slots[k] = multiply(type, factor, slots[k]);
  }
}

// Rounds the result of a reduction that stayed wide.
OUTLINED uint4 narrow_vector(Type type, uint4 first, uint4 second, uint4 third, uint4 fourth) {
  auto word = [&](u32 a, u32 b, u32 c, u32 d) {
    auto pair = [](auto type, u32 low, u32 high) { return narrow_pair(type, __uint_as_float(low), __uint_as_float(high)); };
    auto quad = [&](auto type) { return pair(type, a, b) | pair(type, c, d) << 16; };
    if (type == F16 || type == BF16) return type == F16 ? pair(Half{}, a, b) : pair(Bfloat{}, a, b);
    return type == F8E4M3 ? quad(Quarter<__NV_E4M3>{}) : quad(Quarter<__NV_E5M2>{});
  };
  return {word(first.x, second.x, third.x, fourth.x), word(first.y, second.y, third.y, fourth.y),
          word(first.z, second.z, third.z, fourth.z), word(first.w, second.w, third.w, fourth.w)};
}
