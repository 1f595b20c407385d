//! The values that ranks contribute, and what their reduction must be. None of this uses the
//! library's arithmetic, which is what it checks.
//!
//! Integers are random, since wrapping arithmetic is exact in any order. Floats are chosen so that
//! the element type holds the result of reducing any subset of the ranks, and nothing is rounded.

use ccl::{DataType, Op, Scalar};

use super::args::Reduction;

/// Keeps an average's inputs whole in fp8, when the library scales them down by up to 8,192 ranks.
const AVERAGE_SCALE: f64 = 16.0;

/// One element, in the low bits.
pub type Bits = u64;

/// Random bits that depend only on `a` and `b`.
pub fn random(a: usize, b: usize) -> u64 {
    ccl_core::split_mix64(0, (a as u64) << 32 ^ b as u64)
}

/// The op that `rank` passes.
pub fn op(reduction: Option<Reduction>, data_type: DataType, rank: usize) -> Op {
    match reduction {
        None => Op::Sum,
        Some(Reduction::Plain(op)) => op,
        Some(Reduction::MulSum) => {
            let factor = factor(rank);
            let bits =
                Float::of(data_type).map_or(factor as Bits, |float| float.encode(factor.into()));
            let scalar = Scalar::from_bytes(data_type, &bits.to_le_bytes());
            Op::PreMulSum(scalar.expect("no element is longer than 8 bytes"))
        }
    }
}

/// `rank`'s scalar in a pre-multiplied sum.
fn factor(rank: usize) -> i8 {
    [2, -1, 1, -2][rank % 4]
}

/// The inputs and results of one reduction.
#[derive(Clone, Copy)]
pub struct Values {
    pub data_type: DataType,
    pub reduction: Reduction,
    pub ranks: usize,
}

impl Values {
    /// Element `index` of `rank`.
    pub fn input(&self, rank: usize, index: usize) -> Bits {
        match Float::of(self.data_type) {
            Some(float) => float.encode(self.real(float, rank, index)),
            None => self.integer(rank, index) as Bits,
        }
    }

    /// Element `index` of the result.
    pub fn result(&self, index: usize) -> Bits {
        match Float::of(self.data_type) {
            Some(float) => float.encode(self.real_result(float, index)),
            None => self.integer_result(index) as Bits,
        }
    }

    /// How many units in the last place a result may be off by.
    pub fn tolerance(&self) -> u64 {
        let divides = self.reduction == Reduction::Plain(Op::Avg);
        if divides && Float::of(self.data_type).is_some() { 2 } else { 0 }
    }

    /// The number that the element type makes of the low bits of `value`.
    fn wrap(&self, value: i128) -> i128 {
        use DataType::*;
        let unused = 128 - 8 * self.data_type.size();
        match self.data_type {
            I8 | I16 | I32 | I64 => value << unused >> unused,
            _ => ((value as u128) << unused >> unused) as i128,
        }
    }

    fn integer(&self, rank: usize, index: usize) -> i128 {
        // A product of even numbers soon wraps to 0.
        let odd = u64::from(self.reduction == Reduction::Plain(Op::Prod));
        self.wrap((random(rank, index) | odd).into())
    }

    fn integer_result(&self, index: usize) -> i128 {
        let inputs = (0..self.ranks).map(|rank| self.integer(rank, index));
        match self.reduction {
            Reduction::Plain(Op::Prod) => inputs.fold(1, i128::wrapping_mul),
            Reduction::Plain(Op::Max) => inputs.fold(i128::MIN, i128::max),
            Reduction::Plain(Op::Min) => inputs.fold(i128::MAX, i128::min),
            Reduction::Plain(Op::Avg) => self.wrap(inputs.sum()) / self.ranks as i128,
            Reduction::Plain(_) => inputs.sum(),
            Reduction::MulSum => {
                inputs.zip(0..).map(|(x, rank)| x * i128::from(factor(rank))).sum()
            }
        }
    }

    fn real(&self, float: Float, rank: usize, index: usize) -> f64 {
        // The type holds every whole number up to this.
        let exact = 2_u64 << float.mantissa_bits;
        let noise = random(rank, index);
        let sign = if noise & 1 == 0 { 1.0 } else { -1.0 };
        let up_to = |most: u64| sign * ((noise >> 1) % most + 1) as f64;
        // Roles rotate with the index, so that every rank contributes to some elements.
        let role = ((rank + index) % self.ranks) as u64;
        let share_of = |total: u64| {
            let sharers = total.min(self.ranks as u64);
            if role < sharers { up_to(total / sharers) } else { 0.0 }
        };
        match self.reduction {
            Reduction::Plain(Op::Prod) => match role {
                0 => up_to(exact),
                1 => sign * 2.0,
                2 => sign * 0.25,
                _ => sign,
            },
            Reduction::Plain(Op::Max | Op::Min) => up_to(exact),
            Reduction::Plain(Op::Avg) => share_of(exact) * AVERAGE_SCALE,
            Reduction::Plain(_) => share_of(exact),
            Reduction::MulSum => share_of(exact / 2),
        }
    }

    fn real_result(&self, float: Float, index: usize) -> f64 {
        let inputs = (0..self.ranks).map(|rank| self.real(float, rank, index));
        match self.reduction {
            Reduction::Plain(Op::Prod) => inputs.product(),
            Reduction::Plain(Op::Max) => inputs.fold(f64::MIN, f64::max),
            Reduction::Plain(Op::Min) => inputs.fold(f64::MAX, f64::min),
            Reduction::Plain(Op::Avg) => inputs.sum::<f64>() / self.ranks as f64,
            Reduction::Plain(_) => inputs.sum(),
            Reduction::MulSum => inputs.zip(0..).map(|(x, rank)| x * f64::from(factor(rank))).sum(),
        }
    }
}

/// A binary floating-point format.
#[derive(Clone, Copy)]
pub struct Float {
    exponent_bits: i32,
    mantissa_bits: i32,
}

impl Float {
    pub fn of(data_type: DataType) -> Option<Self> {
        let (exponent_bits, mantissa_bits) = match data_type {
            DataType::F8E4M3 => (4, 3),
            DataType::F8E5M2 => (5, 2),
            DataType::F16 => (5, 10),
            DataType::BF16 => (8, 7),
            DataType::F32 => (8, 23),
            DataType::F64 => (11, 52),
            _ => return None,
        };
        Some(Self { exponent_bits, mantissa_bits })
    }

    /// Rounds `value`, which is within the format's range, to the nearest with ties to even.
    pub fn encode(self, value: f64) -> Bits {
        let sign =
            Bits::from(value.is_sign_negative()) << (self.exponent_bits + self.mantissa_bits);
        if value == 0.0 {
            return sign;
        }
        let lowest = 2 - (1 << (self.exponent_bits - 1));
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(lowest);
        let unit = f64::from_bits(((1023 + exponent - self.mantissa_bits) as u64) << 52);
        // The leading 1 adds itself to the exponent field, as does a carry out of the rounding.
        let significand = (value.abs() / unit).round_ties_even() as Bits;
        sign | ((((exponent - lowest) as Bits) << self.mantissa_bits) + significand)
    }
}
