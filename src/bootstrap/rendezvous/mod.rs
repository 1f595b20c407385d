//! One rank's side of rendezvous: check in at a root, then wait for the directory, which is the
//! peer info of all ranks.

mod check_in;
mod elastic;
mod errors;
mod exchange;

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::control::{CheckIn, Roster};
use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::tcp::Key;

use self::errors::{Named, NoRoot, root_lost, with_listeners};
use crate::bootstrap::job::{Job, Setup};
use crate::bootstrap::lobby::SILENCE;
use crate::bootstrap::net::{Contact, probe};
use crate::bootstrap::root::{FixedRoot, HostedRoot, RootLocation, RootOwner, file};
use crate::bootstrap::runtime::control_thread;
use crate::sys::warn;

/// The pause before looking again for a root that is not there yet. It doubles up to a limit.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The same while a name does not resolve, which spares the name server.
const LOOKUP_PAUSE: Duration = Duration::from_millis(400);
/// How long a request to the root may take after the deadline, or while a failure is reported.
const GRACE: Duration = Duration::from_millis(500);

/// How an attempt at one root ended, unless the job failed.
enum Outcome<T> {
    Done(T),
    NoRoot(NoRoot),
    /// An elastic job is running at this root.
    Running(Contact),
}

enum Found {
    Job(Box<Job>),
    Running(Contact),
}

pub struct Rendezvous {
    setup: Setup,
    rank: usize,
    size: usize,
    deadline: Instant,
    /// When to warn of a long wait, unless that has been done.
    warning_due: Cell<Option<Instant>>,
    hosted: Option<Arc<HostedRoot>>,
    named: Option<Named>,
    is_elastic: bool,
}

impl Rendezvous {
    pub fn new(setup: Setup, (rank, size): (usize, usize)) -> Self {
        let deadline = Instant::now() + setup.settings.setup_timeout();
        let warning_due = Instant::now().checked_add(setup.settings.late_warning).into();
        Self {
            setup,
            rank,
            size,
            deadline,
            warning_due,
            hosted: None,
            named: None,
            is_elastic: false,
        }
    }

    pub fn join(mut self, location: &RootLocation) -> Result<Job> {
        if location.is_reusable() {
            self.setup.reusable_root = Some(location.clone());
        }
        match self.find(location).map_err(|error| self.give_up(&error))? {
            Found::Job(job) => Ok(*job),
            Found::Running(_) => Err(errors::job_is_running()),
        }
    }

    /// Tells the ranks that wait at this one's root, and returns the error to report here.
    fn give_up(&self, error: &Error) -> Error {
        let error = self.explain_at_root(error);
        if let Some(hosted) = &self.hosted {
            let reported = match error.kind() {
                ErrorKind::Aborted => root_lost("rank 0 cancelled set-up"),
                _ => error.clone(),
            };
            let asked_within = Roster::asking_interval(self.size) + GRACE;
            hosted.root.fail(&reported, if reported == error { asked_within } else { GRACE });
        }
        error
    }

    fn host(&mut self, root: Option<HostedRoot>) {
        if let Some(hosted) = root.as_ref().filter(|_| self.is_elastic) {
            hosted.root.open_lobby(&self.setup.settings);
        }
        self.hosted = root.map(Arc::new);
    }

