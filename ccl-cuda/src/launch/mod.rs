//! Turns calls into the kernels' arguments, and orders launches across streams.

mod chain;
mod context_order;
pub mod copies;
pub mod fused;
pub mod group;
pub mod interpreted;
mod links;
pub mod ll_schedule;
pub mod messages;
pub mod one_sided;
mod order;
mod tallies;

pub use chain::Capture;
pub use links::Links;
pub use order::Order;
pub use tallies::Tallies;
