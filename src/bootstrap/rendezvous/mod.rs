//! One rank's side of rendezvous: check in at a root, then wait for the directory, which is the
//! peer info of all ranks.

mod exchange;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::control::{Answer, CheckIn, Intent, Roster, Table};
use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::tcp::Key;

use crate::bootstrap::control::{ControlChannel, Reply, State};
use crate::bootstrap::job::{Job, Setup};
use crate::bootstrap::net::{ConnectionId, Contact};
use crate::bootstrap::root::{
    HostedRoot, RootLocation, RootOwner, UniqueId, fixed_contact, read_id, remove_id,
};
use crate::bootstrap::runtime::control_thread;

/// The pause before looking again for a root that is not there yet. It doubles up to a limit.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How long a request to the root may take after the deadline, or while a failure is reported.
const GRACE: Duration = Duration::from_millis(500);

/// How an attempt at one root ended, unless the job failed.
enum Outcome<T> {
    Done(T),
    /// The root was not found, for this reason.
    NoRoot(String),
}

pub struct Rendezvous {
    setup: Setup,
    rank: usize,
    size: usize,
    deadline: Instant,
    hosted: Option<Arc<HostedRoot>>,
}

impl Rendezvous {
    pub fn new(setup: Setup, (rank, size): (usize, usize)) -> Self {
        let deadline = Instant::now() + setup.settings.setup_timeout();
        Self { setup, rank, size, deadline, hosted: None }
    }

    pub fn join(mut self, location: &RootLocation) -> Result<Job> {
        if matches!(location, RootLocation::File(_) | RootLocation::Address { .. }) {
            self.setup.reusable_root = Some(location.clone());
        }
        let joined = self.find(location);
        if let (Err(error), Some(hosted)) = (&joined, &self.hosted) {
            let reported = match error.kind() {
                ErrorKind::Aborted => root_lost("rank 0 cancelled set-up"),
                _ => error.clone(),
            };
            let asked_within = Roster::asking_interval(self.size) + GRACE;
            hosted.root.fail(&reported, if reported == *error { asked_within } else { GRACE });
        }
        joined
    }

    fn find(&mut self, location: &RootLocation) -> Result<Job> {
        let mut pause = FIRST_PAUSE;
        let mut earlier = None;
        loop {
            let reason = match self.try_location(location)? {
                Outcome::Done(job) => return Ok(job),
                Outcome::NoRoot(reason) => reason,
            };
            if Instant::now() >= self.deadline {
                // The last try may have been cut short.
                let reason = earlier.unwrap_or(reason);
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format_args!("rank 0 did not join ({reason})"),
                    "check that it was started with the same root and secret, and that no other \
                     process has taken this rank, or raise CCL_TIMEOUT",
                )
                .with_peer(0));
            }
            earlier = Some(reason);
            std::thread::sleep(pause);
            self.setup.health.check()?;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn try_location(&mut self, location: &RootLocation) -> Result<Outcome<Job>> {
        match location {
            RootLocation::Own(hosted, id) => {
                self.hosted = (self.rank == 0).then(|| hosted.clone());
                self.try_location(&RootLocation::Ids(vec![*id]))
            }
            RootLocation::Exchange(exchange) => {
                exchange::join(exchange, &self.setup, self.rank, self.size).map(Outcome::Done)
            }
            RootLocation::File(path) => self.try_file(path),
            RootLocation::Address { address, source, tag } => {
                self.try_address(fixed_contact(address, source, tag, &self.setup.settings)?)
            }
            RootLocation::Ids(ids) => match ids[0].unpack()? {
                (RootOwner::RankZero, contact) => self.try_address(contact),
                (RootOwner::Creator, _) => match self.try_ids(ids)? {
                    Outcome::NoRoot(reason) => Err(Error::new(
                        ErrorKind::PeerLost,
                        format_args!(
                            "the process that made the unique id is not listening ({reason})"
                        ),
                        "keep it running until all ranks have joined, use each id for one \
                         communicator, and check NCCL_SOCKET_IFNAME",
                    )),
                    done => Ok(done),
                },
            },
        }
    }

    fn try_ids(&self, ids: &[UniqueId]) -> Result<Outcome<Job>> {
        let roots: Result<Vec<_>> = ids.iter().map(|id| Ok(id.unpack()?.1)).collect();
        self.try_roots(&roots?)
    }

    /// A rank 0 that finds the address taken checks in too, which exposes a second rank 0.
    fn try_address(&mut self, contact: Contact) -> Result<Outcome<Job>> {
        if self.rank != 0 {
            return self.try_roots(&[contact]);
        }
        // A process that is being spawned may hold the previous root's socket until its exec.
        for _ in 0..2 {
            if self.hosted.is_none() {
                self.hosted = HostedRoot::at(&contact, &self.setup.settings)?.map(Arc::new);
            }
            let roots = [self.hosted.as_deref().map_or(contact.clone(), HostedRoot::contact)];
            if let done @ Outcome::Done(_) = self.try_roots(&roots)? {
                return Ok(done);
            }
            std::thread::sleep(LONGEST_PAUSE);
        }
        Err(Error::new(
            ErrorKind::InvalidSetting,
            format_args!("another program or job is using {}", contact.addresses[0]),
            "give this job a port of its own",
        ))
    }

