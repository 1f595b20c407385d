//! The socket code that ccl's bootstrap and back ends share. It serves ccl's own crates, and may
//! change in any release.

mod error;

pub use error::system_error;
