//! The thread that opens and closes direct links.
//!
//! Plugins make CUDA calls as they listen, connect, accept and register. Those can block behind a
//! kernel that waits for data, so they must not be made on the thread that moves it.
//!
//! An end that gets an offer opens its side at once, whether or not its caller has asked for the
//! link.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use ccl_core::transport::Region;
use ccl_core::{Error, ErrorKind, Result};
use ccl_side_channel::{Event, Listeners, SideChannel};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::EventFd;

use super::connector::Connector;
use super::frame::{Frame, Message};
use super::link::SharedLink;
use super::probe;
use super::queue::Registered;
use super::registry::{LinkKey, Memory, Registration, Registry};
use crate::devices::Devices;
use crate::errors::attribute_to_peer;
use crate::errors::socket_error;
use crate::poll_timer::poll_interval;

/// How long an end waits for the requests of a closing link to complete.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

pub enum Command {
    Register(Memory, Sender<Option<Registration>>),
    Connect(LinkKey, Listeners),
    /// Closes all links once their requests have completed, and ends the thread.
    Close,
    /// The same, without waiting.
    Abort,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Connecting,
    /// This end is open, and the peer has not said that its end is.
    Registered,
    Open,
    /// Until this time at most.
    Closing(Instant),
    /// It has closed, or has failed to open.
    Ended,
}

struct Entry {
    link: Arc<SharedLink>,
    stage: Stage,
    /// Kept for as long as the peer may be opening its end.
    connector: Option<Connector>,
    peer_has_opened: bool,
}

pub struct SetupThread {
    rank: usize,
    devices: Devices,
    registry: Arc<Registry>,
    side: SideChannel<Frame>,
    entries: BTreeMap<LinkKey, Entry>,
    /// The links for which the plugin must be polled.
    busy: BTreeSet<LinkKey>,
    disconnections: HashMap<usize, Error>,
    regions: u64,
    last_event: Instant,
    /// Set once the transport is being dropped.
    deadline: Option<Instant>,
}

impl SetupThread {
    pub fn new(
        rank: usize,
        devices: Devices,
        registry: Arc<Registry>,
        side: SideChannel<Frame>,
    ) -> Self {
        let (entries, busy, disconnections, regions, deadline) = Default::default();
        let last_event = Instant::now();
        Self {
            rank,
            devices,
            registry,
            side,
            entries,
            busy,
            disconnections,
            regions,
            last_event,
            deadline,
        }
    }

    /// Whether a peer is connecting to the side channel.
    pub fn is_called(&self) -> bool {
        let descriptors = &mut [PollFd::new(self.side.as_fd(), PollFlags::POLLIN)];
        ppoll(descriptors, Some(Duration::ZERO.into()), None) == Ok(1)
    }

