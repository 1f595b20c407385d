//! A member's side of the lobby: it counts who waits, and keeps a root open for them.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl_core::control::{LobbyMessage, Table};
use ccl_socket::tcp::Key;

use super::{LobbyConnection, Loss, SILENCE, mask};
use crate::Settings;
use crate::bootstrap::net::{Addresses, Contact};
use crate::bootstrap::root::{HostedRoot, RootLocation, file};
use crate::bootstrap::runtime::control_thread::spawn_without_signals;
use crate::sys::{LOBBY_THREAD, lock, warn};

/// So many of the lowest ranks attend, which bounds the root's connections in a job of any size.
const ATTENDING_RANKS: usize = 8;
/// The pause before looking for the root again. It doubles up to a limit.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How often to check that the root's file still leads to it.
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Shared by a process's communicators of one elastic job. Dropping it leaves the lobby.
pub struct Attendance {
    shared: Arc<Shared>,
    has_thread: AtomicBool,
    process: u32,
}

struct Shared {
    location: RootLocation,
    settings: Settings,
    addresses: Addresses,
    waiting: AtomicUsize,
    has_left: AtomicBool,
    hosted: Mutex<Option<Arc<HostedRoot>>>,
    /// The root that this member is connected to.
    current: Mutex<Option<Contact>>,
}

impl Attendance {
    /// `hosted` is the root that this process has opened, if it has.
    pub fn new(
        location: RootLocation,
        (settings, addresses): (Settings, Addresses),
        hosted: Option<Arc<HostedRoot>>,
    ) -> Self {
        hosted.iter().for_each(|hosted| hosted.root.set_run_by_member());
        let (waiting, has_left, current) = Default::default();
        let hosted = Mutex::new(hosted);
        let shared = Shared { location, settings, addresses, waiting, has_left, hosted, current };
        Self { shared: Arc::new(shared), has_thread: false.into(), process: std::process::id() }
    }

    /// Takes note of this process's rank in a new communicator.
    pub fn set_rank(&self, rank: usize) {
        let attends = rank < ATTENDING_RANKS || lock(&self.shared.hosted).is_some();
        let is_found = self.shared.location.is_reusable();
        if attends && is_found && !self.has_thread.swap(true, Ordering::Relaxed) {
            let shared = self.shared.clone();
            if let Err(cause) = spawn_without_signals(LOBBY_THREAD, move || shared.run()) {
                self.has_thread.store(false, Ordering::Relaxed);
                warn(&format!("rank {rank} cannot start a thread to see replacements: {cause}"));
            }
        }
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.shared.waiting.load(Ordering::Relaxed)
    }

    /// The lobby corrects this with its next status.
    pub fn forget_waiting(&self) {
        self.shared.waiting.store(0, Ordering::Relaxed);
    }

    /// Gives `count` waiting processes, or all, the job's key and directory, and returns their peer
    /// info. There is none if the lobby cannot be reached.
    pub fn invite(&self, key: Key, members: &Table, count: Option<usize>) -> Option<Table> {
        let current = lock(&self.shared.current).clone();
        let root = current.or_else(|| self.shared.locate())?;
        let key = mask(u128::from_le_bytes(key.0), &root, members.first()?);
        let request = LobbyMessage::Admit { key, members: members.clone(), count };
        let mut connection = LobbyConnection::open(&root, &self.shared.settings, &request).ok()?;
        let deadline = Instant::now() + SILENCE;
        while Instant::now() < deadline {
            if let Some(LobbyMessage::Admitted { directory, .. }) = connection.receive().ok()? {
                return directory.strip_prefix(&members[..]).map(<[_]>::to_vec);
            }
        }
        None
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        // A forked child has a copy, but neither the thread nor the root.
        if self.process != std::process::id() {
            return std::mem::forget(self.shared.clone());
        }
        self.shared.has_left.store(true, Ordering::Relaxed);
        if let Some(hosted) = lock(&self.shared.hosted).take() {
            hosted.root.announce_closing();
        }
    }
}

impl Shared {
    /// Name servers and shared folders can block, so the control thread cannot do this.
    fn run(&self) {
        let mut pause = FIRST_PAUSE;
        while !self.has_left() {
            lock(&self.hosted).take_if(|hosted| !hosted.is_current());
            let hosted = lock(&self.hosted).as_ref().map(|hosted| hosted.contact.clone());
            let root = hosted.or_else(|| self.locate());
            let ending = root.as_ref().map_or(Err(Loss::Refused), |it| self.attend(it, &mut pause));
            self.waiting.store(0, Ordering::Relaxed);
            *lock(&self.current) = None;
            if matches!(ending, Err(Loss::Refused | Loss::Silent)) && self.take_over(root) {
                pause = FIRST_PAUSE;
            }
            sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }

    fn locate(&self) -> Option<Contact> {
        match &self.location {
            RootLocation::File(path) => file::read(path).ok()?,
            RootLocation::Address(fixed) => fixed.resolve(&self.settings).ok()?.ok(),
            _ => None,
        }
    }

    /// Stays connected to `root` for as long as it is the job's.
    fn attend(&self, root: &Contact, pause: &mut Duration) -> Result<(), Loss> {
        let connection = LobbyConnection::open(root, &self.settings, &LobbyMessage::Attend);
        let mut connection = connection.map_err(|_| Loss::Closed)?;
        let mut checked = Instant::now();
        while !self.has_left() {
            match connection.receive()? {
                Some(LobbyMessage::Status { waiting, .. }) => {
                    self.waiting.store(waiting, Ordering::Relaxed);
                    lock(&self.current).get_or_insert_with(|| root.clone());
                    *pause = FIRST_PAUSE;
                }
                // The job is probably ending, and then needs no new root.
                Some(LobbyMessage::Closing) => *pause = LONGEST_PAUSE,
                _ => {}
            }
            if checked.elapsed() > FILE_CHECK_INTERVAL {
                checked = Instant::now();
                if !self.location.leads_to(root) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Opens a root in place of the `lost` one, unless another process has, or its address is on
    /// another host. Returns whether it did.
    fn take_over(&self, lost: Option<Contact>) -> bool {
        if self.has_left() || lock(&self.hosted).is_some() {
            return false;
        }
        let is_here = |root: &Contact| {
            root.addresses.iter().any(|address| UdpSocket::bind((address.ip(), 0)).is_ok())
        };
        let opened = match (&self.location, lost) {
            (RootLocation::File(path), lost) => {
                lost.iter().for_each(|lost| file::remove(path, lost));
                HostedRoot::in_file(path, &self.settings)
            }
            (_, Some(lost)) if is_here(&lost) => {
                HostedRoot::at(&lost, &self.addresses, &self.settings)
            }
            _ => return false,
        };
        let Ok(Some(opened)) = opened else { return false };
        opened.root.open_lobby(&self.settings);
        opened.root.set_run_by_member();
        let mut hosted = lock(&self.hosted);
        *hosted = (!self.has_left()).then(|| Arc::new(opened));
        true
    }
}
