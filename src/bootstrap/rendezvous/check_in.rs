//! Checks in at one root, and waits there for the other ranks.

use std::ops::Range;
use std::time::{Duration, Instant};

use ccl_core::control::{Answer, CheckIn, Diagnosis, Intent, Roster, Table};
use ccl_core::{Error, Result};
use ccl_socket::tcp::Key;

use super::errors::{NoRoot, root_lost};
use super::{GRACE, LONGEST_PAUSE, Outcome, Rendezvous};
use crate::bootstrap::control::{ControlChannel, Reply, State};
use crate::bootstrap::net::{ConnectionId, Contact};

impl Rendezvous {
    pub(super) fn check_in(&self, rank: usize, peer_infos: Table, span: Range<usize>) -> CheckIn {
        let (start, end) = (span.start, span.end);
        CheckIn { intent: Intent::Join, size: self.size, start, end, rank, peer_infos }
    }

    /// Returns the root's peer info once it is complete, or `None` once the directory has come
    /// from a peer.
    pub(super) fn await_root(
        &self,
        control: &ControlChannel,
        root: &Contact,
        check_in: &CheckIn,
        is_secondary: bool,
    ) -> Result<Outcome<Option<Table>>> {
        let timeout = self.setup.settings.peer_timeout;
        let call = |intent, has_answered: bool| {
            let request = CheckIn { intent, ..check_in.clone() }.encode();
            let deadline = self.deadline.max(Instant::now() + GRACE);
            // Until the root has answered, a host that drops packets may only be starting.
            let is_silent = |diagnosis: &Diagnosis| {
                has_answered || self.is_elastic || diagnosis.remedy.is_none()
            };
            let timeout = if has_answered { timeout } else { self.first_answer_timeout() };
            ask(control, (deadline, timeout), is_silent, &request, |state| {
                state.pool.connect(Key(root.token), &root.addresses)
            })
        };
        let at_root = |what: &str| NoRoot::new(format!("{}: {what}", root.addresses[0]));
        let mut intent = Intent::Join;
        let (mut missing, mut heard) = (None, Instant::now());
        loop {
            let reply = call(intent.clone(), missing.is_some())?;
            let is_cut_off = match &reply {
                Ok(Reply::Unreachable(tried)) => missing.is_some() && !tried.is_gone(),
                Ok(_) => false,
                Err(_) => true,
            };
            let answer = match reply {
                Ok(Reply::Answered(bytes)) => {
                    Answer::decode(&bytes).ok_or_else(|| at_root("it answered nonsense"))
                }
                Ok(Reply::Unreachable(tried)) => Err(NoRoot::unreachable(&tried)),
                Ok(Reply::Closed) => Err(at_root("it hung up")),
                Err(Some(Diagnosis { detail, remedy })) => Err(NoRoot { reason: detail, remedy }),
                Err(None) => Err(at_root("no answer")),
            };
            let is_silent = is_cut_off && Instant::now() < self.deadline;
            intent = match (answer, missing.take()) {
                (Ok(Answer::Complete { peer_infos }), _) => {
                    return Ok(Outcome::Done(Some(peer_infos)));
                }
                (Ok(Answer::Failed { error }), _) => return Err(error),
                (Ok(Answer::Running), _) => return Ok(Outcome::Running(root.clone())),
                _ if control.act(|state| state.member.directory().is_some()) => {
                    return Ok(Outcome::Done(None));
                }
                (Ok(Answer::Taken { peer_info }), _) => {
                    let limits = (self.deadline, timeout);
                    match ask(control, limits, |_| false, &[], |state| state.connect(&peer_info))? {
                        Ok(Reply::Closed) => Intent::Dispute,
                        _ => Intent::Replace { stale: peer_info },
                    }
                }
                (Ok(Answer::Waiting { roster, missing: error }), _) => {
                    let until =
                        self.deadline.min(Instant::now() + Roster::asking_interval(self.size));
                    let arrived = await_directory(control, until);
                    if arrived == Ok(true) {
                        return Ok(Outcome::Done(None));
                    }
                    if arrived.is_err() || Instant::now() >= self.deadline {
                        let latest = withdraw(control, root, check_in);
                        return Err(arrived.err().or(latest).unwrap_or(error));
                    }
                    if self.is_elastic && self.hosted.as_ref().is_some_and(|it| !it.is_current()) {
                        return Ok(Outcome::NoRoot(at_root("its file has been replaced")));
                    }
                    self.warn_if_late(|| self.explain_at_root(&error));
                    (missing, heard) = (Some(error), Instant::now());
                    Intent::Ask { roster }
                }
                // An outage may pass.
                (Err(_), earlier @ Some(_)) if is_silent && heard.elapsed() < timeout => {
                    await_directory(control, Instant::now() + LONGEST_PAUSE)?;
                    missing = earlier;
                    intent
                }
                // What keeps rank 0 itself waiting is another program, or an earlier job.
                (Err(reason), earlier) if is_silent && (earlier.is_some() || self.rank != 0) => {
                    return Err(reason.silent(timeout));
                }
                (_, Some(missing)) if Instant::now() >= self.deadline => return Err(missing),
                (_, Some(missing)) => {
                    return self.after_root_closed(control, &missing, is_secondary);
                }
                (Ok(Answer::Gone), None) => {
                    return Ok(Outcome::NoRoot(at_root("its job is complete")));
                }
                (Err(reason), None) => return Ok(Outcome::NoRoot(reason)),
            };
        }
    }

