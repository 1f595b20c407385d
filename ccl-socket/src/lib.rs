//! The socket code that ccl's bootstrap and back ends share. It serves ccl's own crates, and may
//! change in any release.

mod error;
mod fork;
pub mod tcp;
pub mod unix;

pub use error::{system_error, system_error_with};
pub use fork::CloseOnFork;
