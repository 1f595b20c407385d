//! Floats narrower than `f32`. The conversions have no branches, so that loops over them vectorize.

use core::fmt;

use bytemuck::{Pod, Zeroable};

const F32_SIGN: u32 = 1 << 31;
const F32_INFINITY: u32 = 0x7F80_0000;

/// The layout of a float whose exponent has fewer bits than that of `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    /// The bits of the largest finite value.
    largest: u32,
    has_infinity: bool,
    /// Whether an overflow gives the largest finite value and not infinity.
    saturates: bool,
}

impl Format {
    pub(crate) const F16: Self = Self {
        exponent_bits: 5,
        fraction_bits: 10,
        largest: 0x7BFF,
        has_infinity: true,
        saturates: false,
    };
    const E4M3: Self = Self {
        exponent_bits: 4,
        fraction_bits: 3,
        largest: 0x7E,
        has_infinity: false,
        saturates: true,
    };
    const E5M2: Self = Self {
        exponent_bits: 5,
        fraction_bits: 2,
        largest: 0x7B,
        has_infinity: true,
        saturates: true,
    };

    /// The position of the sign.
    const fn magnitude_bits(self) -> u32 {
        self.exponent_bits + self.fraction_bits
    }

    /// How many more fraction bits `f32` has.
    const fn dropped_bits(self) -> u32 {
        23 - self.fraction_bits
    }

    /// What turns this format's exponent into that of `f32`, once it is in the same place.
    const fn rebias(self) -> u32 {
        (128 - (1 << (self.exponent_bits - 1))) << 23
    }

    /// The `f32` bits of the smallest normal value.
    const fn smallest_normal(self) -> u32 {
        self.rebias() + (1 << 23)
    }

    /// The `f32` whose last place is worth this format's smallest subnormal. Adding it to a
    /// subnormal leaves that one's bits, rounded, in the fraction.
    const fn subnormal_base(self) -> f32 {
        f32::from_bits(self.smallest_normal() + (self.dropped_bits() << 23))
    }

    /// The exact value of `bits`.
    #[inline(always)]
    pub(crate) const fn decode(self, bits: u32) -> f32 {
        let magnitude = bits & ((1 << self.magnitude_bits()) - 1);
        let base = self.subnormal_base();
        let subnormal = (f32::from_bits(base.to_bits() | magnitude) - base).to_bits();
        let normal = (magnitude << self.dropped_bits()) + self.rebias();
        let finite = if magnitude < 1 << self.fraction_bits { subnormal } else { normal };
        let special = if self.has_infinity {
            magnitude << self.dropped_bits() | F32_INFINITY
        } else {
            !F32_SIGN
        };
        let unsigned = if magnitude > self.largest { special } else { finite };
        f32::from_bits(unsigned | (bits << (31 - self.magnitude_bits())) & F32_SIGN)
    }

    /// Rounds to nearest even. Every NaN gives all ones but the sign.
    #[inline(always)]
    pub(crate) const fn encode(self, value: f32) -> u32 {
        let magnitude = value.to_bits() & !F32_SIGN;
        let base = self.subnormal_base();
        let subnormal = (f32::from_bits(magnitude) + base).to_bits().wrapping_sub(base.to_bits());
        let normal = shift_to_even(magnitude.wrapping_sub(self.rebias()), self.dropped_bits());
        let rounded = if magnitude < self.smallest_normal() { subnormal } else { normal };
        let limit = if self.saturates { self.largest } else { self.largest + 1 };
        let unsigned = if rounded < limit { rounded } else { limit };
        let signed = unsigned | (value.to_bits() & F32_SIGN) >> (31 - self.magnitude_bits());
        if value.is_nan() { (1 << self.magnitude_bits()) - 1 } else { signed }
    }
}

/// Drops the lowest `count` bits, rounding to nearest even.
#[inline(always)]
pub(crate) const fn shift_to_even(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, $format:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The largest finite value.
            pub const MAX: Self = Self($format.largest as u8);

            /// The value with these bits.
            #[inline(always)]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The value's bits.
            #[inline(always)]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest even. Magnitudes past [`Self::MAX`], infinity too, saturate.
            #[inline(always)]
            pub const fn from_f32(value: f32) -> Self {
                Self($format.encode(value) as u8)
            }

            /// The exact value.
            #[inline(always)]
            pub const fn to_f32(self) -> f32 {
                $format.decode(self.0 as u32)
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<core::cmp::Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    };
}

fp8! {
    /// An 8-bit float with 4 bits of exponent and 3 of fraction. It reaches 448 and has no infinity.
    F8E4M3, Format::E4M3
}

fp8! {
    /// An 8-bit float with 5 bits of exponent and 2 of fraction. It reaches 57344.
    F8E5M2, Format::E5M2
}
