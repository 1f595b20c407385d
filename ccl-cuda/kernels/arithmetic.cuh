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

// Floats are converted in pairs, which takes no longer than one.

template <class T>
INLINE void widen_pair(T, u32 bits, typename T::Wide (&pair)[2]) {
  pair[0] = T::widen(typename T::Bits(bits)), pair[1] = T::widen(typename T::Bits(bits >> 8 * sizeof(typename T::Bits)));
}

template <class T>
INLINE u32 narrow_pair(T, typename T::Wide low, typename T::Wide high) {
  return T::narrow(low) | u32(T::narrow(high)) << 8 * sizeof(typename T::Bits);
}

#if __CUDA_ARCH__ >= 890
template <__nv_fp8_interpretation_t FORMAT>
INLINE void widen_pair(Quarter<FORMAT>, u32 bits, float (&pair)[2]) {
  float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(u16(bits), FORMAT));
  pair[0] = both.x, pair[1] = both.y;
}

template <__nv_fp8_interpretation_t FORMAT>
INLINE u32 narrow_pair(Quarter<FORMAT>, float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, FORMAT);
}

INLINE u32 narrow_pair(Half, float low, float high) {
  __half2 both = __floats2half2_rn(low, high);
  return reinterpret_cast<u32&>(both);
}

INLINE u32 narrow_pair(Bfloat, float low, float high) {
  __nv_bfloat162 both = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<u32&>(both);
}
#endif

// Calls `visit` with the type, which has 32 bits or more, or is a float of 16.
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

// What an average scales each raw float by, so that sums stay finite. It is a power of two.
INLINE float scale_of(const Arithmetic& how) { return how.op == AVG ? __uint_as_float(95 + __clz(how.ranks - 1) << 23) : 1.0f; }

INLINE bool is_signed(Type type) { return type == I8 || type == I16 || type == I32 || type == I64; }
INLINE bool is_float(Type type) { return type >= F16 && type <= F8E5M2; }

// Whether an average ends with a division. With a power of two, the shares of floats add up to it.
INLINE bool divides(const Arithmetic& how, bool final) {
  return how.op == AVG && final && how.ranks > 1 && (!is_float(how.data_type) || how.ranks & (how.ranks - 1));
}

