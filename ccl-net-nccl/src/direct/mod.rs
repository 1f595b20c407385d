//! Direct links: the plugin moves each message between the caller's own registered regions.

mod connector;
mod frame;
mod link;
mod probe;
mod queue;
mod registry;
mod setup_thread;

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, mem, process};

use ccl_core::plugin::Setup;
use ccl_core::transport::{Direct, LinkId, Region, Registration};
use ccl_core::{Error, Result};
use ccl_side_channel::{Listeners, SideChannel};
use link::{Link, SharedLink};
use nix::sys::eventfd::{EfdFlags, EventFd};
use registry::{LinkKey, Memory, Registry};
use setup_thread::{Command, SetupThread};

use crate::devices::Devices;
use crate::errors::socket_error;

pub type InitThread = Arc<dyn Fn() + Send + Sync>;

struct Claimed {
    link: Arc<SharedLink>,
    /// Whether it is in [`DirectLinks::sending`].
    is_sending: bool,
    /// Whether the caller has posted or tested a send since the last `progress`.
    was_polled: bool,
}

struct Running {
    thread: JoinHandle<()>,
    commands: mpsc::Sender<Command>,
    doorbell: Arc<EventFd>,
    process: u32,
}

impl Running {
    fn send(&self, command: Command) {
        _ = self.commands.send(command);
        _ = self.doorbell.write(1);
    }
}

/// The direct links of one rank, as the caller's thread sees them.
pub struct DirectLinks {
    pub properties: Direct,
    /// Of the side channel that the set-up thread serves.
    pub listeners: Listeners,
    pub init_thread: Option<InitThread>,
    /// Whether a transfer has begun or ended since this was last cleared.
    pub has_moved: bool,
    devices: Devices,
    registry: Arc<Registry>,
    /// The thread starts on first use, since host communicators never need it.
    unstarted: Option<Box<SetupThread>>,
    running: Option<Running>,
    links: Vec<Claimed>,
    /// The links that may have sends in flight.
    sending: Vec<LinkId>,
}

impl DirectLinks {
    pub fn new(devices: &Devices, setup: &Setup) -> io::Result<Self> {
        let limits = devices.plugin.devices.iter().map(|device| device.max_message);
        let mut properties = Direct::new(limits.min().unwrap_or_default());
        properties.on_device = devices.has_gpudirect;
        properties.writes_whole_words = devices.nearest.iter().all(|device| !device.forces_flush);
        let (side, registry) = (SideChannel::new(setup)?, Arc::<Registry>::default());
        let listeners = side.listeners()?;
        let thread =
            SetupThread::new(setup.identity().rank, devices.clone(), registry.clone(), side);
        Ok(Self {
            properties,
            listeners,
            init_thread: None,
            has_moved: false,
            devices: devices.clone(),
            registry,
            unstarted: Some(thread.into()),
            running: None,
            links: Vec::new(),
            sending: Vec::new(),
        })
    }

    #[inline]
    pub fn is_started(&self) -> bool {
        self.unstarted.is_none()
    }

    /// Starts the set-up thread if a peer asks for a link before this rank has registered anything.
    pub fn start_if_called(&mut self) -> Result<()> {
        if self.unstarted.as_ref().is_some_and(|thread| thread.is_called()) {
            self.start()?;
        }
        Ok(())
    }

    fn start(&mut self) -> Result<&Running> {
        if let Some(setup_thread) = self.unstarted.take() {
            let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
            let doorbell = Arc::new(EventFd::from_flags(flags).map_err(socket_error)?);
            let ((commands, inbox), rung) = (mpsc::channel(), doorbell.clone());
            let init = self.init_thread.take();
            let thread = thread::Builder::new().name("ccl-net-setup".into()).spawn(move || {
                init.inspect(|init| init());
                setup_thread.run(&inbox, &rung);
            });
            let thread = thread.map_err(socket_error)?;
            self.running = Some(Running { thread, commands, doorbell, process: process::id() });
        }
        self.running.as_ref().ok_or_else(|| self.devices.plugin.error("has no set-up thread"))
    }

