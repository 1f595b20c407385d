//! Verbs transports that one thread drives, and their log.

use std::collections::HashMap;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, mem};

use ccl::transports::{Borrow, Catalog, Identity, Region, Transport};
use ccl::{Result, Settings};
use ccl_core::transport::{DIRECT_DEPTH, LinkId, Registration};
use log::{Level, LevelFilter, Log, Metadata, Record};
use memmap2::MmapMut;

pub const CHUNK: usize = 128 << 10;
pub const MEMORY: usize = DIRECT_DEPTH * CHUNK;

/// The file that the packages hold as `lib/libccl-ib.so`.
pub fn plugin() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libccl_ib_plugin.so")
}

pub fn settings(variables: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    let owned = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    settings.transport_variables.extend(owned);
    settings
}

/// Host memory stands in for a GPU's, so tests show the logic and nothing of GPUDirect.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Unregistered,
    Host,
    Device { needs_flush: bool },
}

/// One rank, with a slot for each of a direct link's messages.
pub struct End {
    pub transport: Box<dyn Transport>,
    pub registration: Option<Registration>,
    memory: MmapMut,
}

impl End {
    pub fn new(rank: usize, size: usize, settings: &Settings, kind: Memory) -> Self {
        let identity = Identity::new(rank, size, [0; 16], [1; 16]);
        let transport = Catalog::load(settings).unwrap().open("ib", &identity).unwrap();
        let memory = MmapMut::map_anon(MEMORY).unwrap();
        let mut end = Self { transport, registration: None, memory };
        let mut region = Region::host(end.memory.as_mut_ptr(), MEMORY);
        if let Memory::Device { needs_flush } = kind {
            (region.on_device, region.needs_flush) = (true, needs_flush);
        }
        if kind != Memory::Unregistered {
            // SAFETY: the memory is dropped last.
            end.registration = unsafe { end.transport.register(region) }.unwrap();
        }
        end
    }

    pub fn slot(&mut self, message: usize) -> &mut [u8] {
        &mut self.memory[message % DIRECT_DEPTH * CHUNK..][..CHUNK]
    }

    pub fn connect_direct(&mut self, rank: usize, peer: &Self, channel: u8) -> LinkId {
        self.transport.connect_direct(rank, channel, &peer.transport.address()).unwrap()
    }

    pub fn post_send(&mut self, link: LinkId, message: usize, len: usize) -> Result<bool> {
        let data = self.slot(message).as_ptr();
        // SAFETY: tests leave a slot alone while its message is under way.
        unsafe { self.transport.post_send(link, data, len) }
    }

    pub fn post_receive(&mut self, link: LinkId, message: usize, capacity: usize) -> Result<bool> {
        let data = self.slot(message).as_mut_ptr();
        // SAFETY: as above.
        unsafe { self.transport.post_receive(link, data, capacity) }
    }

    /// Sends a whole slot over a ring link, as a host communicator does.
    pub fn send(&mut self, link: LinkId, message: usize) -> bool {
        let Some(slot) = self.transport.reserve(link, CHUNK).unwrap() else { return false };
        let mut data = self.slot(message).as_ptr();
        // SAFETY: as above, and the reserved slot has room.
        unsafe {
            if self.transport.borrows(link, data, CHUNK) == Borrow::No {
                slot.as_ptr().copy_from(data, CHUNK);
                data = slot.as_ptr();
            }
            self.transport.send(link, Default::default(), data, CHUNK).unwrap();
        }
        true
    }

    /// Receives a whole slot over a ring link.
    pub fn receive(&mut self, link: LinkId, message: usize) -> bool {
        let target = NonNull::from(self.slot(message));
        // SAFETY: as above, and an arrival is readable until it is released.
        unsafe {
            let arrival = self.transport.receive(link, Some(target)).unwrap();
            let Some(arrival) = arrival else { return false };
            assert_eq!(arrival.len, CHUNK);
            target.cast::<u8>().as_ptr().copy_from(arrival.data, CHUNK);
        }
        self.transport.release(link).unwrap();
        true
    }
}

/// Repeats `attempt` until it gives something, while only these ends make progress.
#[track_caller]
pub fn until<const N: usize, T>(
    mut ends: [&mut End; N],
    mut attempt: impl FnMut(&mut [&mut End; N]) -> Option<T>,
) -> T {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        let is_late = Instant::now() > deadline;
        ends.iter_mut().for_each(|end| end.transport.progress().unwrap());
        if let Some(outcome) = attempt(&mut ends) {
            return outcome;
        }
        assert!(!is_late, "nothing moved");
    }
}

/// What this process has logged.
pub struct Logged(Mutex<Vec<(Level, String)>>);

impl Logged {
    pub fn install() -> &'static Self {
        static LOGGED: Logged = Logged(Mutex::new(Vec::new()));
        log::set_logger(&LOGGED).unwrap();
        log::set_max_level(LevelFilter::Debug);
        &LOGGED
    }

    /// Empties the log, and gives its lines of one level.
    pub fn take(&self, level: Level) -> Vec<String> {
        let lines = mem::take(&mut *self.0.lock().unwrap());
        lines.into_iter().filter(|line| line.0 == level).map(|line| line.1).collect()
    }

    /// Closes `end`, and gives the counters that it logs.
    pub fn counters(&self, end: End) -> HashMap<String, usize> {
        drop(end);
        let line = self.take(Level::Debug).pop().unwrap();
        let counters = line.split_once("closes after ").unwrap().1.split(' ');
        let counters = counters.map(|counter| counter.split_once('=').unwrap());
        counters.map(|(name, count)| (name.into(), count.parse().unwrap())).collect()
    }
}

impl Log for Logged {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        self.0.lock().unwrap().push((record.level(), record.args().to_string()));
    }

    fn flush(&self) {}
}
