//! The TCP transport of ccl: one socket for each link, opened on first use, and no thread.
//!
//! Data is not encrypted. A connection is admitted only with proof of the job's secret.

mod address;
mod dial;
mod frame;
mod greeting;
mod inbox;
mod link;
mod opener;
mod outbox;
mod route;
mod socket;
mod transport;

pub use address::Interface;
pub use transport::TcpTransport;

/// A link's peer and channel.
type LinkKey = (usize, u8);
