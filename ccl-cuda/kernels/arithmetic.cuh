// Reductions, with the arithmetic of the host's. Sources are combined by the pairwise tree of
// reproducible mode, ((0 + 1) + (2 + 3)) + 4, since any other order would be no faster.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>
#include <type_traits>

#include "memory.cuh"

// Signed and unsigned integers share their code.
template <class Unsigned>
struct Integer {
  using Bits = Unsigned;
  using Wide = std::conditional_t<sizeof(Bits) == 8, u64, u32>;
  INLINE static Wide widen(Bits bits) { return bits; }
  INLINE static Bits narrow(Wide wide) { return Bits(wide); }
};

struct Double {
  using Bits = u64;
  using Wide = double;
  INLINE static double widen(u64 bits) { return __longlong_as_double(bits); }
  INLINE static u64 narrow(double wide) { return wide == wide ? __double_as_longlong(wide) : ~0ull >> 1; }
};

struct Float {
  using Bits = u32;
  using Wide = float;
  INLINE static float widen(u32 bits) { return __uint_as_float(bits); }
  INLINE static u32 narrow(float wide) { return wide == wide ? __float_as_uint(wide) : ~0u >> 1; }
};

struct Half {
  using Bits = u16;
  using Wide = float;
  INLINE static float widen(u16 bits) { return __half2float(__ushort_as_half(bits)); }
  INLINE static u16 narrow(float wide) { return __half_as_ushort(__float2half_rn(wide)); }
};

struct Bfloat {
  using Bits = u16;
  using Wide = float;
  INLINE static float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  INLINE static u16 narrow(float wide) { return __bfloat16_as_ushort(__float2bfloat16_rn(wide)); }
};

// Older GPUs convert 8-bit floats in software, which is too long to repeat at every use.
#if __CUDA_ARCH__ >= 890
#define FP8_CONVERSION INLINE static
#else
#define FP8_CONVERSION OUTLINED
#endif

template <__nv_fp8_interpretation_t FORMAT>
struct Quarter {
  using Bits = u8;
  using Wide = float;
  FP8_CONVERSION float widen(u8 bits) { return __half2float(__nv_cvt_fp8_to_halfraw(bits, FORMAT)); }
  FP8_CONVERSION u8 narrow(float wide) {
    return wide == wide ? __nv_cvt_float_to_fp8(wide, __NV_SATFINITE, FORMAT) : 0x7F;
  }
};

// Calls `visit` with one of the types for which the host may set `only_adds`.
template <class Visit>
INLINE auto with_common_type(Type type, Visit visit) {
  if (type == F32) return visit(Float{});
  if (type == BF16) return visit(Bfloat{});
  if (type == F16) return visit(Half{});
  if (type == F64) return visit(Double{});
  if (type == I32 || type == U32) return visit(Integer<u32>{});
  return visit(Integer<u64>{});
}

template <class Visit>
INLINE auto with_any_type(Type type, Visit visit) {
  if (type == I8 || type == U8) return visit(Integer<u8>{});
  if (type == I16 || type == U16) return visit(Integer<u16>{});
  if (type == F8E4M3) return visit(Quarter<__NV_E4M3>{});
  if (type == F8E5M2) return visit(Quarter<__NV_E5M2>{});
  return with_common_type(type, visit);
}

// The elements in one load or store. They stay packed in words, or each would take a register.
template <class T, class Unit>
class Elements {
  using Bits = typename T::Bits;
  static constexpr u32 BITS = 8 * sizeof(Bits);
  u32 words[sizeof(Unit) / 4] = {};

 public:
  static constexpr u32 COUNT = sizeof(Unit) / sizeof(Bits);

  Elements() = default;
  INLINE explicit Elements(Unit unit) { memcpy(words, &unit, sizeof(Unit)); }

  INLINE Unit unit() const {
    Unit unit;
    memcpy(&unit, words, sizeof(Unit));
    return unit;
  }

  INLINE Bits get(u32 i) const {
    if constexpr (BITS == 64) return u64(words[2 * i + 1]) << 32 | words[2 * i];
    else return Bits(words[i * BITS / 32] >> i * BITS % 32);
  }

  // Once for each element.
  INLINE void set(u32 i, Bits bits) {
    if constexpr (BITS == 64) words[2 * i] = u32(bits), words[2 * i + 1] = u32(bits >> 32);
    else words[i * BITS / 32] |= u32(bits) << i * BITS % 32;
  }
};

#define EACH_ELEMENT _Pragma("unroll") for (u32 i = 0; i < Elements<T, Unit>::COUNT; i++)

// An average over a rank count that is no power of two ends with a division.
INLINE bool only_adds(const Arithmetic& how, bool final) {
  return how.only_adds && !(final && how.op == AVG && how.ranks & (how.ranks - 1));
}

