//! AVX2 and AVX-512.

use core::arch::x86_64::*;

use half::f16;

use super::isa::Isa;
use super::number::{Number, map};
use super::sweep::{Operator, Pass, sweep};

/// Whether CPUID reports all of `leaf_1` (in ECX) and `leaf_7` (in EBX), and the operating system
/// saves all of `registers`.
// `__cpuid` is safe only in newer compilers than our oldest.
#[allow(unused_unsafe)]
fn supports(leaf_1: u32, leaf_7: u32, registers: u64) -> bool {
    const OSXSAVE: u32 = 1 << 27;
    let leaf_1 = leaf_1 | OSXSAVE;
    // SAFETY: every x86-64 CPU has CPUID, and XGETBV runs only once OSXSAVE is known to be set.
    unsafe {
        __cpuid(0).eax >= 7
            && __cpuid(1).ecx & leaf_1 == leaf_1
            && __cpuid_count(7, 0).ebx & leaf_7 == leaf_7
            && _xgetbv(0) & registers == registers
    }
}

// Bits of CPUID leaf 1.
const FMA: u32 = 1 << 12;
const AVX: u32 = 1 << 28;
const F16C: u32 = 1 << 29;
// Bits of CPUID leaf 7.
const AVX2: u32 = 1 << 5;
const AVX512_F_DQ_BW_VL: u32 = 1 << 16 | 1 << 17 | 1 << 30 | 1 << 31;
// Bits of XCR0.
const YMM_STATE: u64 = 0x06;
const ZMM_STATE: u64 = 0xE6;

macro_rules! instruction_set {
    (
        $name:ident: $features:literal if $supported:expr;
        $floats:ty, $halves:ty, $widen:ident, $narrow:ident, $stream:ident
    ) => {
        #[derive(Clone, Copy, Debug)]
        pub(super) struct $name(());

        impl $name {
            const LANES: usize = size_of::<$floats>() / size_of::<f32>();

            pub(super) fn detect() -> Option<Self> {
                $supported.then_some(Self(()))
            }

            /// [`sweep`], compiled for this instruction set.
            ///
            /// # Safety
            /// As for [`sweep`], and [`Self::detect`] must have succeeded.
            #[target_feature(enable = $features)]
            pub(super) unsafe fn sweep<T: Number, O: Operator, const N: usize>(
                pass: &Pass<'_>,
                start: usize,
                end: usize,
            ) -> usize {
                // SAFETY: passed on from the caller.
                unsafe { sweep::<T, O, N>(Self(()), pass, start, end) }
            }
        }

        impl Isa for $name {
            #[inline(always)]
            fn widen_f16<const N: usize>(self, values: [f16; N]) -> [f32; N] {
                let mut wide = [0.0; N];
                let (from, to) = (values.as_ptr().cast::<$halves>(), wide.as_mut_ptr());
                for index in 0..N / Self::LANES {
                    // SAFETY: `self` proves the instruction, and both arrays hold this vector.
                    unsafe {
                        let vector = $widen(from.add(index).read_unaligned());
                        to.cast::<$floats>().add(index).write_unaligned(vector);
                    }
                }
                wide
            }

            #[inline(always)]
            fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [f16; N] {
                let (values, mut narrow) = (map(values, f32::narrow), [f16::ZERO; N]);
                let (from, to) = (values.as_ptr().cast::<$floats>(), narrow.as_mut_ptr());
                for index in 0..N / Self::LANES {
                    // SAFETY: `self` proves the instruction, and both arrays hold this vector.
                    unsafe {
                        let vector = from.add(index).read_unaligned();
                        let vector = $narrow::<_MM_FROUND_TO_NEAREST_INT>(vector);
                        to.cast::<$halves>().add(index).write_unaligned(vector);
                    }
                }
                narrow
            }

            #[inline(always)]
            unsafe fn stream(self, from: *const u8, to: *mut u8) {
                for index in 0..super::isa::LINE / size_of::<$floats>() {
                    // SAFETY: `self` proves the instruction, and the caller vouches for the lines.
                    unsafe {
                        let vector = from.cast::<$floats>().add(index).read_unaligned();
                        $stream(to.cast::<$floats>().add(index).cast(), vector);
                    }
                }
            }

            #[inline(always)]
            fn fence(self) {
                // SAFETY: every x86-64 CPU has SSE.
                unsafe { _mm_sfence() }
            }
        }
    };
}

instruction_set! {
    Avx2: "avx2,f16c" if supports(AVX | F16C, AVX2, YMM_STATE);
    __m256, __m128i, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm256_stream_ps
}

instruction_set! {
    Avx512: "avx512f,avx512dq,avx512bw,avx512vl"
        if supports(AVX | F16C | FMA, AVX2 | AVX512_F_DQ_BW_VL, ZMM_STATE);
    __m512, __m256i, _mm512_cvtph_ps, _mm512_cvtps_ph, _mm512_stream_ps
}
