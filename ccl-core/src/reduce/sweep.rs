//! The one loop behind every reduction.
//!
//! A block of elements stays in registers from the first source's load to the last store.
//! So one instance serves any number of both, and memory is passed over once.

use core::mem::MaybeUninit;

use super::Term;
use super::isa::{Isa, LINE, prefetch};
use super::number::{Accumulator, Number, map};
use crate::types::{Form, MAX_RANKS, Op};

/// The processor's own prefetcher stops at the end of each page.
const PREFETCH_DISTANCE: usize = 2048;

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
    const SCALES: bool;
    /// Whether sources are combined in a tree, instead of from the left.
    const IS_PAIRWISE: bool;

    fn combine<A: Accumulator>(left: A, right: A) -> A;
}

macro_rules! operators {
    ($($name:ident: $method:ident, scales $scales:literal, pairwise $pairwise:literal;)*) => {$(
        pub(super) struct $name;

        impl Operator for $name {
            const SCALES: bool = $scales;
            const IS_PAIRWISE: bool = $pairwise;

            #[inline(always)]
            fn combine<A: Accumulator>(left: A, right: A) -> A {
                left.$method(right)
            }
        }
    )*};
}

operators! {
    Sum: add, scales false, pairwise false;
    Prod: multiply, scales false, pairwise false;
    Max: larger, scales false, pairwise false;
    Min: smaller, scales false, pairwise false;
    ScaledSum: add, scales true, pairwise false;
    PairwiseSum: add, scales true, pairwise true;
    PairwiseProd: multiply, scales false, pairwise true;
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

#[inline(always)]
fn combine<A: Accumulator, O: Operator, const N: usize>(mut left: [A; N], right: [A; N]) -> [A; N] {
    let mut lane = 0;
    while lane < N {
        left[lane] = O::combine(left[lane], right[lane]);
        lane += 1;
    }
    left
}

/// Combines one block of each source, from the left.
///
/// # Safety
/// As for [`load`], for each source.
#[inline(always)]
unsafe fn fold<T: Number, O: Operator, const N: usize>(
    isa: impl Isa,
    pass: &Pass<'_>,
    at: usize,
) -> [T::Wide; N] {
    // SAFETY: passed on from the caller.
    let mut total = unsafe { load::<T, O, N>(isa, pass, pass.first, at) };
    for term in pass.others {
        // SAFETY: as above.
        total = combine::<_, O, N>(total, unsafe { load::<T, O, N>(isa, pass, term, at) });
    }
    total
}

/// Combines one block of each source in pairs, as a binary counter carries: while bit `level` of
/// a source's index is set, a subtree of 2^`level` earlier sources waits for it.
///
/// # Safety
/// As for [`load`], for each source.
#[inline(always)]
unsafe fn tree<T: Number, O: Operator, const N: usize>(
    isa: impl Isa,
    pass: &Pass<'_>,
    at: usize,
) -> [T::Wide; N] {
    let mut waiting = [MaybeUninit::<[T::Wide; N]>::uninit(); MAX_RANKS.ilog2() as usize + 1];
    let (mut index, mut term) = (0_usize, pass.first);
    loop {
        // SAFETY: passed on from the caller.
        let mut total = unsafe { load::<T, O, N>(isa, pass, term, at) };
        let next = pass.others.get(index);
        let mut carries = if next.is_some() { index & !(index + 1) } else { index };
        while carries != 0 {
            // SAFETY: this level was written when its bit of the index was set.
            let left = unsafe { waiting[carries.trailing_zeros() as usize].assume_init() };
            total = combine::<_, O, N>(left, total);
            carries &= carries - 1;
        }
        let Some(next) = next else { return total };
        (index, term) = (index + 1, next);
        waiting[index.trailing_zeros() as usize].write(total);
    }
}

/// Reduces as many blocks of `N` elements as fit between two byte offsets, and returns the end.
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
        if block >= LINE && end - at > PREFETCH_DISTANCE {
            let sources = core::iter::once(pass.first).chain(pass.others).map(|term| term.data);
            for data in sources.chain(stored.first().map(|first| first.cast_const())) {
                for line in 0..block / LINE {
                    prefetch(data.wrapping_add(at + PREFETCH_DISTANCE + line * LINE));
                }
            }
        }
        // SAFETY: the block lies within the range, as for every access below.
        let mut total = unsafe {
            if O::IS_PAIRWISE {
                tree::<T, O, N>(isa, pass, at)
            } else {
                fold::<T, O, N>(isa, pass, at)
            }
        };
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
