//! One rank's side of meeting the others: check in at a root, then wait for the directory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::control::{Answer, CheckIn, Intent, Roster, Table};
use ccl_core::{Error, ErrorKind, Result};

use super::contact::Contact;
use super::hub::Line;
use super::key::Key;
use super::node::Node;
use super::place::{Hosted, Place, fixed_contact, read_id, remove_id};
use super::state::{Reply, State};
use super::unique_id::{Listener, UniqueId};
use super::{Job, Setup, service};

/// The pause before looking again for a root that is not there yet. It doubles up to a limit.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How long an errand may take after the deadline, or on the way to reporting a failure.
const GRACE: Duration = Duration::from_millis(500);

/// How an attempt at one root ended, short of a failure of the job.
enum Visit<T> {
    Done(T),
    /// The root was not found, for this reason.
    NoRoot(String),
}

pub(super) struct Rendezvous {
    setup: Setup,
    rank: usize,
    size: usize,
    deadline: Instant,
    hosted: Option<Arc<Hosted>>,
}

impl Rendezvous {
    pub fn new(setup: Setup, (rank, size): (usize, usize)) -> Self {
        let deadline = Instant::now() + setup.settings.setup_timeout();
        Self { setup, rank, size, deadline, hosted: None }
    }

    pub fn join(mut self, place: &Place) -> Result<Job> {
        if matches!(place, Place::File(_) | Place::Address { .. }) {
            self.setup.home = Some(place.clone());
        }
        let joined = self.find(place);
        if let (Err(error), Some(hosted)) = (&joined, &self.hosted) {
            let news = match error.kind() {
                ErrorKind::Aborted => root_lost("rank 0 cancelled set-up"),
                _ => error.clone(),
            };
            let asked_within = Roster::asking_interval(self.size) + GRACE;
            hosted.root.fail(&news, if news == *error { asked_within } else { GRACE });
        }
        joined
    }

