//! Asks whether a message waits, without receiving it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ccl_core::executor::Probe;
use ccl_core::{Error, Result};

use super::Communicator;

/// A transport may look at its sockets only once in many polls, or before a sleep. So probes act
/// as if about to sleep this often, and a caller that probes seldom still sees new links.
const ARM_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Probes {
    armed: Option<Instant>,
    /// When the link to a peer was first found lost.
    lost: HashMap<usize, Instant>,
}

impl Communicator {
    /// Whether a message from `peer` has arrived for which no receive has been started. It does not
    /// wait, and it advances the calls in flight. A message may take a few probes to show, and one
    /// from a rank that has left can still be received. After that the answer is `false`.
    #[doc(alias = "MPI_Iprobe")]
    pub fn probe(&self, peer: usize) -> Result<bool> {
        self.check_rank(peer, "probe")?;
        if peer == self.rank() {
            // A send to itself is in one group with its receive.
            return self.check().map(|()| false);
        }
        let found = self.driver.enter(|mut state| {
            self.driver.poll(&mut state)?;
            let found = state.core.probe(peer)?;
            let is_recent = |armed: Instant| armed.elapsed() < ARM_INTERVAL;
            if !matches!(found, Probe::Nothing) || state.probes.armed.is_some_and(is_recent) {
                return Ok(found);
            }
            state.probes.armed = Some(Instant::now());
            state.core.arm(&mut Vec::new())?;
            self.driver.poll(&mut state)?;
            state.core.probe(peer)
        });
        match found.map_err(|error| self.report(error))? {
            Probe::Message => Ok(true),
            Probe::Nothing => Ok(false),
            Probe::Lost(error) => self.check_lost_link(peer, error).map(|()| false),
        }
    }

    /// The control channel reports a death, and a clean exit is no failure. What is left is a link
    /// that broke while its peer stays in the job.
    #[cold]
    fn check_lost_link(&self, peer: usize, error: Error) -> Result<()> {
        let (peers, now) = (self.job.peers(), Instant::now());
        if peers.peek(|member| member.check_present(peer).ok()).is_none() {
            return Ok(());
        }
        let since = *self.driver.lock().probes.lost.entry(peer).or_insert(now);
        if since == now {
            peers.tell(|member| member.contact(peer));
        }
        if now - since < self.job.settings().peer_timeout {
            return Ok(());
        }
        Err(self.fail(error.in_call("probe")))
    }
}
