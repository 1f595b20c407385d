//! Joining an elastic job: at its first rendezvous, or from its lobby if it is running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::control::{LobbyMessage, Table};
use ccl_core::{Error, ErrorKind, Health, Result};
use ccl_socket::tcp::Key;

use super::{Found, Rendezvous};
use crate::bootstrap::job::{Job, forward_failure};
use crate::bootstrap::launcher::{Progress, report};
use crate::bootstrap::lobby::{Attendance, LobbyConnection, Loss, mask};
use crate::bootstrap::net::{BootstrapListener, Contact};
use crate::bootstrap::root::RootLocation;

/// How long members have to show at a root again, before their job counts as ended.
const ABSENCE: Duration = Duration::from_secs(3);
/// Keeps a failure that repeats from taking a whole core.
const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// How a stay in the lobby has ended.
enum Stay {
    Invited(Box<BootstrapListener>, Table),
    /// The root is lost, but its job may go on without one.
    Interrupted,
    /// If the job is still running, it will soon have a root again.
    Deserted,
}

impl Rendezvous {
    /// Joins, and runs `connect` on the job. A lost peer only makes it try again.
    pub fn join_elastic<T>(
        mut self,
        location: &RootLocation,
        connect: impl Fn(&Job) -> Result<T>,
    ) -> Result<(Job, T)> {
        self.is_elastic = true;
        self.setup.reusable_root = location.is_reusable().then(|| location.clone());
        let (cancelled, deadline) = (self.setup.health.clone(), self.deadline);
        let mut ends_at: Option<Instant> = None;
        loop {
            self.setup.health = Arc::<Health>::default();
            forward_failure(&cancelled, &self.setup.health);
            self.deadline = ends_at.map_or(deadline, |it| it.min(deadline));
            let mut was_invited = false;
            let joined = match self.find(location) {
                Ok(Found::Job(job)) => {
                    let parts = job.connect(&connect).inspect_err(|_| self.hosted = None);
                    parts.map(|parts| Some((*job, parts)))
                }
                Ok(Found::Running(root)) => {
                    let stay = self.wait_in_lobby(location, &root, deadline)?;
                    ends_at = matches!(stay, Stay::Deserted).then(|| Instant::now() + ABSENCE);
                    match stay {
                        Stay::Invited(listener, directory) => {
                            was_invited = true;
                            self.enter(*listener, directory, &connect).map(Some)
                        }
                        _ => Ok(None),
                    }
                }
                Err(_) if ends_at.is_some_and(|it| it <= Instant::now()) => {
                    report(Progress::Late);
                    return Err(self.give_up(&job_has_ended()));
                }
                Err(error) => {
                    let error = self.give_up(&error);
                    self.hosted = None;
                    Err(error)
                }
            };
            match joined {
                Ok(Some((job, parts))) => return Ok((self.attend(job, location), parts)),
                Ok(None) if Instant::now() >= deadline => return Err(self.not_admitted()),
                Ok(None) => {}
                Err(error) => {
                    cancelled.check()?;
                    let may_pass = match error.kind() {
                        ErrorKind::PeerLost | ErrorKind::Aborted => true,
                        ErrorKind::Timeout => was_invited,
                        _ => false,
                    };
                    if !may_pass || Instant::now() >= deadline {
                        return Err(error);
                    }
                    log::warn!("rank {} tries to join again: {error}", self.rank);
                }
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn wait_in_lobby(
        &self,
        location: &RootLocation,
        root: &Contact,
        deadline: Instant,
    ) -> Result<Stay> {
        let request = LobbyMessage::Wait { rank: self.rank };
        let mut connection = LobbyConnection::open(root, &self.setup.settings, &request)?;
        let mut listener = None;
        while Instant::now() < deadline {
            self.setup.health.check()?;
            self.warn_if_late(|| self.not_admitted());
            match connection.receive() {
                Ok(Some(LobbyMessage::RollCall)) => {
                    let peer_info = &listener.insert(self.setup.listen(Key::random()?)?).peer_info;
                    connection.send(&LobbyMessage::Present { peer_info: peer_info.clone() });
                }
                Ok(Some(LobbyMessage::Admitted { key, directory })) => {
                    let Some((mut listener, salt)) = listener.zip(directory.first()) else {
                        return Ok(Stay::Interrupted);
                    };
                    listener.set_key(Key(mask(key, root, salt).to_le_bytes()));
                    return Ok(Stay::Invited(Box::new(listener), directory));
                }
                Ok(Some(LobbyMessage::Status { is_running: false, .. })) => {
                    return Ok(Stay::Deserted);
                }
                // Elsewhere, a running job has no root until that member has been replaced.
                Ok(Some(LobbyMessage::Closing)) if location.suits_every_rank() => {
                    return Ok(Stay::Deserted);
                }
                Ok(_) => {}
                Err(Loss::Closed | Loss::Refused) if location.suits_every_rank() => {
                    return Ok(Stay::Deserted);
                }
                Err(_) => return Ok(Stay::Interrupted),
            }
        }
        Err(self.not_admitted())
    }

    /// The newcomer's side of an admission.
    fn enter<T>(
        &self,
        listener: BootstrapListener,
        directory: Table,
        connect: impl Fn(&Job) -> Result<T>,
    ) -> Result<(Job, T)> {
        let rank = directory.iter().position(|peer_info| *peer_info == listener.peer_info);
        let rank = rank.ok_or_else(|| Error::garbled(0, "a directory"))?;
        let mut job = Job::start(self.setup.clone(), listener, rank, directory.len())?;
        job.form(Some(directory))?;
        let parts = job.connect(connect)?;
        job.confirm_admission()?;
        Ok((job, parts))
    }

    fn attend(&mut self, mut job: Job, location: &RootLocation) -> Job {
        let own = (job.setup.settings.clone(), job.setup.addresses.clone());
        let attendance = Attendance::new(location.clone(), own, self.hosted.take());
        attendance.set_rank(job.rank());
        job.setup.attendance = Some(Arc::new(attendance));
        job
    }

    fn not_admitted(&self) -> Error {
        Error::new(
            ErrorKind::Timeout,
            "a job is running at this root, and has not admitted this process",
            "have its ranks call admit, or raise CCL_SETUP_TIMEOUT; give any other job a root of \
             its own",
        )
    }
}

fn job_has_ended() -> Error {
    Error::new(
        ErrorKind::PeerLost,
        "the job has ended before it admitted this process",
        "start all ranks to run it again",
    )
}