    fn find(&mut self, location: &RootLocation) -> Result<Found> {
        let mut pause = FIRST_PAUSE;
        let mut earlier = None;
        loop {
            let reason = match self.try_location(location)? {
                Outcome::Done(job) => return Ok(Found::Job(Box::new(job))),
                Outcome::Running(root) => return Ok(Found::Running(root)),
                Outcome::NoRoot(reason) => reason,
            };
            if Instant::now() >= self.deadline {
                // The last try may have been cut short.
                return Err(earlier.unwrap_or(reason).timeout(self.named.as_ref()));
            }
            self.warn_if_late(|| reason.timeout(self.named.as_ref()));
            earlier = Some(reason);
            std::thread::sleep(pause);
            self.setup.health.check()?;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// The root of an elastic job may have moved, so one that does not answer is soon given up.
    fn first_answer_timeout(&self) -> Duration {
        self.setup.settings.peer_timeout.min(if self.is_elastic { SILENCE } else { Duration::MAX })
    }

    /// The timeout is ten minutes, and a mistake in an address should be seen sooner.
    fn warn_if_late(&self, error: impl FnOnce() -> Error) {
        if self.warning_due.get().is_some_and(|due| due <= Instant::now()) {
            self.warning_due.set(None);
            warn(&format!("rank {} is still waiting in set-up: {}", self.rank, error()));
        }
    }

    fn explain_at_root(&self, error: &Error) -> Error {
        let is_missing =
            error.kind() == ErrorKind::Timeout && error.problem().ends_with("did not join");
        match self.hosted.as_ref().filter(|_| is_missing) {
            Some(hosted) => with_listeners(error, &hosted.contact, self.named.as_ref()),
            None => error.clone(),
        }
    }

    fn try_location(&mut self, location: &RootLocation) -> Result<Outcome<Job>> {
        match location {
            RootLocation::Own(hosted) => {
                self.hosted = (self.rank == 0).then(|| hosted.clone());
                self.try_open_roots(std::slice::from_ref(&hosted.contact))
            }
            RootLocation::Passed(contact) => self.try_open_roots(std::slice::from_ref(contact)),
            RootLocation::Exchange(exchange) => {
                exchange::join(exchange, &self.setup, self.rank, self.size).map(Outcome::Done)
            }
            RootLocation::File(path) => self.try_file(path),
            RootLocation::Address(fixed) => {
                let contact = self.resolve(fixed)?;
                self.try_address(Named { fixed: fixed.clone(), contact })
            }
            RootLocation::Ids(ids) => match ids[0].unpack()? {
                (RootOwner::RankZero, contact) => {
                    let unnamed = || FixedRoot::new(contact.addresses[0].to_string(), "the id", "");
                    let fixed =
                        FixedRoot::of_comm_id(&self.setup.settings, "").unwrap_or_else(unnamed);
                    self.try_address(Named { fixed, contact })
                }
                (RootOwner::Creator, _) => {
                    let roots: Result<Vec<_>> = ids.iter().map(|id| Ok(id.unpack()?.1)).collect();
                    self.try_open_roots(&roots?)
                }
            },
        }
    }

    /// Waits for a name to resolve, as a pod's does only some time after it has started.
    fn resolve(&self, fixed: &FixedRoot) -> Result<Contact> {
        loop {
            match fixed.resolve(&self.setup.settings)? {
                Err(error) if Instant::now() < self.deadline => self.warn_if_late(|| error),
                outcome => return outcome,
            }
            std::thread::sleep(LOOKUP_PAUSE);
            self.setup.health.check()?;
        }
    }

    /// For roots that were listening before their addresses were passed on.
    fn try_open_roots(&mut self, roots: &[Contact]) -> Result<Outcome<Job>> {
        match self.try_roots(roots)? {
            Outcome::NoRoot(reason) => Err(reason.creator_lost()),
            done => Ok(done),
        }
    }

    /// A host that finds the address taken checks in too, which exposes a second rank 0.
    fn try_address(&mut self, named: Named) -> Result<Outcome<Job>> {
        let (contact, is_host) = (named.contact.clone(), named.fixed.is_host);
        self.named = Some(named);
        if !is_host.unwrap_or(self.rank == 0) {
            return self.try_roots(&[contact]);
        }
        // A process that is being spawned may hold the previous root's socket until its exec.
        // In an elastic job, members that take the address over may be dying too.
        for _ in 0..if self.is_elastic { 20 } else { 2 } {
            if self.hosted.is_none() {
                let Setup { addresses, settings, .. } = &self.setup;
                self.host(HostedRoot::at(&contact, addresses, settings)?);
            }
            let roots = [self.hosted.as_ref().map_or(&contact, |it| &it.contact).clone()];
            match self.try_roots(&roots)? {
                Outcome::NoRoot(_) => std::thread::sleep(LONGEST_PAUSE),
                found => return Ok(found),
            }
        }
        Err(Error::new(
            ErrorKind::InvalidSetting,
            format_args!("another program or job is using {}", contact.addresses[0]),
            "give this job a port of its own",
        ))
    }

    fn try_file(&mut self, path: &Path) -> Result<Outcome<Job>> {
        self.hosted.take_if(|hosted| self.is_elastic && !hosted.is_current());
        if self.rank == 0 && self.hosted.is_none() {
            self.host(HostedRoot::in_file(path, &self.setup.settings)?);
        }
        let Some(contact) = file::read(path)? else {
            let reason = format!("it has not written {}", path.display());
            return Ok(Outcome::NoRoot(NoRoot::new(reason)));
        };
        let outcome = self.try_roots(std::slice::from_ref(&contact))?;
        if self.rank == 0 && self.hosted.is_none() && matches!(outcome, Outcome::NoRoot(_)) {
            // An earlier job was killed before it could remove the file.
            file::remove(path, &contact);
        }
        Ok(outcome)
    }

    /// The ranks are divided among the roots. The last rank to check in at a secondary root checks
    /// in all of that root's ranks at the first.
    fn try_roots(&mut self, roots: &[Contact]) -> Result<Outcome<Job>> {
        let index = self.rank * roots.len() / self.size;
        // The peer info must hold an address on the network that leads to the root.
        if self.setup.addresses.are_many() {
            let (now, timeout) = (Instant::now(), self.first_answer_timeout());
            let deadline = self.deadline.min(now + timeout).max(now + GRACE);
            match probe(&roots[index], deadline, &self.setup.health)? {
                Ok((local, remote)) => self.setup.addresses.meet(&roots[index], local, remote),
                Err(tried)
                    if tried.was_accepted() && deadline < self.deadline && self.rank != 0 =>
                {
                    return Err(NoRoot::new(tried.to_string()).silent(timeout));
                }
                Err(tried) => return Ok(Outcome::NoRoot(NoRoot::unreachable(&tried))),
            }
        }
        let listener = self.setup.listen(Key(roots[0].token))?;
        let mut check_in = self.check_in(self.rank, vec![listener.peer_info.clone()], 0..self.size);
        let mut job = Job::start(self.setup.clone(), listener, self.rank, self.size)?;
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
            Outcome::Running(root) => Ok(Outcome::Running(root)),
            Outcome::Done(peer_infos) => {
                job.form(peer_infos)?;
                control_thread::tasks().iter().for_each(|task| task.job_formed(job.key));
                Ok(Outcome::Done(job))
            }
        }
    }
}
