//! The instances of [`sweep`], and the choice among them.

use half::{bf16, f16};

use super::isa::{Baseline, Level};
use super::number::Number;
use super::sweep::{
    Max, Min, Operator, PairwiseProd, PairwiseSum, Pass, Prod, ScaledSum, Sum, sweep,
};
use crate::types::{DataType, F8E4M3, F8E5M2, Op};

/// The bytes of accumulators in a large block: four AVX-512 registers, or eight of AVX2.
pub(super) const LARGE_BLOCK: usize = 256;
const SMALL_BLOCK: usize = 32;

/// # Safety
/// As for [`sweep`].
unsafe fn sweep_baseline<T: Number, O: Operator, const N: usize>(
    pass: &Pass<'_>,
    start: usize,
    end: usize,
) -> usize {
    // SAFETY: passed on from the caller.
    unsafe { sweep::<T, O, N>(Baseline, pass, start, end) }
}

/// Reduces a whole range in blocks of `N`, then element by element.
///
/// # Safety
/// As for [`sweep`].
unsafe fn finish<T: Number, O: Operator, const N: usize>(
    pass: &Pass<'_>,
    start: usize,
    end: usize,
) {
    // SAFETY: passed on from the caller. Blocks this small do not stream.
    unsafe {
        let at = sweep::<T, O, N>(Baseline, pass, start, end);
        sweep::<T, O, 1>(Baseline, pass, at, end);
    }
}

/// The loops for one type and operator.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    /// The bytes of elements in a large block.
    pub large_block: usize,
    /// Reduces whole large blocks, and returns the offset where it stopped.
    pub bulk: unsafe fn(&Pass<'_>, usize, usize) -> usize,
    /// Reduces the remainder at either end.
    pub edge: unsafe fn(&Pass<'_>, usize, usize),
}

macro_rules! kernel {
    ($level:expr, $number:ty, $operator:ty) => {{
        const WIDE: usize = size_of::<<$number as Number>::Wide>();
        Kernel::of::<$number, $operator, { LARGE_BLOCK / WIDE }, { SMALL_BLOCK / WIDE }>($level)
    }};
}

impl Kernel {
    #[inline(always)]
    fn of<T: Number, O: Operator, const LARGE: usize, const SMALL: usize>(level: Level) -> Self {
        let bulk = match level {
            // An x86-64 CPU without AVX2 is too rare to justify a third set of large loops.
            Level::Baseline if cfg!(target_arch = "x86_64") => sweep_baseline::<T, O, SMALL>,
            Level::Baseline => sweep_baseline::<T, O, LARGE>,
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            Level::Avx2(_) => super::x86::Avx2::sweep::<T, O, LARGE>,
            #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
            Level::Avx512(_) => super::x86::Avx512::sweep::<T, O, LARGE>,
        };
        Self { large_block: size_of::<[T; LARGE]>(), bulk, edge: finish::<T, O, SMALL> }
    }

    pub(super) fn select(level: Level, data_type: DataType, op: &Op) -> Self {
        // Sums and products have the same bits with and without a sign, so they share their loops.
        macro_rules! by_op {
            ($number:ty, $unsigned:ty) => {
                match op {
                    // A custom operator brings its own loop.
                    Op::Sum | Op::Custom(_) => kernel!(level, $unsigned, Sum),
                    Op::Prod => kernel!(level, $unsigned, Prod),
                    Op::Max => kernel!(level, $number, Max),
                    Op::Min => kernel!(level, $number, Min),
                    Op::Avg | Op::PreMulSum(_) => kernel!(level, $number, ScaledSum),
                }
            };
        }
        match data_type {
            DataType::I8 => by_op!(i8, u8),
            DataType::U8 => by_op!(u8, u8),
            DataType::I16 => by_op!(i16, u16),
            DataType::U16 => by_op!(u16, u16),
            DataType::I32 => by_op!(i32, u32),
            DataType::U32 => by_op!(u32, u32),
            DataType::I64 => by_op!(i64, u64),
            DataType::U64 => by_op!(u64, u64),
            DataType::F16 => by_op!(f16, f16),
            DataType::BF16 => by_op!(bf16, bf16),
            DataType::F32 => by_op!(f32, f32),
            DataType::F64 => by_op!(f64, f64),
            DataType::F8E4M3 => by_op!(F8E4M3, F8E4M3),
            DataType::F8E5M2 => by_op!(F8E5M2, F8E5M2),
        }
    }

    /// The loops that combine in a tree, where that can change the result.
    pub(super) fn select_pairwise(level: Level, data_type: DataType, op: &Op) -> Option<Self> {
        macro_rules! by_op {
            ($number:ty) => {
                match op {
                    Op::Sum | Op::Avg | Op::PreMulSum(_) => {
                        Some(kernel!(level, $number, PairwiseSum))
                    }
                    Op::Prod => Some(kernel!(level, $number, PairwiseProd)),
                    Op::Max | Op::Min | Op::Custom(_) => None,
                }
            };
        }
        match data_type {
            DataType::F16 => by_op!(f16),
            DataType::BF16 => by_op!(bf16),
            DataType::F32 => by_op!(f32),
            DataType::F64 => by_op!(f64),
            DataType::F8E4M3 => by_op!(F8E4M3),
            DataType::F8E5M2 => by_op!(F8E5M2),
            _ => None,
        }
    }
}
