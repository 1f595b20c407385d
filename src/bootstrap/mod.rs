//! Bootstrap: how ranks find each other and form a job, and the control channel between them.
//!
//! Each module imports only from those listed before it:
//!
//! | Module | Holds |
//! |---|---|
//! | `runtime` | The control thread, its clock, and facts about the process |
//! | `net` | Addresses, and a pool of authenticated connections |
//! | `root` | The server at which ranks check in, and the ways to name it |
//! | `lobby` | Connections to the root of an elastic job, at which replacements wait |
//! | `launcher`, `control` | What mpirun, srun or torchrun say; one rank's control channel |
//! | `job` | A rank's membership of a communicator |
//! | `rendezvous` | Forming a job |
//! | `builder`, `child` | The public API: new communicators; split, shrink, grow and admit |

mod builder;
mod child;
mod control;
mod job;
mod launcher;
mod lobby;
mod net;
mod rendezvous;
mod root;
mod runtime;
#[cfg(test)]
mod tests;

pub use builder::{Builder, Canceller, Connecting};
pub use child::Child;
pub use control::RunningCommunicator;
pub(crate) use job::{Job, Peers};
pub(crate) use net::Addresses;
pub use root::UniqueId;
