//! The `no_std` core of ccl. It owns no socket, thread or clock: back ends and embedders supply
//! those, through [`transport::Transport`] and [`Exchange`].
//!
//! Items hidden from this documentation are for ccl's own crates, and may change in any release.

// The folders are layers, and each imports only from those before it:
//
//     types < reduce < planning < transport < control < executor, one_sided < testing
//
// Of planning, `transport` uses only `topology`, in its router. `control` uses only `types`.
// This file holds the public paths. Code in the crate names items by their folders instead.

#![no_std]

extern crate alloc;
#[cfg(any(test, feature = "conformance"))]
extern crate std;

// For the `ccl` crate of the same release. It changes with the protocol.
#[doc(hidden)]
pub mod control;
pub mod executor;
#[doc(hidden)]
pub mod one_sided;
mod planning;
#[doc(hidden)]
pub mod reduce;
mod testing;
pub mod transport;
mod types;

pub use planning::topology::{Proximity, Topology};
pub use planning::{algorithm, plan};
#[doc(hidden)]
pub use planning::{schedule, verify};
#[cfg(feature = "conformance")]
pub use testing::conformance;
#[cfg(feature = "simulator")]
pub use testing::simulator;
#[doc(hidden)]
pub use testing::split_mix64;
pub use transport::link::Link;
pub use transport::router::Router;
#[doc(hidden)]
pub use types::{
    Activity, ChildCall, ExhaustiveCollective, MAX_SPANS, Meter, Occupancy, ReplayWait, Span,
    TracePage, Tracer, excerpt,
};
pub use types::{
    Call, CallRecord, CallTotals, Collective, Counts, CustomOp, DataType, Element, Error,
    ErrorKind, Exchange, F8E4M3, F8E5M2, Health, Journal, MAX_RANKS, OneSidedCall, Op, RawBuffers,
    Reduction, Result, Scalar, Side, Signature, Statistics, bf16, f16,
};

/// Transports behind the C table of `include/ccl_transport.h`.
///
/// [`export_transport!`](crate::export_transport) puts a Rust transport behind such a table, and
/// [`Plugin`](plugin::Plugin) wraps any such table as a [`Transport`](transport::Transport).
pub mod plugin {
    #[doc(hidden)]
    pub use crate::transport::plugin::{CatchPanic, table_of};
    pub use crate::transport::plugin::{ENTRY_SYMBOL, Entry, Open, Plugin, Setup, Table, VERSION};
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