    /// `doorbell` is written after each command.
    pub fn run(mut self, commands: &Receiver<Command>, doorbell: &EventFd) {
        loop {
            _ = doorbell.read();
            commands.try_iter().for_each(|command| self.on_command(command));
            if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                break;
            }
            self.poll_side_channel();
            for key in mem::take(&mut self.busy) {
                self.advance(key);
            }
            if self.deadline.is_some() && self.entries.values().all(|it| it.stage == Stage::Ended) {
                break;
            }
            self.sleep(doorbell);
        }
        for entry in self.entries.into_values() {
            entry.link.lock().poll();
            // A peer that finds a listener or connection closed as it opens its end may crash.
            mem::forget(entry.connector);
        }
        self.registry.close();
    }

    fn sleep(&self, doorbell: &EventFd) {
        let is_polling = !self.busy.is_empty() || self.deadline.is_some();
        let timeout = is_polling.then(|| poll_interval(self.last_event));
        if self.side.has_news() || timeout == Some(Duration::ZERO) {
            return thread::yield_now();
        }
        let descriptors = [self.side.as_fd(), doorbell.as_fd()];
        let descriptors = &mut descriptors.map(|it| PollFd::new(it, PollFlags::POLLIN));
        _ = ppoll(descriptors, timeout.map(Into::into), None);
    }

    fn on_command(&mut self, command: Command) {
        self.last_event = Instant::now();
        match command {
            Command::Register(memory, reply) => _ = reply.send(self.register(memory)),
            Command::Connect(key, listeners) => {
                let called = self.side.call(key.0, &listeners);
                self.listen(key);
                if let Err(cause) = called {
                    self.on_socket_error(cause);
                }
            }
            Command::Close => {
                self.deadline.get_or_insert(self.last_event + CLOSE_TIMEOUT);
                self.busy.extend(self.entries.keys());
            }
            Command::Abort => self.deadline = Some(self.last_event),
        }
    }

    fn register(&mut self, mut memory: Memory) -> Option<Registration> {
        if memory.on_device() && !probe::accepts(&self.devices, &mut memory) {
            return None;
        }
        self.regions += 1;
        let device = |(peer, channel)| self.devices.for_link(self.rank, peer, channel);
        let links = self.entries.iter().map(|(key, entry)| (&*entry.link, device(*key)));
        let on_device = memory.on_device();
        let links = links.filter(|(_, device)| !on_device || self.devices.is_nearest(device));
        Some(self.registry.add(self.regions, memory, links))
    }

    /// Begins to open a link, unless that has been done.
    fn listen(&mut self, key @ (peer, channel): LinkKey) {
        if self.entries.contains_key(&key) {
            return;
        }
        let (link, stage) = (self.registry.link(key), Stage::Connecting);
        let mut entry = Entry { link, stage, connector: None, peer_has_opened: false };
        let listened = match self.disconnections.get(&peer) {
            Some(disconnection) => Err(disconnection.clone()),
            None => Connector::listen(
                self.devices.plugin,
                self.devices.for_link(self.rank, peer, channel),
            ),
        };
        match listened {
            Ok((connector, handle)) => {
                entry.connector = Some(connector);
                _ = self.side.say(peer, Frame::new(channel, Message::Offer(handle)));
            }
            Err(failure) => entry.fail(key, &failure, &mut self.side),
        }
        self.entries.insert(key, entry);
    }

    fn poll_side_channel(&mut self) {
        match self.side.poll() {
            Ok(events) => events.into_iter().for_each(|event| match event {
                Event::Said(peer, frame) => self.on_frame(peer, &frame),
                Event::Gone(peer, disconnection) => self.on_disconnection(peer, disconnection),
            }),
            Err(cause) => self.on_socket_error(cause),
        }
    }

    /// The side channel does not say whose connection it could not make.
    fn on_socket_error(&mut self, cause: io::Error) {
        let failure = socket_error(cause);
        for (&key, entry) in self.entries.iter_mut().filter(|it| it.1.stage == Stage::Connecting) {
            entry.fail(key, &failure, &mut self.side);
        }
    }

    fn on_frame(&mut self, peer: usize, frame: &Frame) {
        let Some((channel, message)) = frame.decode() else { return };
        let key = (peer, channel);
        if matches!(message, Message::Offer(_)) && !self.entries.contains_key(&key) {
            if self.deadline.is_some() {
                _ = self.side.say(peer, Frame::new(channel, Message::Failed("it has left".into())));
                return;
            }
            self.listen(key);
        }
        let Some(entry) = self.entries.get_mut(&key) else { return };
        self.last_event = Instant::now();
        match (message, entry.stage) {
            (Message::Offer(handle), Stage::Connecting) => {
                entry.connector.iter_mut().for_each(|it| it.on_peer_handle(handle));
            }
            (Message::Opened, _) => entry.on_peer_opened(),
            (Message::Failed(cause), _) => {
                let problem = format_args!("rank {peer} could not open its end of a link: {cause}");
                let remedy = "see that rank's output with NCCL_DEBUG=INFO";
                let failure = Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(peer);
                entry.link.lock().fail(&failure);
                (entry.stage, entry.connector) = (Stage::Ended, None);
            }
            (Message::Closing(counts), Stage::Open | Stage::Closing(_)) => {
                entry.link.lock().on_peer_closing(counts);
                entry.begin_closing(key, &mut self.side);
            }
            _ => return,
        }
        self.busy.insert(key);
    }

    fn on_disconnection(&mut self, peer: usize, disconnection: Error) {
        for (_, entry) in self.entries.range_mut((peer, 0)..=(peer, u8::MAX)) {
            let mut link = entry.link.lock();
            link.disconnection.get_or_insert_with(|| disconnection.clone());
            if !link.is_open {
                link.fail(&disconnection);
            }
            drop(link);
            (entry.stage, entry.connector) = (Stage::Ended, None);
        }
        self.disconnections.entry(peer).or_insert(disconnection);
    }

    /// Takes a link as far as it can go now, and marks it as busy if it must be polled again.
    fn advance(&mut self, key @ (peer, channel): LinkKey) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if let (Stage::Connecting, Some(connector)) = (entry.stage, &mut entry.connector) {
            let device = self.devices.for_link(self.rank, peer, channel);
            let is_nearest = self.devices.is_nearest(device);
            let install = |comms| self.registry.install(&entry.link, comms, device, is_nearest);
            let comms = connector.poll().map_err(|it| attribute_to_peer(peer, None, it));
            match comms.and_then(|comms| comms.map(install).transpose()) {
                Ok(None) => {}
                Ok(Some(())) => {
                    _ = self.side.say(peer, Frame::new(channel, Message::Opened));
                    (entry.stage, self.last_event) = (Stage::Registered, Instant::now());
                    if entry.peer_has_opened {
                        entry.on_peer_opened();
                    }
                }
                Err(failure) => entry.fail(key, &failure, &mut self.side),
            }
        }
        if self.deadline.is_some() {
            entry.begin_closing(key, &mut self.side);
        }
        if let Stage::Closing(deadline) = entry.stage
            && (entry.poll_closing().unwrap_or(true) || deadline <= Instant::now())
        {
            entry.stage = Stage::Ended;
        }
        if matches!(entry.stage, Stage::Connecting | Stage::Closing(_)) {
            self.busy.insert(key);
        }
    }
}

