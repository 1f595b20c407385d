//! Runs tests as real processes.
//!
//! ```ignore
//! #[test]
//! fn sums() {
//!     support::Ranks::new(3).run(|rank| {
//!         let comm = ccl::Communicator::from_env().unwrap();
//!         assert_eq!(comm.rank(), rank);
//!     });
//! }
//! ```

// Each test program uses a part of this.
#![allow(dead_code, unused_imports)]

pub mod batches;
pub mod host;
mod hosts;
mod library;
pub mod one_sided;
mod process;
mod ranks;
pub mod reference;
mod user;
pub mod values;

pub use hosts::Hosts;
pub use library::compile;
pub use process::{DEADLINE, Exit, Process};
pub use ranks::{Job, Ranks};
pub use user::become_ordinary;
