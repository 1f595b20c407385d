//! Transports behind the C table of `include/ccl_transport.h`.
//!
//! [`export_transport!`](crate::export_transport) puts a Rust transport behind such a table, and
//! [`Plugin`] makes a [`Transport`] of anyone's table.

mod export;
mod import;
mod setup;
mod status;
mod table;

use core::ffi::CStr;

#[doc(hidden)]
pub use export::{CatchPanic, table_of};
pub use import::Plugin;
pub use setup::Setup;
pub use table::{ENTRY_SYMBOL, Entry, Table, VERSION};

use crate::Result;
use crate::transport::Transport;

/// A transport that can be exported as a plugin.
pub trait Open: Transport + Sized {
    /// The name that settings know it by: lower-case letters, digits, `-` and `_`.
    const NAME: &'static CStr;

    /// Makes the transport for one rank of one communicator.
    fn open(setup: &Setup) -> Result<Self>;
}

/// Exports a type that implements [`plugin::Open`](crate::plugin::Open) from a `cdylib`, which
/// `CCL_PLUGINS` can then name. A panic in the transport becomes an error, and its log records
/// reach the application's logger.
#[macro_export]
macro_rules! export_transport {
    ($transport:ty) => {
        /// The entry point of `ccl_transport.h`.
        #[unsafe(no_mangle)]
        pub extern "C" fn ccl_transport_plugin(_version: u32) -> *const $crate::plugin::Table {
            struct Unwinding;
            impl $crate::plugin::CatchPanic for Unwinding {
                fn catch<R>(
                    work: impl FnOnce() -> R,
                ) -> ::std::result::Result<R, ::std::boxed::Box<dyn ::std::any::Any + Send>>
                {
                    ::std::panic::catch_unwind(::std::panic::AssertUnwindSafe(work))
                }
            }
            static TABLE: $crate::plugin::Table =
                $crate::plugin::table_of::<$transport, Unwinding>();
            &raw const TABLE
        }
    };
}
