//! What the host and the kernels share, and loading the kernels.

pub mod abi;
mod layout;
mod link;
mod module;
mod status;
mod workspace;

pub use layout::{BufferLayout, LayoutParams, QueueSet};
pub use link::Purpose;
pub use module::{ARCHITECTURES, Arguments, Grid, Kernels};
pub use status::Status;
pub use workspace::{DirectAccess, Workspace};
