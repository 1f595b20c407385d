//! Planning for GPUs: what their executor has, what its kernels cost, and how it runs a schedule.
//!
//! For `ccl-cuda` and the `ccl` command of the same release.

pub mod fused;
pub mod group;
mod limits;
pub mod ll_schedule;
mod model;
mod stages;
#[cfg(test)]
mod tests;

pub use limits::*;
pub(super) use model::GpuModel;
pub use model::{StageCosts, piece_bytes};
pub use stages::{Pass, Stage, passes};
