//! Decides what each rank does in a call, without moving any data.
//!
//! Each module imports only from those before it: `topology`, `schedule`, `algorithm`, and then
//! `plan` and `verify`.

#![forbid(unsafe_code)]

pub mod algorithm;
pub mod plan;
pub mod schedule;
pub mod topology;
#[doc(hidden)]
pub mod verify;
