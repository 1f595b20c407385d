//! What the host and the kernels share, and loading the kernels.

pub mod abi;
mod attributes;
mod copy_flags;
pub mod faults;
mod layout;
mod link;
mod module;
mod residency;
mod status;
mod workspace;

pub use attributes::SyncDomain;
pub use copy_flags::{CopyCall, CopyFlags};
pub use layout::{BufferLayout, LayoutParams, QueueSet};
pub use link::Purpose;
pub use module::{ARCHITECTURES, Arguments, Grid, Kernels};
pub use residency::{Residency, Share};
pub use status::Status;
pub use workspace::{DirectAccess, Workspace};
