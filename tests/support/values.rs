//! Test data whose reduction has the same bits in every order, and that reduction. It shares no
//! arithmetic with the library.

use std::ops::Range;

use ccl_core::{DataType, Op, Scalar, split_mix64};

/// Data repeats after this many elements, which keeps large buffers cheap to make. It is a prime,
/// so that a chunk in the wrong place shows.
const PERIOD: usize = 251;

/// Every rank and process draws the same numbers from the same key.
#[derive(Clone, Debug)]
pub struct Random {
    seed: u64,
    draws: u64,
}

impl Random {
    pub fn new(key: &[u64]) -> Self {
        Self { seed: key.iter().fold(0, |seed, word| split_mix64(seed, 0) ^ word), draws: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.draws += 1;
        split_mix64(self.seed, self.draws - 1)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.bits() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// The layout of a float type.
#[derive(Clone, Copy)]
struct Float {
    exponent_bits: i32,
    fraction_bits: i32,
}

impl Float {
    fn of(data_type: DataType) -> Option<Self> {
        let (exponent_bits, fraction_bits) = match data_type {
            DataType::F8E4M3 => (4, 3),
            DataType::F8E5M2 => (5, 2),
            DataType::F16 => (5, 10),
            DataType::BF16 => (8, 7),
            DataType::F32 => (8, 23),
            DataType::F64 => (11, 52),
            _ => return None,
        };
        Some(Self { exponent_bits, fraction_bits })
    }

    /// The nearest value's bits. It must be in range.
    fn encode(self, value: f64) -> u64 {
        if self.fraction_bits == 52 {
            return value.to_bits();
        }
        let lowest = 2 - (1 << (self.exponent_bits - 1));
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(lowest);
        let steps = (value.abs() * 2_f64.powi(self.fraction_bits - exponent)).round_ties_even();
        let sign = u64::from(value.is_sign_negative()) << (self.exponent_bits + self.fraction_bits);
        sign | ((((exponent - lowest) as u64) << self.fraction_bits) + steps as u64)
    }
}

/// The inputs of all ranks for one call.
pub struct Values {
    pub seed: u64,
    pub ranks: usize,
    pub data_type: DataType,
    /// The operator's name, or `None` for a call that only moves data.
    pub op: Option<&'static str>,
}

impl Values {
    pub fn op_on(&self, rank: usize) -> Op {
        match self.op {
            None | Some("sum") => Op::Sum,
            Some("prod") => Op::Prod,
            Some("max") => Op::Max,
            Some("min") => Op::Min,
            Some("avg") => Op::Avg,
            Some("mulsum") => {
                let factor = self.factor(rank);
                let bits = Float::of(self.data_type)
                    .map_or(factor as u64, |float| float.encode(factor as f64));
                Op::PreMulSum(Scalar::from_bytes(self.data_type, &bits.to_le_bytes()).unwrap())
            }
            Some(other) => panic!("{other} is no operator"),
        }
    }

    /// The bytes of these elements of a rank's input.
    pub fn input(&self, rank: usize, elements: Range<usize>) -> Vec<u8> {
        self.repeat(elements, |index| match Float::of(self.data_type) {
            Some(float) if self.op.is_some() => float.encode(self.floats(float, index)[rank]),
            _ => self.any_bits(rank, index),
        })
    }

    /// The bytes of these elements, reduced over all ranks.
    pub fn reduced(&self, elements: Range<usize>) -> Vec<u8> {
        self.repeat(elements, |index| match Float::of(self.data_type) {
            Some(float) => float.encode(self.reduce_floats(self.floats(float, index))),
            None => self.reduce_integers(index),
        })
    }

    fn repeat(&self, elements: Range<usize>, bits: impl Fn(usize) -> u64) -> Vec<u8> {
        let size = self.data_type.size();
        let mut period = Vec::new();
        for index in elements.clone().take(PERIOD) {
            period.extend_from_slice(&bits(index % PERIOD).to_le_bytes()[..size]);
        }
        let mut bytes = period.repeat(elements.len().div_ceil(PERIOD));
        bytes.truncate(elements.len() * size);
        bytes
    }

    fn any_bits(&self, rank: usize, index: usize) -> u64 {
        // Odd factors keep a product from ending as zero.
        Random::new(&[self.seed, (rank * PERIOD + index) as u64]).bits()
            | u64::from(self.op == Some("prod"))
    }

    /// What a rank's values are multiplied by.
    fn factor(&self, rank: usize) -> i64 {
        if self.op == Some("mulsum") {
            [2, -1, 1, -2][(rank + self.seed as usize % 4) % 4]
        } else {
            1
        }
    }

    /// One element of every rank. No sum or product of any of them needs rounding.
    fn floats(&self, float: Float, index: usize) -> Vec<f64> {
        let mut random = Random::new(&[self.seed, index as u64]);
        let exact_up_to = 2_usize << float.fraction_bits;
        let mut room = exact_up_to;
        let mut column = vec![0.0; self.ranks];
        // If the type has too few bits for all ranks to contribute, the first rank rotates.
        let first = random.below(self.ranks);
        for turn in 0..self.ranks {
            let rank = (first + turn) % self.ranks;
            let magnitude = match self.op {
                Some("max" | "min") => random.below(exact_up_to),
                Some("prod") => {
                    let factor = 1 + random.below(room.min(3));
                    room /= factor;
                    factor
                }
                _ => {
                    let weight = self.factor(rank).unsigned_abs() as usize;
                    let fair_share = (exact_up_to / self.ranks).max(2);
                    let term = random.below(fair_share.min(room) / weight + 1);
                    room -= term * weight;
                    term
                }
            };
            column[rank] =
                if random.below(2) == 0 { magnitude as f64 } else { -(magnitude as f64) };
        }
        column
    }

    fn reduce_floats(&self, column: Vec<f64>) -> f64 {
        let terms = column.into_iter().enumerate().map(|(rank, x)| x * self.factor(rank) as f64);
        let total = match self.op {
            Some("prod") => terms.reduce(|left, right| left * right),
            Some("max") => terms.max_by(f64::total_cmp),
            Some("min") => terms.min_by(f64::total_cmp),
            _ => terms.reduce(|left, right| left + right),
        };
        match (self.op, total.unwrap()) {
            (Some("avg"), sum) if self.data_type == DataType::F64 => sum / self.ranks as f64,
            (Some("avg"), sum) => (sum as f32 / self.ranks as f32).into(),
            (_, total) => total,
        }
    }

    fn reduce_integers(&self, index: usize) -> u64 {
        let unused = 128 - 8 * self.data_type.size();
        let signed = self.data_type.name().starts_with("int");
        let wrap = |x: i128| {
            if signed { x << unused >> unused } else { ((x as u128) << unused >> unused) as i128 }
        };
        let term =
            |rank| wrap(i128::from(self.any_bits(rank, index)) * i128::from(self.factor(rank)));
        let terms = (0..self.ranks).map(term);
        let total = match self.op {
            Some("prod") => terms.fold(1, i128::wrapping_mul),
            Some("max") => terms.max().unwrap(),
            Some("min") => terms.min().unwrap(),
            Some("avg") => wrap(terms.sum()) / self.ranks as i128,
            _ => terms.sum(),
        };
        total as u64
    }
}
