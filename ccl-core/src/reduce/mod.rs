//! Reduces and copies host memory, with vector code picked at run time.
//!
//! - Sources are folded from the left, without fused multiply-add. Integers wrap.
//! - Floats narrower than `f32` accumulate in `f32` and round to nearest even once per step. The
//!   8-bit floats saturate.
//! - A NaN that arithmetic gives has all bits set but the sign.
//! - [`Op::PreMulSum`] multiplies a rank's own input by the scalar and rounds it to the element type.
//! - [`Op::Avg`] of floats scales raw values by 2^-k, with k = ceil(log2 ranks), and divides the
//!   final sum by ranks * 2^-k. Of integers, it divides the final sum toward zero.

mod isa;
mod kernel;
mod number;
mod sweep;
#[cfg(test)]
mod tests;
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
mod x86;

use self::isa::{LINE, Level};
use self::kernel::{Kernel, LARGE_BLOCK};
use self::sweep::Pass;
pub use crate::types::Term;
use crate::types::{DataType, Form, MAX_RANKS, Op};

/// From this many bytes on, it pays to align the first destination to a cache line first.
const ALIGN_FROM: usize = 2048;

/// Runs the steps of one call.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    kernel: Kernel,
    level: Level,
    data_type: DataType,
    op: Op,
    ranks: u32,
}

impl Reducer {
    /// For a call among `ranks` ranks.
    ///
    /// # Panics
    /// If `ranks` is 0 or above [`MAX_RANKS`].
    #[inline]
    pub fn new(data_type: DataType, op: Op, ranks: usize) -> Self {
        Self::with_level(Level::best(), data_type, op, ranks)
    }

    #[inline]
    fn with_level(level: Level, data_type: DataType, op: Op, ranks: usize) -> Self {
        assert!((1..=MAX_RANKS).contains(&ranks), "the rank count is out of range");
        let kernel = Kernel::select(level, data_type, &op);
        Self { kernel, level, data_type, op, ranks: ranks as u32 }
    }

    /// Combines sources in a fixed tree, not from the left. Of `n` sources, its left subtree takes
    /// the largest power of two below `n`. A step may have at most [`MAX_RANKS`] sources.
    #[must_use]
    pub fn pairwise(mut self) -> Self {
        // Up to three sources, the tree is the same as a left fold.
        if self.ranks > 3
            && let Some(kernel) = Kernel::select_pairwise(self.level, self.data_type, &self.op)
        {
            self.kernel = kernel;
        }
        self
    }

    /// Whether a step with this one source leaves its bytes as they are.
    #[inline]
    pub fn is_copy(&self, source: &Term, result: Form) -> bool {
        match self.op {
            _ if source.form == Form::Final => true,
            Op::PreMulSum(_) => !source.own,
            Op::Avg => source.form == result || self.ranks == 1,
            Op::Sum | Op::Prod | Op::Max | Op::Min | Op::Custom(_) => true,
        }
    }

    /// Reduces `bytes` of each source, in order, into every destination. `streaming` asks that
    /// the stores into the first destination bypass the cache; they are fenced on return.
    ///
    /// # Safety
    /// `bytes` must be a whole number of elements, readable at each source and writable at each
    /// destination. Any alignment will do. A destination may equal a source, but may overlap
    /// nothing otherwise. If another process writes a source meanwhile, only the result is wrong.
    #[inline]
    pub unsafe fn run(
        &self,
        sources: &[Term],
        destinations: &[*mut u8],
        bytes: usize,
        result: Form,
        streaming: bool,
    ) {
        let [first, others @ ..] = sources else { return };
        let (op, ranks) = (&self.op, self.ranks);
        let pass = || Pass { first, others, destinations, result, op, ranks, streaming };
        // SAFETY: passed on from the caller.
        unsafe {
            if !(others.is_empty() && self.is_copy(first, result)) {
                if let Op::Custom(op) = op {
                    op.run(sources, destinations, bytes);
                } else if bytes < self.kernel.large_block {
                    (self.kernel.edge)(&pass(), 0, bytes);
                } else {
                    run_kernel(self.kernel, self.data_type.size(), pass(), bytes);
                }
            } else if bytes < ALIGN_FROM {
                copy_to_each(first.data, destinations, bytes);
            } else {
                copy_large(self.level, pass(), bytes);
            }
        }
    }
}

/// Prefetches the `bytes` at `start`, which may be any address.
#[inline]
pub(crate) fn prefetch(start: *const u8, bytes: usize) {
    (0..bytes).step_by(LINE).for_each(|at| isa::prefetch(start.wrapping_add(at)));
}

/// # Safety
/// As for [`Reducer::run`].
#[inline]
unsafe fn copy_to_each(source: *const u8, destinations: &[*mut u8], bytes: usize) {
    // SAFETY: passed on from the caller.
    destinations.iter().for_each(|&destination| unsafe { copy(source, destination, bytes) });
}

/// # Safety
/// As for [`Reducer::run`].
#[inline(always)]
pub(crate) unsafe fn copy(source: *const u8, destination: *mut u8, bytes: usize) {
    if source == destination {
        return;
    }
    // SAFETY: the caller vouches for both ranges, which are apart since they are not equal.
    unsafe {
        let part = |at, len| destination.add(at).copy_from_nonoverlapping(source.add(at), len);
        // Two moves of a known size take less time than a call.
        let ends = |len| {
            part(0, len);
            part(bytes - len, len);
        };
        match bytes {
            0 => {}
            4..8 => ends(4),
            8..16 => ends(8),
            16..32 => ends(16),
            32..=64 => ends(32),
            _ => part(0, bytes),
        }
    }
}

/// # Safety
/// As for [`Reducer::run`], with one source.
unsafe fn copy_large(level: Level, pass: Pass<'_>, bytes: usize) {
    let source = pass.first.data;
    let copies = pass.destinations.iter().filter(|to| to.cast_const() != source).count();
    // SAFETY: passed on from the caller.
    unsafe {
        if copies + usize::from(pass.streaming) > 1 {
            // A sum of one term is a copy, and this one streams and reads its source only once.
            run_kernel(Kernel::select(level, DataType::U8, &Op::Sum), 1, pass, bytes);
        } else {
            copy_to_each(source, pass.destinations, bytes);
        }
    }
}

/// # Safety
/// As for [`Reducer::run`], with a kernel for elements of `size` bytes.
unsafe fn run_kernel(kernel: Kernel, size: usize, mut pass: Pass<'_>, bytes: usize) {
    const { assert!(ALIGN_FROM >= LINE + LARGE_BLOCK) };
    let Some(leader) = pass.destinations.first() else { return };
    let gap = leader.addr().wrapping_neg() % LINE;
    let aligns = bytes >= ALIGN_FROM && gap & (size - 1) == 0;
    let start = if aligns { gap } else { 0 };
    pass.streaming &= aligns;
    // SAFETY: the three ranges tile the caller's, and the bulk streams only from a line's start.
    unsafe {
        if start > 0 {
            (kernel.edge)(&pass, 0, start);
        }
        let at = (kernel.bulk)(&pass, start, bytes);
        if at < bytes {
            (kernel.edge)(&pass, at, bytes);
        }
    }
}