    /// A root closes when its list is complete, so the directory may be on its way. After a
    /// secondary root's list, it still waits for the other roots'.
    fn after_root_closed(
        &self,
        control: &ControlChannel,
        missing: &Error,
        is_secondary: bool,
    ) -> Result<Outcome<Option<Table>>> {
        // The root of an elastic job stays open, so it has died.
        let patience = if self.is_elastic { GRACE } else { self.setup.settings.peer_timeout };
        let soon = self.deadline.min(Instant::now() + patience);
        if await_directory(control, if is_secondary { self.deadline } else { soon })? {
            return Ok(Outcome::Done(None));
        }
        let root = if is_secondary { "the first root" } else { "the root (normally rank 0)" };
        let last = missing.problem();
        Err(root_lost(format_args!("{root} died or gave up during set-up; at last report, {last}")))
    }
}

fn await_directory(control: &ControlChannel, deadline: Instant) -> Result<bool> {
    Ok(control.wait_healthy(deadline, |state| state.member.directory().map(|_| ()))?.is_some())
}

/// Takes this rank off the list, so that it can try again. Returns the root's latest report.
fn withdraw(control: &ControlChannel, root: &Contact, check_in: &CheckIn) -> Option<Error> {
    let request = CheckIn { intent: Intent::Withdraw, ..check_in.clone() }.encode();
    send_request(control, &request, |state| state.pool.connect(Key(root.token), &root.addresses));
    let Reply::Answered(bytes) = control.wait(Instant::now() + GRACE, take_reply)? else {
        return None;
    };
    match Answer::decode(&bytes)? {
        Answer::Waiting { missing: error, .. } | Answer::Failed { error } => Some(error),
        _ => None,
    }
}

/// Sends one frame on a new connection. The inner error says why there is no outcome by `deadline`,
/// or after `timeout` if the connection then `is_silent`.
fn ask(
    control: &ControlChannel,
    (deadline, timeout): (Instant, Duration),
    is_silent: impl Fn(&Diagnosis) -> bool,
    request: &[u8],
    connect: impl FnOnce(&mut State) -> ConnectionId,
) -> Result<Result<Reply, Option<Diagnosis>>> {
    // A job that is suspended as a whole loses one slice, however long that lasts.
    const SLICES: u32 = 5;
    send_request(control, request, connect);
    let diagnose = |state: &mut State| state.pool.diagnose(state.request.as_ref()?.0);
    let mut silent_slices = 0;
    let reply = loop {
        let slice_end = deadline.min(Instant::now() + timeout / SLICES);
        match control.wait_healthy(slice_end, take_reply) {
            Ok(None) => {}
            ending => break ending.map(|reply| reply.ok_or(None)),
        }
        let diagnosis = control.act(diagnose);
        silent_slices =
            if diagnosis.as_ref().is_some_and(&is_silent) { silent_slices + 1 } else { 0 };
        if silent_slices == SLICES || slice_end == deadline {
            break Ok(Err(diagnosis));
        }
    };
    control.act(|state| state.request.take().into_iter().for_each(|(id, _)| state.pool.close(id)));
    reply
}

fn send_request(
    control: &ControlChannel,
    request: &[u8],
    connect: impl FnOnce(&mut State) -> ConnectionId,
) {
    control.act(|state| {
        let id = connect(state);
        state.pool.send(id, request);
        state.request = Some((id, None));
    });
}

fn take_reply(state: &mut State) -> Option<Reply> {
    state.request.as_mut()?.1.take()
}
