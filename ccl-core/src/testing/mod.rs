//! Test harnesses: the conformance suite for transports, the job simulator, and random numbers.

#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "simulator")]
pub mod simulator;
mod split_mix;

pub use split_mix::split_mix64;