    fn try_file(&mut self, path: &Path) -> Result<Outcome<Job>> {
        if self.rank == 0 && self.hosted.is_none() {
            self.hosted = HostedRoot::in_file(path, &self.setup.settings)?.map(Arc::new);
        }
        let Some(id) = read_id(path)? else {
            return Ok(Outcome::NoRoot(format!("it has not written {}", path.display())));
        };
        let outcome = self.try_ids(&[id])?;
        if self.rank == 0 && self.hosted.is_none() && matches!(outcome, Outcome::NoRoot(_)) {
            // An earlier job was killed before it could remove the file.
            remove_id(path, id);
        }
        Ok(outcome)
    }

    /// The ranks are divided among the roots. The last rank to check in at a secondary root checks
    /// in all of that root's ranks at the first.
    fn try_roots(&self, roots: &[Contact]) -> Result<Outcome<Job>> {
        let listener = self.setup.listen(Key(roots[0].token))?;
        let mut check_in = self.check_in(self.rank, vec![listener.peer_info.clone()], 0..self.size);
        let mut job = Job::start(self.setup.clone(), listener, self.rank, self.size)?;
        let index = self.rank * roots.len() / self.size;
        if index > 0 {
            let share = |index: usize| (index * self.size).div_ceil(roots.len());
            (check_in.start, check_in.end) = (share(index), share(index + 1));
        }
        let await_root = |root, check_in: &CheckIn, is_secondary| {
            self.await_root(&job.control, root, check_in, is_secondary)
                .inspect_err(|_| job.linger_after_failure())
        };
        let mut outcome = await_root(&roots[index], &check_in, index > 0)?;
        if let Outcome::Done(Some(peer_infos)) = &mut outcome
            && index > 0
        {
            let share = self.check_in(check_in.start, std::mem::take(peer_infos), 0..self.size);
            outcome = await_root(&roots[0], &share, false)?;
        }
        match outcome {
            Outcome::NoRoot(reason) => Ok(Outcome::NoRoot(reason)),
            Outcome::Done(peer_infos) => {
                job.form(peer_infos)?;
                control_thread::tasks().iter().for_each(|task| task.job_formed(job.key));
                Ok(Outcome::Done(job))
            }
        }
    }

    fn check_in(&self, rank: usize, peer_infos: Table, span: Range<usize>) -> CheckIn {
        let (start, end) = (span.start, span.end);
        CheckIn { intent: Intent::Join, size: self.size, start, end, rank, peer_infos }
    }

    /// Returns the root's peer info once it is complete, or `None` once the directory has come
    /// from a peer.
    fn await_root(
        &self,
        control: &ControlChannel,
        root: &Contact,
        check_in: &CheckIn,
        is_secondary: bool,
    ) -> Result<Outcome<Option<Table>>> {
        let call = |intent| {
            let request = CheckIn { intent, ..check_in.clone() }.encode();
            let deadline = self.deadline.max(Instant::now() + GRACE);
            ask(control, deadline, &request, |state| {
                state.pool.connect(Key(root.token), &root.addresses)
            })
        };
        let mut intent = Intent::Join;
        let mut missing = None;
        loop {
            let answer = match call(intent)? {
                Some(Reply::Answered(bytes)) => {
                    Answer::decode(&bytes).ok_or("it answered nonsense".into())
                }
                Some(Reply::Unreachable(error)) => Err(error.to_string()),
                Some(Reply::Closed) => Err("it hung up".into()),
                None => Err(format!("{} does not answer", root.addresses[0])),
            };
            intent = match (answer, missing.take()) {
                (Ok(Answer::Complete { peer_infos }), _) => {
                    return Ok(Outcome::Done(Some(peer_infos)));
                }
                (Ok(Answer::Failed { error }), _) => return Err(error),
                _ if control.act(|state| state.member.directory().is_some()) => {
                    return Ok(Outcome::Done(None));
                }
                (Ok(Answer::Taken { peer_info }), _) => {
                    match ask(control, self.deadline, &[], |state| state.connect(&peer_info))? {
                        Some(Reply::Closed) => Intent::Dispute,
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
                    missing = Some(error);
                    Intent::Ask { roster }
                }
                (_, Some(missing)) if Instant::now() >= self.deadline => return Err(missing),
                (_, Some(missing)) => {
                    return self.after_root_closed(control, &missing, is_secondary);
                }
                (Ok(Answer::Gone), None) => {
                    return Ok(Outcome::NoRoot("its job is complete".into()));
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
        let soon = self.deadline.min(Instant::now() + self.setup.settings.peer_timeout);
        if await_directory(control, if is_secondary { self.deadline } else { soon })? {
            return Ok(Outcome::Done(None));
        }
        let root = if is_secondary { "the first root" } else { "the root (normally rank 0)" };
        let last = missing.problem();
        Err(root_lost(format_args!("{root} died or gave up during set-up; at last report, {last}")))
    }
}

fn root_lost(problem: impl std::fmt::Display) -> Error {
    let remedy = "find the cause in that process's output, and try again";
    Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(0)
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

/// Sends one frame on a new connection. Returns `None` if there is no outcome by `deadline`.
fn ask(
    control: &ControlChannel,
    deadline: Instant,
    request: &[u8],
    connect: impl FnOnce(&mut State) -> ConnectionId,
) -> Result<Option<Reply>> {
    send_request(control, request, connect);
    let reply = control.wait_healthy(deadline, take_reply);
    control.act(|state| state.request.take().map(|(id, _)| state.pool.close(id)));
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
