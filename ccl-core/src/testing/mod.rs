//! Test harnesses: the conformance suite for transports, and the job simulator.

#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "simulator")]
pub mod simulator;
