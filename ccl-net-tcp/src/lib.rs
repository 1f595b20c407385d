//! The TCP transport of ccl: one socket for each link, opened on first use, and no thread.
//!
//! Data is not encrypted. A connection is accepted only with proof of the job's secret.

mod address;
mod frame;
mod inbox;
mod link;
mod outbox;
mod route;
mod socket;
mod transport;
mod watch;

pub use address::Interface;
pub use transport::TcpTransport;
