//! Instruction sets, with the operations that the compiler's vectorizer cannot generate itself.

use half::f16;

use super::number::{Number, map};

/// The size of a cache line, to which streaming stores are aligned.
pub(super) const LINE: usize = 64;

/// Prefetches the cache line at `_at`, which may be any address.
#[inline(always)]
pub(super) fn prefetch(_at: *const u8) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(_at.cast());
    }
}

/// A value of such a type proves that the CPU has the instruction set.
pub(super) trait Isa: Copy {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, values: [f16; N]) -> [f32; N] {
        map(values, f16::widen)
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [f16; N] {
        map(values, f16::narrow)
    }

    /// Writes one cache line, with non-temporal stores if the instruction set has them.
    ///
    /// # Safety
    /// `from` must be readable and `to` writable for a line, and `to` aligned to one. The thread
    /// must call [`Isa::fence`] before anything else touches that line.
    #[inline(always)]
    unsafe fn stream(self, from: *const u8, to: *mut u8) {
        // SAFETY: the caller vouches for both lines.
        unsafe { to.copy_from(from, LINE) }
    }

    /// Orders earlier streaming stores before later stores.
    #[inline(always)]
    fn fence(self) {}
}

/// What every CPU of the target has: NEON on aarch64, SSE2 on x86-64.
#[derive(Clone, Copy, Debug)]
pub(super) struct Baseline;

impl Isa for Baseline {}

/// An instruction set that this CPU has, as a run-time value.
#[derive(Clone, Copy, Debug)]
pub(super) enum Level {
    Baseline,
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    Avx2(super::x86::Avx2),
    #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
    Avx512(super::x86::Avx512),
}

impl Level {
    /// The instruction sets of this CPU, the best last.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let levels = core::iter::once(Self::Baseline);
        #[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
        let levels = levels
            .chain(super::x86::Avx2::detect().map(Self::Avx2))
            .chain(super::x86::Avx512::detect().map(Self::Avx512));
        levels
    }

    #[inline]
    pub(super) fn best() -> Self {
        static BEST: spin::Once<Level> = spin::Once::new();
        *BEST.call_once(|| Self::available().last().unwrap_or(Self::Baseline))
    }
}
