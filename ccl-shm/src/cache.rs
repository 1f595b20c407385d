//! Prefetch hints and non-temporal copies. None of this changes what any load returns.

use ccl_core::reduce::{Reducer, Term};
use ccl_core::schedule::Form;
use ccl_core::{DataType, Op};

pub const LINE: usize = 64;

/// One address in each cache line of the `len` bytes at `start`, which begins a line.
#[inline]
pub fn lines(start: *mut u8, len: usize) -> impl Iterator<Item = *mut u8> {
    (0..len.div_ceil(LINE)).map(move |line| start.wrapping_add(line * LINE))
}

macro_rules! prefetch {
    ($at:expr, $x86:literal, $arm:literal) => {
        // SAFETY: a prefetch never faults, and a processor that lacks one ignores it.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86, in(reg) $at, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($arm, in(reg) $at, options(nostack, preserves_flags, readonly));
        }
    };
}

/// Prefetches the line at `at`, which may be any address.
#[inline]
pub fn prefetch_read(at: *mut u8) {
    prefetch!(at.addr(), "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

/// Prefetches the line at `at` for ownership, so that a store there does not stall.
#[inline]
pub fn prefetch_write(at: *mut u8) {
    prefetch!(at.addr(), "prefetchw [{}]", "prfm pstl1keep, [{}]");
}

/// Copies `len` bytes, with non-temporal stores if `streaming`. Later stores are ordered after the
/// copy.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize, streaming: bool) {
    let source = Term { data: from, form: Form::Final, own: false };
    // SAFETY: passed on from the caller.
    unsafe {
        Reducer::new(DataType::U8, Op::Sum, 1).run(&[source], &[to], len, Form::Final, streaming)
    }
}
