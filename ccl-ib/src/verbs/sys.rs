//! libibverbs' types and functions. They come from the `ibverbs-sys` crate if its feature is on,
//! and otherwise `build.rs` generates them from the system's header.

#[cfg(not(feature = "ibverbs-sys"))]
pub use generated::*;
#[cfg(feature = "ibverbs-sys")]
pub use {generated::IB_UVERBS_QPF_GRH_REQUIRED, generated::verbs_context, ibverbs_sys::*};

#[allow(dead_code, nonstandard_style, unnecessary_transmutes, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));

    /// `ibverbs-sys` hides these fields behind methods of the same names.
    impl ibv_wc {
        pub fn wr_id(&self) -> u64 {
            self.wr_id
        }

        pub fn error(&self) -> Option<(ibv_wc_status::Type, u32)> {
            (self.status != ibv_wc_status::IBV_WC_SUCCESS).then_some((self.status, self.vendor_err))
        }

        pub fn imm_data(&self) -> Option<u32> {
            let has_immediate = self.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
            // SAFETY: both fields of the union are 32-bit integers.
            let immediate = unsafe { self.__bindgen_anon_1.imm_data };
            (self.error().is_none() && has_immediate).then_some(immediate)
        }
    }
}

#[cfg(all(test, feature = "ibverbs-sys"))]
mod tests {
    use super::generated;

    /// The tests on Soft-RoCE run on `ibverbs-sys`, so the methods above are compared with its own.
    #[test]
    fn both_bindings_read_a_completion_alike() {
        for (status, wc_flags) in [(0, 0), (0, 1), (0, 2), (12, 0), (12, 2)] {
            let mut ours = generated::ibv_wc { status, wc_flags, ..Default::default() };
            (ours.wr_id, ours.vendor_err, ours.__bindgen_anon_1.imm_data) = (1 << 40, 0x81, 77);
            // SAFETY: both describe the same C struct, which holds only integers.
            let theirs: ibverbs_sys::ibv_wc = unsafe { std::mem::transmute(ours) };
            assert_eq!(
                (ours.wr_id(), ours.error(), ours.imm_data()),
                (theirs.wr_id(), theirs.error(), theirs.imm_data())
            );
        }
    }
}
