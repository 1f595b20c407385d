//! Collective communication between GPUs and CPUs, on one host or a cluster.
//!
//! Each rank of a job makes a [`Communicator`], and all make the same calls on it. Under a
//! launcher, that is [`Communicator::from_env`]. Here the ranks are threads:
//!
//! ```
//! use ccl::{Builder, Op};
//!
//! let ranks = Builder::local(3)?.into_iter().map(|builder| {
//!     std::thread::spawn(|| {
//!         let comm = builder.build()?;
//!         let mut data = [comm.rank() as f32, 1.0];
//!         comm.all_reduce(&mut data, Op::Sum)?;
//!         Ok::<_, ccl::Error>(data)
//!     })
//! });
//! for rank in ranks.collect::<Vec<_>>() {
//!     assert_eq!(rank.join().unwrap()?, [3.0, 3.0]);
//! }
//! # Ok::<(), ccl::Error>(())
//! ```

// The modules are layers, and each imports only from those before it:
//
//     sys < settings < logging, machine < bootstrap < transports < one_sided, planning, shape
//         < host, gpu
//
// Modules that share a layer do not import each other. `cargo xtask test layers` checks this.

mod bootstrap;
#[cfg(feature = "gpu")]
pub mod gpu;
mod host;
#[doc(hidden)]
pub mod logging;
pub mod machine;
mod one_sided;
pub mod planning;
mod settings;
mod shape;
mod sys;
pub mod transports;

pub use bootstrap::{Builder, Canceller, Child, Connecting, RunningCommunicator, UniqueId};
pub use ccl_core::{
    CallRecord, CallTotals, DataType, Element, Error, ErrorKind, F8E4M3, F8E5M2, Op, Reduction,
    Result, Scalar, Statistics, bf16, f16,
};
pub use host::{
    Buffers, Communicator, Handle, HostBuffer, HostElement, Pending, Request, Scope, ScopedHandle,
    Window,
};
#[doc(inline)]
pub use logging::init_logger;
#[doc(hidden)]
pub use settings::Parameter;
pub use settings::{CallFilter, IpFamily, NameFilter, Secret, Settings, Variable};

/// Calls as plain values, for runtimes that manage their own buffers. See
/// [`Communicator::run_raw`].
pub mod raw {
    pub use ccl_core::executor::MAX_GROUP_CALLS;
    pub use ccl_core::{
        Call, Collective, Counts, CustomOp, MAX_RANKS, OneSidedCall, RawBuffers, Side,
    };

    pub use crate::host::RawWindow;
    #[doc(hidden)]
    pub use crate::shape::fit;
}