// Whether `add_up` can do the reduction.
INLINE bool only_adds(const Arithmetic& how, bool final) {
  constexpr u32 COMMON = 1 << I32 | 1 << U32 | 1 << I64 | 1 << U64 | 1 << F16 | 1 << F32 | 1 << F64 | 1 << BF16;
  return COMMON >> how.data_type & 1 && (how.op == SUM || (how.op == AVG && !divides(how, final)));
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

// Whether the type is reduced as f32.
INLINE bool widens_to_float(Type type) { return is_float(type) && type != F64; }

// The average for such a sum. A product with a reciprocal of twice the precision rounds as the quotient does.
INLINE float average(float sum, const Arithmetic& how) { return float(sum * __longlong_as_double(how.scalar)); }

// The averages for sums of any other type. These divisions are long, so they are out of line.
OUTLINED uint4 average(Arithmetic how, uint4 sums) {
  using Unit = uint4;
  return with_any_type(how.data_type, [&](auto type) {
    using T = decltype(type);
    using Wide = typename T::Wide;
    Elements<T, Unit> averages;
    EACH_ELEMENT {
      Wide sum = T::widen(Elements<T, Unit>(sums).get(i));
      if constexpr (std::is_integral_v<Wide>) {
        bool is_negative = is_signed(how.data_type) && sum >> 8 * sizeof(typename T::Bits) - 1 & 1;
        Wide magnitude = T::narrow(is_negative ? -sum : sum);
        // A reciprocal of 32 bits is exact for numbers of 16.
        Wide quotient = sizeof(typename T::Bits) <= 2 ? u64(magnitude) * (~0u / how.ranks + 1) >> 32 : magnitude / how.ranks;
        averages.set(i, T::narrow(is_negative ? -quotient : quotient));
      } else if constexpr (std::is_same_v<Wide, double>) {
        averages.set(i, T::narrow(sum / (double(how.ranks) * scale_of(how))));
      }
    }
    return averages.unit();
  });
}

// The same word as a vector's low half, and back.
INLINE uint4 as_vector(u64 word) { return {u32(word), u32(word >> 32)}; }
INLINE u64 as_word(uint4 vector) { return u64(vector.y) << 32 | vector.x; }

// The bits to flip so that the maximum of floats, or of unsigned integers, is what MAX or MIN asks for.
template <class T>
INLINE typename T::Bits order_mask(const Arithmetic& how) {
  using Bits = typename T::Bits;
  constexpr Bits SIGN = Bits(1) << 8 * sizeof(Bits) - 1;
  if (std::is_floating_point_v<typename T::Wide>) return how.op == MIN ? SIGN : 0;
  return (is_signed(how.data_type) ? SIGN : 0) ^ (how.op == MIN ? ~Bits(0) : 0);
}

// Undoes `order_mask` on a wide value.
template <class T>
INLINE typename T::Wide in_order(typename T::Wide value, const Arithmetic& how) {
  if constexpr (std::is_floating_point_v<typename T::Wide>) return how.op == MIN ? -value : value;
  else return value ^ order_mask<T>(how);
}

INLINE u32 larger(u32 a, u32 b) { return max(a, b); }
INLINE u64 larger(u64 a, u64 b) { return max(a, b); }

// The bits of a pre-multiplied sum's scalar.
OUTLINED u64 load_factor(Type type, const void* at) {
  return with_any_type(type, [&](auto type) { return u64(*static_cast<const typename decltype(type)::Bits*>(at)); });
}

INLINE u64 factor_of(const Arithmetic& how) {
  return how.scalar_is_address ? load_factor(how.data_type, reinterpret_cast<const void*>(how.scalar)) : how.scalar;
}

OUTLINED uint4 multiply(Type type, u64 factor_bits, uint4 unit) {
  return with_any_type(type, [&](auto type) {
    using T = decltype(type);
    using Unit = uint4;
    constexpr u32 BITS = 8 * sizeof(typename T::Bits);
    auto factor = T::widen(typename T::Bits(factor_bits));
    if constexpr (BITS < 32) {
      auto word = [&](u32 bits) {
        u32 products = 0;
#pragma unroll
        for (u32 at = 0; at < 32; at += 2 * BITS) {
          typename T::Wide pair[2];
          widen_pair(type, bits >> at, pair);
          products |= narrow_pair(type, pair[0] * factor, pair[1] * factor) << at;
        }
        return products;
      };
      return uint4{word(unit.x), word(unit.y), word(unit.z), word(unit.w)};
    } else {
      Elements<T, Unit> products;
      EACH_ELEMENT products.set(i, T::narrow(T::widen(Elements<T, Unit>(unit).get(i)) * factor));
      return products.unit();
    }
  });
}

// This rank's input to a pre-multiplied sum.
INLINE u64 premultiply(const Arithmetic& how, u64 word) { return as_word(multiply(how.data_type, factor_of(how), as_vector(word))); }

// Any reduction of up to MAX_SOURCES words, which are added a few at a time.
class Fold {
  static constexpr u32 LEVELS = 8;
  static_assert(MAX_SOURCES < 1 << LEVELS);
  // The subtrees that still wait for their right halves. A word has up to eight wide values.
  alignas(16) char stack[LEVELS][8 * sizeof(float)];

 public:
  static constexpr u32 WIDTH = 2 * LL_WIDTH;
  u64 words[WIDTH];

  // Adds `count` of `words`, which are the sources from number `first` on, and of which those with a bit
  // in `raw` are raw. Gives the result once all `sources` are in.
  INLINE u64 add(const Arithmetic& how, u32 first, u32 count, u32 sources, u32 raw, bool final) {
    u64 result = add_any(*this, how, first, count, sources, raw, final);
    bool is_sum = first + count == sources && divides(how, final) && !widens_to_float(how.data_type);
    return is_sum ? as_word(average(how, as_vector(result))) : result;
  }

 private:
  OUTLINED u64 add_any(Fold& fold, Arithmetic how, u32 first, u32 count, u32 sources, u32 raw, bool final) {
    return with_any_type(how.data_type, [&](auto type) { return fold.add_typed<decltype(type)>(how, first, count, sources, raw, final); });
  }

  template <class T>
  INLINE u64 add_typed(const Arithmetic& how, u32 first, u32 count, u32 sources, u32 raw, bool final) {
    using Unit = u64;
    using Wide = typename T::Wide;
    struct Values {
      Wide of[Elements<T, Unit>::COUNT];
    } top, left;
    bool orders = how.op == MAX || how.op == MIN;
    typename T::Bits mask = orders ? order_mask<T>(how) : 0;
#pragma unroll 1
    for (u32 k = first; k < first + count; k++) {
      EACH_ELEMENT top.of[i] = T::widen(Elements<T, Unit>(words[k - first]).get(i) ^ mask);
      if constexpr (std::is_floating_point_v<Wide>) {
        if (raw >> k - first & 1) EACH_ELEMENT top.of[i] *= scale_of(how);
      }
      u32 depth = __popc(k);
#pragma unroll 1
      for (u32 leaves = k + 1; depth && (k + 1 == sources || leaves % 2 == 0); leaves /= 2) {
        left = *reinterpret_cast<Values*>(stack[--depth]);
        EACH_ELEMENT top.of[i] = orders ? larger(left.of[i], top.of[i]) : how.op == PROD ? left.of[i] * top.of[i] : left.of[i] + top.of[i];
      }
      *reinterpret_cast<Values*>(stack[depth]) = top;
    }
    if (first + count < sources) return 0;
    Elements<T, Unit> result;
    if constexpr (std::is_same_v<Wide, float>) {
      if (divides(how, final)) EACH_ELEMENT top.of[i] = average(top.of[i], how);
    }
    EACH_ELEMENT result.set(i, T::narrow(orders ? in_order<T>(top.of[i], how) : top.of[i]));
    return result.unit();
  }
};
