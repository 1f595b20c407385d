//! Turns calls into the kernels' arguments, and orders launches across streams.

pub mod fused;
pub mod group;
pub mod interpreted;
mod links;
pub mod ll_schedule;
pub mod messages;
mod order;

pub use links::Links;
pub use order::{Capture, Order};
