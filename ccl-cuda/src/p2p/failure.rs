//! What ranks tell each other about the paths that did not work at set-up.

use ccl_core::{Error, Exchange, Result};

/// The step at which a path failed. A failure also makes the later steps fail on the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Allocate,
    Map,
    Receive,
    Probe,
}

/// The peers whose device memory one rank cannot use, and why.
#[derive(Clone, Debug)]
pub struct Failure {
    pub rank: usize,
    /// The rank itself is among them if it has no device memory to share.
    pub peers: Vec<usize>,
    /// The earliest that failed, as a number.
    pub step: u8,
    pub problem: String,
}

impl Failure {
    pub fn none(rank: usize) -> Self {
        Self { rank, peers: Vec::new(), step: u8::MAX, problem: String::new() }
    }

    pub fn add(&mut self, peer: usize, step: Step, problem: &str) {
        self.peers.push(peer);
        if (step as u8) < self.step {
            (self.step, self.problem) = (step as u8, problem.into());
        }
    }

    /// The failures of all ranks, with the causes before their effects. All ranks call this together.
    pub fn gather(&self, exchange: &mut dyn Exchange) -> Result<Vec<Self>> {
        let peers: Vec<_> = self.peers.iter().map(usize::to_string).collect();
        let own = format!("{}\n{}\n{}", self.step, peers.join(" "), self.problem);
        let all = exchange.all_gather(if peers.is_empty() { &[] } else { own.as_bytes() })?;
        let decode = |rank, bytes| {
            let mut lines = str::from_utf8(bytes).ok()?.splitn(3, '\n');
            let step = lines.next()?.parse().ok()?;
            let peer = |text: &str| text.parse().ok().filter(|peer| *peer < all.len());
            let peers = lines.next()?.split(' ').map(peer).collect::<Option<_>>()?;
            Some(Self { rank, peers, step, problem: lines.next()?.into() })
        };
        let mut failures = Vec::new();
        for (rank, bytes) in all.iter().enumerate().filter(|(_, bytes)| !bytes.is_empty()) {
            let failure = decode(rank, bytes);
            failures.push(failure.ok_or_else(|| Error::garbled(rank, "a list of failed paths"))?);
        }
        failures.sort_by_key(|failure| failure.step);
        Ok(failures)
    }
}
