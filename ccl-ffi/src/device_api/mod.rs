//! The structs of NCCL's device API. Programs compile NVIDIA's headers into their own kernels, so
//! ccl supplies only memory in the layout that each release expects.

mod layout;
mod requirements;

pub use layout::{Barriers, Contents, Layout};
pub use requirements::{Requirements, Resource};

use std::ffi::c_int;

/// `ncclTeam_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Team {
    pub ranks: c_int,
    pub rank: c_int,
    pub stride: c_int,
}

impl Team {
    /// What `rank` of this team is called in a team of stride 1, where the caller is `own`.
    pub fn translate(self, rank: c_int, own: c_int) -> c_int {
        own.wrapping_add(rank.wrapping_sub(self.rank).wrapping_mul(self.stride))
    }
}
