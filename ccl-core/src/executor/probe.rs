//! Looks for a message that no receive has been started for.

use super::program::POINT_TO_POINT_CHANNEL;
use super::{Communicator, Queue};
use crate::types::{Collective, Error, ErrorKind, Result};

/// What a probe has found.
#[derive(Debug)]
pub enum Probe {
    /// A message waits.
    Message,
    /// None has arrived, or it may belong to a receive that has been started.
    Nothing,
    /// The link is lost, which is no failure if the peer has left.
    Lost(Error),
}

impl Communicator {
    /// Looks for a message from `peer`, another rank. An error is fatal to the communicator.
    #[doc(hidden)]
    pub fn probe(&mut self, peer: usize) -> Result<Probe> {
        self.check()?;
        let index = self.plan_cache.pair_queue(peer, Collective::Receive);
        self.queues.resize_with(self.queues.len().max(index + 1), Queue::default);
        let queue = &mut self.queues[index];
        if !queue.tasks.is_empty() {
            return Ok(Probe::Nothing);
        }
        queue.is_probed = true;
        let link = self.router.link(peer, POINT_TO_POINT_CHANNEL);
        let found = match link.and_then(|link| self.router.transport(link).probe(link.id)) {
            Ok(true) => Ok(Probe::Message),
            Ok(false) => Ok(Probe::Nothing),
            Err(error) if error.kind() == ErrorKind::PeerLost => Ok(Probe::Lost(error)),
            Err(error) => Err(error),
        };
        let found = found.and_then(|found| self.router.progress().map(|()| found));
        found.map_err(|error| self.stop(error.in_call("probe")))
    }
}
