//! The arithmetic again, one element at a time, sharing no code with the kernels. Elements are
//! their bits, and narrow floats round by searching a table of their values.

use std::sync::LazyLock;
use std::vec::Vec;

use crate::types::{DataType, Form, Op};

pub struct Narrow {
    /// The value of each finite encoding without a sign.
    pub values: Vec<f64>,
    sign: u64,
    has_infinity: bool,
    saturates: bool,
}

impl Narrow {
    fn new(exponent_bits: u32, fraction_bits: u32, has_infinity: bool, saturates: bool) -> Self {
        let (sign, one) = (1_u64 << (exponent_bits + fraction_bits), 1_u64 << fraction_bits);
        let bias = (1 << (exponent_bits - 1)) - 1;
        let value = |bits: u64| match ((bits / one) as i32, (bits % one) as f64 / one as f64) {
            (0, fraction) => fraction * 2_f64.powi(1 - bias),
            (exponent, fraction) => (1.0 + fraction) * 2_f64.powi(exponent - bias),
        };
        let finite = sign - if has_infinity { one } else { 1 };
        Self { values: (0..finite).map(value).collect(), sign, has_infinity, saturates }
    }

    pub fn of(data_type: DataType) -> Option<&'static Self> {
        static ALL: LazyLock<[(DataType, Narrow); 4]> = LazyLock::new(|| {
            [
                (DataType::F16, Narrow::new(5, 10, true, false)),
                (DataType::BF16, Narrow::new(8, 7, true, false)),
                (DataType::F8E4M3, Narrow::new(4, 3, false, true)),
                (DataType::F8E5M2, Narrow::new(5, 2, true, true)),
            ]
        });
        ALL.iter().find(|(tag, _)| *tag == data_type).map(|(_, narrow)| narrow)
    }

    fn decode(&self, bits: u64) -> f64 {
        let index = (bits % self.sign) as usize;
        let is_infinity = self.has_infinity && index == self.values.len();
        let special = if is_infinity { f64::INFINITY } else { f64::NAN };
        let magnitude = self.values.get(index).copied().unwrap_or(special);
        if bits >= self.sign { -magnitude } else { magnitude }
    }

    fn encode(&self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign - 1;
        }
        let below = self.values.partition_point(|&entry| entry <= value.abs()) - 1;
        let low = self.values[below];
        let high = self.values.get(below + 1).copied();
        let middle = (low + high.unwrap_or_else(|| 2.0 * low - self.values[below - 1])) / 2.0;
        let up = value.abs() > middle || (value.abs() == middle && below % 2 == 1);
        let index = below + usize::from(up && (high.is_some() || !self.saturates));
        index as u64 + if value.is_sign_negative() { self.sign } else { 0 }
    }
}

pub fn is_float(data_type: DataType) -> bool {
    matches!(data_type, DataType::F32 | DataType::F64) || Narrow::of(data_type).is_some()
}

pub fn decode(data_type: DataType, bits: u64) -> f64 {
    match Narrow::of(data_type) {
        Some(narrow) => narrow.decode(bits),
        None if data_type == DataType::F32 => f32::from_bits(bits as u32).into(),
        None => f64::from_bits(bits),
    }
}

pub fn encode(data_type: DataType, value: f64) -> u64 {
    match Narrow::of(data_type) {
        Some(narrow) => narrow.encode(value),
        None if value.is_nan() => u64::MAX >> (65 - 8 * data_type.size()),
        None if data_type == DataType::F32 => (value as f32).to_bits().into(),
        None => value.to_bits(),
    }
}

/// A step, apart from its data.
#[derive(Clone, Debug)]
pub struct Step {
    pub data_type: DataType,
    pub op: Op,
    pub ranks: usize,
    /// Each source's form, and whether it is the rank's own input.
    pub sources: Vec<(Form, bool)>,
    pub result: Form,
    pub pairwise: bool,
}

impl Step {
    pub fn is_copy(&self) -> bool {
        let [(form, own)] = self.sources[..] else { return false };
        let multiplies = matches!(self.op, Op::PreMulSum(_)) && own;
        let divides = self.op == Op::Avg && form != self.result && self.ranks > 1;
        form == Form::Final || !(multiplies || divides)
    }

    /// The result for one element of each source.
    pub fn expect(&self, elements: &[u64]) -> u64 {
        match elements {
            [only] if self.is_copy() => *only,
            _ if is_float(self.data_type) => self.expect_float(elements),
            _ => self.expect_integer(elements),
        }
    }

    fn expect_integer(&self, elements: &[u64]) -> u64 {
        let modulus = 1_i128 << (8 * self.data_type.size());
        let signed = self.data_type.name().starts_with("int");
        let wrap = |value: i128| match value.rem_euclid(modulus) {
            value if signed && value >= modulus / 2 => value - modulus,
            value => value,
        };
        let terms = elements.iter().zip(&self.sources).map(|(&bits, &(_, own))| match self.op {
            Op::PreMulSum(scalar) if own => {
                wrap(i128::from(bits).wrapping_mul(u64::from_le_bytes(scalar.to_bytes()).into()))
            }
            _ => wrap(bits.into()),
        });
        let total = terms.reduce(|left, right| match self.op {
            Op::Prod => wrap(left.wrapping_mul(right)),
            Op::Max => left.max(right),
            Op::Min => left.min(right),
            _ => wrap(left + right),
        });
        let divides = self.op == Op::Avg && self.result == Form::Final;
        (total.unwrap() / if divides { self.ranks as i128 } else { 1 }).rem_euclid(modulus) as u64
    }

    fn expect_float(&self, elements: &[u64]) -> u64 {
        let data_type = self.data_type;
        // `f64` has over twice the precision of `f32`, so rounding through it changes nothing.
        let round =
            |value: f64| if data_type == DataType::F64 { value } else { (value as f32).into() };
        let scale = (-(self.ranks as f64).log2().ceil()).exp2();
        let terms = elements.iter().zip(&self.sources).map(|(&bits, &(form, own))| {
            let value = decode(data_type, bits);
            match self.op {
                Op::PreMulSum(scalar) if own => {
                    let factor = decode(data_type, u64::from_le_bytes(scalar.to_bytes()));
                    decode(data_type, encode(data_type, round(value * factor)))
                }
                Op::Avg if form == Form::Raw => round(value * scale),
                _ => value,
            }
        });
        let total = self.combine(&terms.collect::<Vec<_>>(), &|left, right| match self.op {
            Op::Max | Op::Min if left.is_nan() => right,
            Op::Max | Op::Min if right.is_nan() => left,
            Op::Max => core::cmp::max_by(left, right, f64::total_cmp),
            Op::Min => core::cmp::min_by(left, right, f64::total_cmp),
            Op::Prod => round(left * right),
            _ => round(left + right),
        });
        let divides = self.op == Op::Avg && self.result == Form::Final;
        let divisor = if divides { self.ranks as f64 * scale } else { 1.0 };
        encode(data_type, round(total / divisor))
    }

    fn combine(&self, terms: &[f64], op: &dyn Fn(f64, f64) -> f64) -> f64 {
        let last = terms.len() - 1;
        if last == 0 {
            return terms[0];
        }
        let (left, right) = terms.split_at(if self.pairwise { 1 << last.ilog2() } else { last });
        op(self.combine(left, op), self.combine(right, op))
    }
}