// The sum of the first `count` units, in registers alone. Those with a bit in `raw` are scaled.
template <class T, class Unit, u32 WIDTH>
INLINE Unit add_up(const Unit (&units)[WIDTH], u32 count, float scale, u32 raw) {
  Elements<T, Unit> sums;
  EACH_ELEMENT {
    typename T::Wide terms[WIDTH];
#pragma unroll
    for (u32 k = 0; k < WIDTH; k++) {
      terms[k] = T::widen(Elements<T, Unit>(units[k]).get(i));
      if constexpr (std::is_floating_point_v<typename T::Wide>) terms[k] *= raw >> k & 1 ? scale : 1.0f;
    }
#pragma unroll
    for (u32 stride = 1; stride < WIDTH; stride *= 2) {
#pragma unroll
      for (u32 k = 0; k < WIDTH; k += 2 * stride) {
        if (k + stride < count) terms[k] += terms[k + stride];
      }
    }
    sums.set(i, T::narrow(terms[0]));
  }
  return sums.unit();
}

template <class T>
OUTLINED typename T::Wide average(typename T::Wide sum, u32 ranks, float scale, bool is_signed) {
  using Wide = typename T::Wide;
  if constexpr (std::is_floating_point_v<Wide>) {
    return sum / (Wide(ranks) * scale);
  } else if (is_signed) {
    using Signed = std::make_signed_t<Wide>;
    return Signed(std::make_signed_t<typename T::Bits>(sum)) / Signed(ranks);
  } else {
    return Wide(T::narrow(sum)) / ranks;
  }
}

// Any reduction of up to MAX_SOURCES units, which are added one at a time.
template <class T, class Unit>
class Fold {
  using Bits = typename T::Bits;
  using Wide = typename T::Wide;
  static constexpr bool FLOATS = std::is_floating_point_v<Wide>;
  static constexpr u32 LEVELS = 8;
  static_assert(MAX_SOURCES < 1 << LEVELS);

  struct Values {
    Wide of[Elements<T, Unit>::COUNT];
  };

 public:
  // The subtrees that still wait for their right halves. Apart from the rest, which fits registers.
  using Stack = Values[LEVELS];

  INLINE Fold(const Arithmetic& how, Stack& stack) : how(how), stack(stack) {}

  INLINE void add(Unit unit, bool own, bool raw, bool last) {
    Elements<T, Unit> elements(unit);
    EACH_ELEMENT top.of[i] = T::widen(elements.get(i));
    if (how.op == PREMULSUM && own) {
      Bits scalar = how.scalar_is_address ? *reinterpret_cast<const Bits*>(how.scalar) : Bits(how.scalar);
      Wide factor = T::widen(scalar);
      EACH_ELEMENT top.of[i] = T::widen(T::narrow(top.of[i] * factor));
    }
    if constexpr (FLOATS) {
      if (how.op == AVG && raw) EACH_ELEMENT top.of[i] *= how.scale;
    }
#pragma unroll 1
    for (u32 leaves = ++added; depth && (last || leaves % 2 == 0); leaves /= 2) combine(stack[--depth]);
    if (!last) stack[depth++] = top;
  }

  INLINE Unit result(bool final) {
    // With a power of two, the shares of floats already add up to the average.
    if (how.op == AVG && final && (!FLOATS || how.ranks & (how.ranks - 1))) {
      EACH_ELEMENT top.of[i] = average<T>(top.of[i], how.ranks, how.scale, is_signed());
    }
    Elements<T, Unit> elements;
    EACH_ELEMENT elements.set(i, T::narrow(top.of[i]));
    return elements.unit();
  }

 private:
  INLINE bool is_signed() const { return how.data_type == I8 || how.data_type == I16 || how.data_type == I32 || how.data_type == I64; }

  INLINE void combine(Values left) {
    if (how.op == PROD) {
      EACH_ELEMENT top.of[i] *= left.of[i];
    } else if (how.op == MAX || how.op == MIN) {
      EACH_ELEMENT top.of[i] = wins(left.of[i], top.of[i]) ? left.of[i] : top.of[i];
    } else {
      EACH_ELEMENT top.of[i] += left.of[i];
    }
  }

  INLINE bool wins(Wide a, Wide b) const {
    if constexpr (FLOATS) {
      if (a != a || b != b) return b != b;
      return (a == b ? signbit(b) != 0 : a > b) == (how.op == MAX);
    } else {
      // Flipping the sign bit orders signed values as unsigned.
      Wide sign = Wide(is_signed()) << (8 * sizeof(Bits) - 1);
      return ((a ^ sign) > (b ^ sign)) == (how.op == MAX);
    }
  }

  const Arithmetic& how;
  Stack& stack;
  Values top = {};
  u32 added = 0;
  u32 depth = 0;
};