impl Entry {
    /// A sender may exit once its sends have completed, so it starts only when both ends are open.
    fn on_peer_opened(&mut self) {
        self.peer_has_opened = true;
        // Closing the listener may take CUDA calls too.
        self.connector.take_if(|_| self.stage != Stage::Connecting);
        if self.stage == Stage::Registered {
            self.link.lock().is_open = true;
            self.stage = Stage::Open;
        }
    }

    fn fail(&mut self, (peer, channel): LinkKey, failure: &Error, side: &mut SideChannel<Frame>) {
        log::info!("channel {channel} to rank {peer} did not open: {failure}");
        self.link.lock().fail(failure);
        self.stage = Stage::Ended;
        _ = side.say(peer, Frame::new(channel, Message::Failed(failure.problem().into())));
    }

    fn begin_closing(&mut self, (peer, channel): LinkKey, side: &mut SideChannel<Frame>) {
        if self.stage == Stage::Open {
            let counts = self.link.lock().counts();
            _ = side.say(peer, Frame::new(channel, Message::Closing(counts)));
            self.stage = Stage::Closing(Instant::now() + CLOSE_TIMEOUT);
        }
    }

    /// Returns whether the link has nothing left in flight.
    fn poll_closing(&self) -> Result<bool> {
        let link = self.link.lock();
        let lacks_region = link.owes_empty_sends() && link.outgoing.any_region().is_none();
        let comm = link.outgoing.comm.clone().filter(|_| lacks_region);
        drop(link);
        // Even an empty send needs a memory handle.
        if let Some(comm) = comm {
            static mut SPARE: [u8; 64] = [0; _];
            let region = Region::host((&raw mut SPARE).cast(), 64);
            // SAFETY: the memory is static, and nothing reads or writes it.
            let spare = unsafe { Registered::new(&comm, 0, &region) }?;
            self.link.lock().outgoing.add_region(spare);
        }
        Ok(self.link.lock().poll_closing())
    }
}