    /// # Safety
    ///
    /// As for `Transport::register`.
    pub unsafe fn register(&mut self, region: Region) -> Result<Option<Registration>> {
        if region.len == 0 || region.on_device && !self.properties.on_device {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::new(region) }.map_err(socket_error)?;
        let (reply, answer) = mpsc::channel();
        self.start()?.send(Command::Register(memory, reply));
        let answer =
            answer.recv().map_err(|_| self.devices.plugin.error("has no set-up thread"))?;
        Ok(answer.map(|registration| Box::new(registration) as _))
    }

    pub fn connect(&mut self, key: LinkKey, listeners: Listeners) -> Result<LinkId> {
        self.start()?.send(Command::Connect(key, listeners));
        let link = self.registry.link(key);
        self.links.push(Claimed { link, is_sending: false, was_polled: false });
        self.sending.reserve(self.links.len() - self.sending.len());
        self.has_moved = true;
        Ok(self.links.len() - 1)
    }

    /// Runs `action`, or gives "not yet" while the set-up thread has the link.
    #[inline]
    fn with_link<T: Default + PartialEq>(
        &mut self,
        link: LinkId,
        action: impl FnOnce(&mut Link) -> Result<T>,
    ) -> Result<T> {
        let Some(mut link) = self.links[link].link.try_lock() else { return Ok(T::default()) };
        action(&mut link).inspect(|outcome| self.has_moved |= *outcome != T::default())
    }

    pub fn is_ready(&mut self, link: LinkId) -> Result<bool> {
        self.with_link(link, Link::is_ready)
    }

    /// # Safety
    ///
    /// As for `Transport::post_send`.
    #[inline]
    pub unsafe fn post_send(&mut self, link: LinkId, data: *const u8, len: usize) -> Result<bool> {
        if !(1..=self.properties.max_message).contains(&len) {
            return Err(bad_length(len));
        }
        // SAFETY: the caller's promise, and the check above.
        let is_posted = self.with_link(link, |link| unsafe { link.post_send(data.addr(), len) })?;
        let claimed = &mut self.links[link];
        if is_posted && !mem::replace(&mut claimed.is_sending, true) {
            claimed.was_polled = true;
            self.sending.push(link);
        }
        Ok(is_posted)
    }

    /// # Safety
    ///
    /// As for `Transport::post_receive`.
    #[inline]
    pub unsafe fn post_receive(&mut self, link: LinkId, data: *mut u8, len: usize) -> Result<bool> {
        let capacity = len.min(self.properties.max_message);
        // SAFETY: the caller's promise, and the limit above.
        self.with_link(link, |link| unsafe { link.post_receive(data.addr(), capacity) })
    }

    #[inline]
    pub fn test_send(&mut self, link: LinkId) -> Result<bool> {
        self.links[link].was_polled = true;
        self.with_link(link, Link::test_send)
    }

    #[inline]
    pub fn test_receive(&mut self, link: LinkId) -> Result<Option<usize>> {
        self.with_link(link, Link::test_receive)
    }

    /// Many plugins move a message only while its send is tested, so this tests those that the
    /// caller does not.
    #[inline]
    pub fn progress(&mut self) {
        self.sending.retain(|&link| {
            let claimed = &mut self.links[link];
            if !mem::take(&mut claimed.was_polled)
                && let Some(mut link) = claimed.link.try_lock()
            {
                while link.poll_send() {
                    self.has_moved = true;
                }
                claimed.is_sending = !link.outgoing.is_idle();
            }
            claimed.is_sending
        });
    }

    /// Closes the connections on this thread, since the set-up thread may be blocked.
    pub fn cancel(&mut self) {
        if let Some(running) = self.running.as_ref().filter(|it| it.process == process::id()) {
            running.send(Command::Abort);
            self.links.iter().for_each(|claimed| claimed.link.close());
        }
    }
}

impl Drop for DirectLinks {
    fn drop(&mut self) {
        let Some(running) = self.running.take() else { return };
        // A forked child has no such thread, and must leave its parent's connections alone.
        if running.process != process::id() {
            return mem::forget((running, self.registry.clone()));
        }
        // One link's error is no reason to abort the others. After `cancel`, this does not wait.
        running.send(Command::Close);
        _ = running.thread.join();
    }
}

#[cold]
fn bad_length(len: usize) -> Error {
    let problem = format_args!("the plugin cannot carry a message of {len} bytes");
    Error::invalid(problem, "send from 1 to max_message bytes")
}
