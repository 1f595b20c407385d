//! The one loop behind every reduction, and the choice of its instance.
//!
//! A block of elements stays in registers while it meets each source and goes to each destination.
//! So one instance serves any number of both, and memory is passed over once.

use half::{bf16, f16};

use super::Term;
use super::isa::{Baseline, Isa, LINE, Level};
use super::number::{Accumulator, Number, map};
use crate::schedule::Form;
use crate::{DataType, F8E4M3, F8E5M2, Op};

/// The bytes of accumulators in a large block: four AVX-512 registers, or eight of AVX2.
pub(super) const LARGE_BLOCK: usize = 256;
const SMALL_BLOCK: usize = 32;

/// What a kernel works on.
pub(super) struct Pass<'a> {
    pub first: &'a Term,
    pub others: &'a [Term],
    pub destinations: &'a [*mut u8],
    pub result: Form,
    pub op: &'a Op,
    /// At least 1.
    pub ranks: u32,
    /// Whether large blocks stream into the first destination.
    pub streaming: bool,
}

pub(super) trait Operator {
    /// Whether values are multiplied on the way in, or divided on the way out.
    const SCALES: bool = false;

    fn combine<A: Accumulator>(left: A, right: A) -> A;
}

macro_rules! operators {
    ($($name:ident: $method:ident, scales $scales:literal;)*) => {$(
        struct $name;

        impl Operator for $name {
            const SCALES: bool = $scales;

            #[inline(always)]
            fn combine<A: Accumulator>(left: A, right: A) -> A {
                left.$method(right)
            }
        }
    )*};
}

operators! {
    Sum: add, scales false;
    Prod: multiply, scales false;
    Max: larger, scales false;
    Min: smaller, scales false;
    ScaledSum: add, scales true;
}

/// Reads `N` elements from byte `at` of `term`, scaled as the operator wants them.
///
/// # Safety
/// They must be readable.
#[cfg_attr(not(debug_assertions), inline(always))]
unsafe fn load<T: Number, O: Operator, const N: usize>(
    isa: impl Isa,
    pass: &Pass<'_>,
    term: &Term,
    at: usize,
) -> [T::Wide; N] {
    // SAFETY: the caller vouches for the memory, and any bits are a valid `T`.
    let values = T::widen_all(isa, unsafe { term.data.add(at).cast::<[T; N]>().read_unaligned() });
    if !O::SCALES {
        return values;
    }
    match *pass.op {
        Op::PreMulSum(scalar) if term.own => {
            let factor = bytemuck::pod_read_unaligned::<T>(&scalar.to_bytes()[..size_of::<T>()]);
            let factor = factor.widen();
            T::widen_all(isa, T::narrow_all(isa, map(values, |value| value.multiply(factor))))
        }
        Op::Avg if term.form == Form::Raw => map(values, |value| value.share(pass.ranks)),
        _ => values,
    }
}

/// Reduces as many blocks of `N` elements as fit between two byte offsets, and says where it ended.
///
/// # Safety
/// The range must be readable in each source and writable in each destination. To stream, it must
/// start on a line of the first destination.
#[inline(always)]
pub(super) unsafe fn sweep<T: Number, O: Operator, const N: usize>(
    isa: impl Isa,
    pass: &Pass<'_>,
    start: usize,
    end: usize,
) -> usize {
    let block = size_of::<[T; N]>();
    let streaming = block >= LINE && pass.streaming;
    let (streamed, stored) = pass.destinations.split_at(usize::from(streaming));
    let mut at = start;
    while end - at >= block {
        // SAFETY: the block lies within the range, as for every access below.
        let mut total = unsafe { load::<T, O, N>(isa, pass, pass.first, at) };
        for term in pass.others {
            // SAFETY: as above.
            let values = unsafe { load::<T, O, N>(isa, pass, term, at) };
            let mut lane = 0;
            while lane < N {
                total[lane] = O::combine(total[lane], values[lane]);
                lane += 1;
            }
        }
        if O::SCALES && matches!(pass.op, Op::Avg) && pass.result == Form::Final {
            total = map(total, |sum| sum.average(pass.ranks));
        }
        let result = T::narrow_all(isa, total);
        for destination in stored {
            // SAFETY: as above.
            unsafe { destination.add(at).cast::<[T; N]>().write_unaligned(result) };
        }
        if let [destination] = streamed {
            for line in 0..block / LINE {
                let (from, offset) = (result.as_ptr().cast::<u8>(), line * LINE);
                // SAFETY: as above; a block is whole lines, and the fence follows.
                unsafe { isa.stream(from.add(offset), destination.add(at + offset)) };
            }
        }
        at += block;
    }
    if streaming {
        isa.fence();
    }
    at
}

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
    /// Takes whole large blocks, and says where it ended.
    pub bulk: unsafe fn(&Pass<'_>, usize, usize) -> usize,
    /// Takes what is left at either end.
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
            // An x86-64 CPU without AVX2 is too rare to pay for a third set of large loops.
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
                    Op::Sum => kernel!(level, $unsigned, Sum),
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
}