    fn find(&mut self, place: &Place) -> Result<Job> {
        let mut pause = FIRST_PAUSE;
        let mut earlier = None;
        loop {
            let reason = match self.try_place(place)? {
                Visit::Done(job) => return Ok(job),
                Visit::NoRoot(reason) => reason,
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

    fn try_place(&mut self, place: &Place) -> Result<Visit<Job>> {
        match place {
            Place::Own(hosted, id) => {
                self.hosted = (self.rank == 0).then(|| hosted.clone());
                self.try_place(&Place::Ids(vec![*id]))
            }
            Place::Exchange(exchange) => {
                exchange.meet(&self.setup, self.rank, self.size).map(Visit::Done)
            }
            Place::File(path) => self.try_file(path),
            Place::Address { address, source, tag } => {
                self.try_address(fixed_contact(address, source, tag, &self.setup.settings)?)
            }
            Place::Ids(ids) => match ids[0].unpack()? {
                (Listener::RankZero, contact) => self.try_address(contact),
                (Listener::Maker, _) => match self.try_ids(ids)? {
                    Visit::NoRoot(reason) => Err(Error::new(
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

    fn try_ids(&self, ids: &[UniqueId]) -> Result<Visit<Job>> {
        let roots: Result<Vec<_>> = ids.iter().map(|id| Ok(id.unpack()?.1)).collect();
        self.meet(&roots?)
    }

    /// A rank 0 that finds the address taken checks in like any other, which exposes a twin.
    fn try_address(&mut self, contact: Contact) -> Result<Visit<Job>> {
        if self.rank != 0 {
            return self.meet(&[contact]);
        }
        // A child that is being spawned holds the last root's socket for a moment.
        for _ in 0..2 {
            if self.hosted.is_none() {
                self.hosted = Hosted::at(&contact, &self.setup.settings)?.map(Arc::new);
            }
            let roots = [self.hosted.as_deref().map_or(contact.clone(), Hosted::contact)];
            if let done @ Visit::Done(_) = self.meet(&roots)? {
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

    fn try_file(&mut self, path: &Path) -> Result<Visit<Job>> {
        if self.rank == 0 && self.hosted.is_none() {
            self.hosted = Hosted::in_file(path, &self.setup.settings)?.map(Arc::new);
        }
        let Some(id) = read_id(path)? else {
            return Ok(Visit::NoRoot(format!("it has not written {}", path.display())));
        };
        let visit = self.try_ids(&[id])?;
        if self.rank == 0 && self.hosted.is_none() && matches!(visit, Visit::NoRoot(_)) {
            // An earlier job was killed before it could remove the file.
            remove_id(path, id);
        }
        Ok(visit)
    }

    /// The ranks are shared out among the roots. Whoever completes a root's share checks all of it
    /// in at the first root.
    fn meet(&self, roots: &[Contact]) -> Result<Visit<Job>> {
        let door = self.setup.door(Key(roots[0].token))?;
        let mut check_in = self.check_in(self.rank, vec![door.card.clone()], 0..self.size);
        let mut job = self.setup.start(door, self.rank, self.size)?;
        let index = self.rank * roots.len() / self.size;
        if index > 0 {
            let share = |index: usize| (index * self.size).div_ceil(roots.len());
            (check_in.start, check_in.end) = (share(index), share(index + 1));
        }
        let visit_root = |root, check_in: &CheckIn, is_secondary| {
            self.visit(&job.node, root, check_in, is_secondary)
                .inspect_err(|_| job.pass_on_failure())
        };
        let mut visit = visit_root(&roots[index], &check_in, index > 0)?;
        if let Visit::Done(Some(cards)) = &mut visit
            && index > 0
        {
            let share = self.check_in(check_in.start, std::mem::take(cards), 0..self.size);
            visit = visit_root(&roots[0], &share, false)?;
        }
        match visit {
            Visit::NoRoot(reason) => Ok(Visit::NoRoot(reason)),
            Visit::Done(cards) => {
                job.form(cards)?;
                service::tasks().iter().for_each(|task| task.all_have_met(job.key));
                Ok(Visit::Done(job))
            }
        }
    }

    fn check_in(&self, rank: usize, cards: Table, span: Range<usize>) -> CheckIn {
        let (start, end) = (span.start, span.end);
        CheckIn { intent: Intent::Join, size: self.size, start, end, rank, peer_infos: cards }
    }

    /// Gives the root's cards once it has all of them, or `None` once the directory has come
    /// from a peer.
    fn visit(
        &self,
        node: &Node,
        root: &Contact,
        check_in: &CheckIn,
        is_secondary: bool,
    ) -> Result<Visit<Option<Table>>> {
        let call = |intent| {
            let request = CheckIn { intent, ..check_in.clone() }.encode();
            let deadline = self.deadline.max(Instant::now() + GRACE);
            ask(node, deadline, &request, |state| state.hub.dial(Key(root.token), &root.addresses))
        };
        let mut intent = Intent::Join;
        let mut missing = None;
        loop {
            let answer = match call(intent)? {
                Some(Reply::Answered(bytes)) => {
                    Answer::decode(&bytes).ok_or("it answered nonsense".into())
                }
                Some(Reply::Unreached(attempts)) => Err(attempts.to_string()),
                Some(Reply::HungUp) => Err("it hung up".into()),
                None => Err(format!("{} does not answer", root.addresses[0])),
            };
            intent = match (answer, missing.take()) {
                (Ok(Answer::Complete { peer_infos: cards }), _) => return Ok(Visit::Done(Some(cards))),
                (Ok(Answer::Failed { error }), _) => return Err(error),
                _ if node.act(|state| state.member.directory().is_some()) => {
                    return Ok(Visit::Done(None));
                }
                (Ok(Answer::Taken { peer_info: card }), _) => {
                    match ask(node, self.deadline, &[], |state| state.dial(&card))? {
                        Some(Reply::HungUp) => Intent::Dispute,
                        _ => Intent::Replace { stale: card },
                    }
                }
                (Ok(Answer::Waiting { roster, missing: error }), _) => {
                    let until =
                        self.deadline.min(Instant::now() + Roster::asking_interval(self.size));
                    let arrived = await_directory(node, until);
                    if arrived == Ok(true) {
                        return Ok(Visit::Done(None));
                    }
                    if arrived.is_err() || Instant::now() >= self.deadline {
                        let latest = withdraw(node, root, check_in);
                        return Err(arrived.err().or(latest).unwrap_or(error));
                    }
                    missing = Some(error);
                    Intent::Ask { roster }
                }
                (_, Some(missing)) if Instant::now() >= self.deadline => return Err(missing),
                (_, Some(missing)) => return self.outlast_root(node, &missing, is_secondary),
                (Ok(Answer::Gone), None) => return Ok(Visit::NoRoot("its job is complete".into())),
                (Err(reason), None) => return Ok(Visit::NoRoot(reason)),
            };
        }
    }

    /// A root closes when its list is complete, so the directory may be on its way. After a
    /// secondary root's list, it still waits for the other roots'.
    fn outlast_root(
        &self,
        node: &Node,
        missing: &Error,
        is_secondary: bool,
    ) -> Result<Visit<Option<Table>>> {
        let soon = self.deadline.min(Instant::now() + self.setup.settings.peer_timeout);
        if await_directory(node, if is_secondary { self.deadline } else { soon })? {
            return Ok(Visit::Done(None));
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

fn await_directory(node: &Node, deadline: Instant) -> Result<bool> {
    Ok(node.wait_healthy(deadline, |state| state.member.directory().map(|_| ()))?.is_some())
}

/// Takes this rank off the list, so that it can try again. Returns the root's last word.
fn withdraw(node: &Node, root: &Contact, check_in: &CheckIn) -> Option<Error> {
    let request = CheckIn { intent: Intent::Withdraw, ..check_in.clone() }.encode();
    pose(node, &request, |state| state.hub.dial(Key(root.token), &root.addresses));
    let Reply::Answered(bytes) = node.wait(Instant::now() + GRACE, take_reply)? else {
        return None;
    };
    match Answer::decode(&bytes)? {
        Answer::Waiting { missing: error, .. } | Answer::Failed { error } => Some(error),
        _ => None,
    }
}

/// Sends one frame on a new line. Gives `None` if nothing has come of it by `deadline`.
fn ask(
    node: &Node,
    deadline: Instant,
    request: &[u8],
    dial: impl FnOnce(&mut State) -> Line,
) -> Result<Option<Reply>> {
    pose(node, request, dial);
    let reply = node.wait_healthy(deadline, take_reply);
    node.act(|state| state.question.take().map(|(line, _)| state.hub.close(line)));
    reply
}

fn pose(node: &Node, request: &[u8], dial: impl FnOnce(&mut State) -> Line) {
    node.act(|state| {
        let line = dial(state);
        state.hub.send(line, request);
        state.question = Some((line, None));
    });
}

fn take_reply(state: &mut State) -> Option<Reply> {
    state.question.as_mut()?.1.take()
}
