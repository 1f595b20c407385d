//! The arithmetic of one element, for every type.

use bytemuck::Pod;
use half::{bf16, f16};

use super::isa::Isa;
use crate::types::minifloat::{Format, shift_to_even};
use crate::types::{F8E4M3, F8E5M2};

/// A type that values are combined in.
pub(super) trait Accumulator: Pod {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    /// What one rank's value adds to an average's sum.
    fn share(self, ranks: u32) -> Self;
    /// The average, from the sum of all shares.
    fn average(self, ranks: u32) -> Self;
}

/// A type that buffers hold.
pub(super) trait Number: Pod {
    type Wide: Accumulator;

    fn widen(self) -> Self::Wide;

    /// Rounds, and canonicalizes NaNs. Which payload hardware keeps depends on the order of the
    /// operands, which may differ between the loops that two ranks take for one element.
    fn narrow(wide: Self::Wide) -> Self;

    #[inline(always)]
    fn widen_all<const N: usize>(_isa: impl Isa, values: [Self; N]) -> [Self::Wide; N] {
        map(values, Self::widen)
    }

    #[inline(always)]
    fn narrow_all<const N: usize>(_isa: impl Isa, values: [Self::Wide; N]) -> [Self; N] {
        map(values, Self::narrow)
    }
}

/// `array::map`, but certain to be inlined into its caller's instruction set. Debug builds do not
/// vectorize, so there inlining would only cost compile time.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) fn map<A: Copy, B: Pod, const N: usize>(from: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut to = [B::zeroed(); N];
    let mut lane = 0;
    while lane < N {
        to[lane] = f(from[lane]);
        lane += 1;
    }
    to
}

macro_rules! integers {
    ($divide:expr => $($integer:ty),*) => {$(
        impl Accumulator for $integer {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn larger(self, other: Self) -> Self {
                if self > other { self } else { other }
            }
            #[inline(always)]
            fn smaller(self, other: Self) -> Self {
                if self < other { self } else { other }
            }
            #[inline(always)]
            fn share(self, _ranks: u32) -> Self {
                self
            }
            #[inline(always)]
            fn average(self, ranks: u32) -> Self {
                $divide(self.into(), ranks) as Self
            }
        }

        impl Number for $integer {
            type Wide = Self;
            #[inline(always)]
            fn widen(self) -> Self {
                self
            }
            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                wide
            }
        }
    )*};
}

// Vector units divide floats only. Where the dividend has fewer bits than the float's fraction, a
// quotient never rounds up to the next integer, so truncating it is exact.
integers! {
    // SAFETY: `ranks` is at least 1, so the quotient is no larger than the 16-bit sum.
    |sum: f32, ranks| unsafe { (sum / ranks as f32).to_int_unchecked::<i32>() } => i8, u8, i16, u16
}
integers! {
    // SAFETY: `ranks` is at least 1, so the quotient is no larger than the 32-bit sum.
    |sum: f64, ranks| unsafe { (sum / ranks as f64).to_int_unchecked::<i64>() } => i32, u32
}
integers!(|sum: i64, ranks| sum / i64::from(ranks) => i64);
integers!(|sum: u64, ranks| sum / u64::from(ranks) => u64);

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Accumulator for $float {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn larger(self, other: Self) -> Self {
                let winner = if (self > other) | other.is_nan() { self } else { other };
                // Equal values differ at most in the sign of zero.
                if self == other { Self::from_bits(self.to_bits() & other.to_bits()) } else { winner }
            }
            #[inline(always)]
            fn smaller(self, other: Self) -> Self {
                let winner = if (self < other) | other.is_nan() { self } else { other };
                if self == other { Self::from_bits(self.to_bits() | other.to_bits()) } else { winner }
            }
            #[inline(always)]
            fn share(self, ranks: u32) -> Self {
                // A power of two scales without rounding, and this one keeps the sum finite.
                self * (1.0 / ranks.next_power_of_two() as Self)
            }
            #[inline(always)]
            fn average(self, ranks: u32) -> Self {
                self / (ranks as Self).share(ranks)
            }
        }

        impl Number for $float {
            type Wide = Self;
            #[inline(always)]
            fn widen(self) -> Self {
                self
            }
            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                if wide.is_nan() { Self::from_bits(!(-0.0 as Self).to_bits()) } else { wide }
            }
        }
    )*};
}

floats!(f32, f64);

impl Number for f16 {
    type Wide = f32;
    #[inline(always)]
    fn widen(self) -> f32 {
        Format::F16.decode(bytemuck::must_cast::<_, u16>(self).into())
    }
    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        bytemuck::must_cast(Format::F16.encode(wide) as u16)
    }
    #[inline(always)]
    fn widen_all<const N: usize>(isa: impl Isa, values: [Self; N]) -> [f32; N] {
        isa.widen_f16(values)
    }
    #[inline(always)]
    fn narrow_all<const N: usize>(isa: impl Isa, values: [f32; N]) -> [Self; N] {
        isa.narrow_f16(values)
    }
}

impl Number for bf16 {
    type Wide = f32;
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(bytemuck::must_cast::<_, u16>(self)) << 16)
    }
    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let rounded = shift_to_even(wide.to_bits(), 16);
        bytemuck::must_cast(if wide.is_nan() { 0x7FFF } else { rounded } as u16)
    }
}

macro_rules! fp8 {
    ($float:ty, $to_f16:expr, $scale:expr) => {
        impl Number for $float {
            type Wide = f32;
            #[inline(always)]
            fn widen(self) -> f32 {
                self.to_f32()
            }
            #[inline(always)]
            fn narrow(wide: f32) -> Self {
                Self::from_f32(wide)
            }
            /// Goes through `f16`, which hardware converts.
            #[inline(always)]
            fn widen_all<const N: usize>(isa: impl Isa, values: [Self; N]) -> [f32; N] {
                let halves =
                    map(values, |value| bytemuck::must_cast::<u16, _>($to_f16(value.to_bits())));
                map(isa.widen_f16(halves), |value| value * $scale)
            }
        }
    };
}

fp8!(F8E5M2, |bits| u16::from(bits) << 8, 1.0);
fp8!(F8E4M3, e4m3_as_f16, 256.0);

/// The `f16` with the same sign, exponent field and fraction, which is 256 times smaller.
#[inline(always)]
fn e4m3_as_f16(bits: u8) -> u16 {
    let shifted = (i16::from(bits as i8) << 7) as u16 & !(1 << 14);
    if shifted & 0x3F80 == 0x3F80 { 0x7FFF } else { shifted }
}
