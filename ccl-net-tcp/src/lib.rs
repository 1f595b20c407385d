//! The TCP transport of ccl: one socket for each link, opened on first use, and no thread.
//!
//! A connection that breaks or stalls is replaced, and the link goes on where it was.
//!
//! Data is not encrypted. A connection is accepted only with proof of the job's secret.

mod address;
mod connections;
mod frame;
mod inbox;
mod link;
mod loans;
mod outbox;
mod repair;
mod route;
mod socket;
mod transport;
mod watch;

pub use address::Interface;
pub use transport::TcpTransport;
