//! What one-sided calls say and ask over the control channel.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ccl_core::control::{Member, PeerNews};
use ccl_core::{Error, ErrorKind, Result};

use super::Job;
use crate::bootstrap::control::{ControlChannel, State};
use crate::sys::warn;

/// A job's control channel, for threads that may outlive the job.
pub(crate) struct Peers {
    control: Weak<ControlChannel>,
    rank: usize,
    patience: Duration,
    late_warning: Duration,
}

impl Job {
    pub fn peers(&self) -> Peers {
        Peers {
            control: Arc::downgrade(&self.control),
            rank: self.rank(),
            patience: self.settings().window_timeout(),
            late_warning: self.settings().late_warning,
        }
    }
}

impl Peers {
    /// Has `listener` called with each batch of news, on any thread. It must not block.
    pub fn listen(&self, listener: impl Fn(Vec<PeerNews>) + Send + Sync + 'static) {
        if let Some(control) = self.control.upgrade() {
            control.act(|state| state.listener = Some(Arc::new(listener)));
        }
    }

    /// Runs `action`, unless this rank has left.
    pub fn tell(&self, action: impl FnOnce(&mut Member)) {
        if let Some(control) = self.control.upgrade() {
            control.act(|state| (!state.has_left).then(|| action(&mut state.member)));
        }
    }

    /// Runs `read` without a system call, unless this rank has left.
    pub fn peek<T>(&self, read: impl FnOnce(&Member) -> Option<T>) -> Option<T> {
        self.control.upgrade()?.peek(|state| read(&state.member))
    }

    /// Waits until `peer` has done `what`, which `answer` recognises. Any error is fatal.
    pub fn wait_for<T>(
        &self,
        peer: usize,
        what: &dyn std::fmt::Display,
        answer: impl Fn(&Member) -> Option<T>,
    ) -> Result<T> {
        let control = self.control.upgrade().ok_or_else(Self::closed)?;
        let ready = |state: &mut State| {
            let gone = state.member.check_present(peer).err();
            gone.map(Err).or_else(|| answer(&state.member).map(Ok))
        };
        let start = Instant::now();
        let mut outcome =
            control.wait_healthy(start + self.late_warning.min(self.patience), ready)?;
        if outcome.is_none() && self.late_warning < self.patience {
            let (rank, seconds) = (self.rank, self.late_warning.as_secs_f64());
            warn(&format!("rank {rank} has waited for {seconds} s for rank {peer} to {what}"));
            outcome = control.wait_healthy(start + self.patience, ready)?;
        }
        let outcome = outcome.unwrap_or_else(|| {
            let seconds = self.patience.as_secs_f64();
            let problem = format_args!("rank {peer} did not {what} within {seconds} s");
            let remedy = "register each window on every rank that is put to, or raise CCL_TIMEOUT";
            Err(Error::new(ErrorKind::Timeout, problem, remedy).with_peer(peer))
        });
        outcome.map_err(|error| control.fail(error))
    }

    /// As [`Job::fail`].
    pub fn fail(&self, error: Error) -> Error {
        let control = self.control.upgrade().filter(|it| !it.peek(|state| state.has_left));
        control.into_iter().fold(error, |error, control| control.fail(error))
    }

    /// The error for a call after this rank has left.
    pub fn closed() -> Error {
        Error::new(ErrorKind::Aborted, "the communicator was destroyed", "make a new one")
    }
}
