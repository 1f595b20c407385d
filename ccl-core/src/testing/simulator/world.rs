//! The simulated clock, the processes and the event queue.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt::{self, Write};
use core::future::poll_fn;
use core::task::Poll;
use core::time::Duration;

use spin::Mutex;

use super::connections::{self, Connection, Node};
use super::fault::Faults;
use super::invariants::Record;
use super::random::{Random, mix};
use super::wires::{self, Wires};
use crate::control::Roster;
use crate::types::Health;

pub const PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// Far beyond every timeout and temporary fault, so a process that still waits then is hung.
const TIME_LIMIT: Duration = Duration::from_secs(200);
/// The same limit in events, which catches a livelock.
const EVENTS_PER_PROCESS: u64 = 200_000;

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Wake {
        process: usize,
    },
    Turn {
        node: usize,
    },
    Connection(connections::Packet),
    Wire(wires::Packet),
    /// The transport drops the link if this packet is still held under this key.
    KeepAlive(wires::Packet, (Duration, u64)),
    Thaw {
        process: usize,
    },
    Heal,
    Retransmit {
        connection: usize,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Running,
    Frozen,
    /// It will never be thawed.
    Stopped,
    Crashed,
    Ended,
}

#[derive(Default)]
pub struct Process {
    pub status: Status,
    pub host: u8,
    /// Packets pass only between processes on one side.
    pub side: u8,
    /// Fails when the application aborts.
    pub abort: Arc<Health>,
    pub nodes: Vec<usize>,
    is_woken: bool,
}

#[derive(Default)]
pub struct World {
    pub seed: u64,
    pub random: Random,
    pub now: Duration,
    /// Every packet takes this long, and up to `jitter` more.
    pub latency: Duration,
    pub jitter: Duration,
    pub processes: Vec<Process>,
    pub roots: Vec<Roster>,
    pub nodes: Vec<Node>,
    pub connections: Vec<Connection>,
    pub wires: Wires,
    pub faults: Faults,
    pub record: Record,
    pub trace: Option<String>,
    pub digest: u64,
    /// How many events have happened.
    pub events: u64,
    pub is_over: bool,
    /// How many processes have not ended, and will run again.
    pub awaited: usize,
    queue: BTreeMap<(Duration, u64), Event>,
    /// Events that wait for a thaw or for the end of a partition.
    held: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
}

impl World {
    pub fn new(seed: u64, processes: usize, roots: usize) -> Self {
        let mut world = Self { seed, random: Random::new(seed, 0), ..Self::default() };
        world.processes.resize_with(processes, Process::default);
        world.roots = (0..roots).map(|root| Roster::new(root as u128)).collect();
        world.awaited = processes;
        (0..processes).for_each(|process| world.wake(process));
        world
    }

    pub fn random(seed: u64) -> Self {
        let mut random = Random::new(seed, 1);
        let most = if random.one_in(16) { 13 } else { 6 };
        let size = 2 + random.below(most);
        let mut world = Self::new(seed, size, 1 + usize::from(random.one_in(4)));
        let hosts = 1 + random.below(size);
        world.processes.iter_mut().for_each(|process| process.host = random.below(hosts) as u8);
        world.latency = Duration::from_micros(random.pick(&[1, 50]));
        world.jitter = Duration::from_micros(random.pick(&[10, 1_000, 30_000]));
        world.wires = Wires::random(&mut random);
        world.faults = Faults::random(&mut random, size);
        world
    }

    pub fn schedule(&mut self, time: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.insert((time, self.scheduled), event);
    }

    /// When a packet that leaves now arrives, on a path whose last packet arrives at `last`.
    pub fn arrival(&mut self, last: Duration) -> Duration {
        last.max(self.now + self.latency + self.random.time(self.jitter))
    }

    /// When a thread that is woken now gets to run.
    pub fn soon(&mut self) -> Duration {
        self.now + self.random.time(self.jitter / 4)
    }

    pub fn wake(&mut self, process: usize) {
        if !core::mem::replace(&mut self.processes[process].is_woken, true) {
            let time = self.soon();
            self.schedule(time, Event::Wake { process });
        }
    }

    /// Processes events until a process has to run, or has crashed. `None` is the end.
    pub fn next_to_run(&mut self) -> Option<usize> {
        let most_events = EVENTS_PER_PROCESS * self.processes.len() as u64;
        while self.awaited > 0
            && !self.is_over
            && self.now < TIME_LIMIT
            && self.events < most_events
        {
            if let Some(victim) = self.inject_fault() {
                return Some(victim);
            }
            let (key @ (time, number), event) = self.queue.pop_first()?;
            self.now = self.now.max(time);
            if self.is_held(event) {
                self.held.insert(key, event);
                if let Event::Wire(packet) = event {
                    self.schedule(self.now + 2 * PEER_TIMEOUT, Event::KeepAlive(packet, key));
                }
                continue;
            }
            self.events += 1;
            self.digest = mix(mix(self.digest, number), self.now.as_nanos() as u64);
            match event {
                Event::Wake { process } => {
                    self.processes[process].is_woken = false;
                    return Some(process);
                }
                Event::Turn { node } => self.take_turn(node, time),
                Event::Connection(packet) => self.deliver_on_connection(packet),
                Event::Wire(packet) => self.deliver_on_wire(packet),
                Event::KeepAlive(packet, key) if self.held.contains_key(&key) => self.sever(packet),
                Event::KeepAlive(..) => {}
                Event::Thaw { process } => self.thaw(process),
                Event::Heal => self.heal(),
                Event::Retransmit { connection } => self.retransmit(connection),
            }
        }
        None
    }

    fn is_held(&self, event: Event) -> bool {
        let process_of = |node: usize| &self.processes[self.nodes[node].process];
        let is_still = |it: &Process| matches!(it.status, Status::Frozen | Status::Stopped);
        match event {
            Event::Wake { process } => is_still(&self.processes[process]),
            Event::Turn { node } => is_still(process_of(node)),
            Event::Connection(packet) => {
                let Connection { nodes, is_backing_off, .. } = self.connections[packet.connection];
                packet.crosses_network() && (is_backing_off || self.is_partitioned(nodes))
            }
            Event::Wire(packet) => self.is_partitioned([packet.from, packet.to]),
            Event::KeepAlive(..) | Event::Thaw { .. } | Event::Heal | Event::Retransmit { .. } => {
                false
            }
        }
    }

    /// Whether two nodes are on different hosts.
    pub fn are_apart(&self, nodes: [usize; 2]) -> bool {
        let [one, other] = nodes.map(|node| self.processes[self.nodes[node].process].host);
        one != other
    }

    pub fn is_partitioned(&self, nodes: [usize; 2]) -> bool {
        let [one, other] = nodes.map(|node| self.processes[self.nodes[node].process].side);
        one != other
    }

    /// Held events keep their original times, so each path stays in order.
    pub fn release_held(&mut self) {
        self.queue.append(&mut self.held);
    }

    pub fn end(&mut self, process: usize) {
        if self.processes[process].status == Status::Running {
            self.processes[process].status = Status::Ended;
            self.awaited -= 1;
        }
    }

    pub fn note(&mut self, text: fmt::Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            let _ = writeln!(trace, "{:11.6}  {text}", self.now.as_secs_f64());
        }
    }
}

/// The world, as processes and their transports hold it.
#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub fn new(world: World) -> Self {
        Self(Arc::new(Mutex::new(world)))
    }

    pub fn with<T>(&self, action: impl FnOnce(&mut World) -> T) -> T {
        action(&mut self.0.try_lock().expect("one thing happens at a time"))
    }

    pub fn into_inner(self) -> World {
        self.with(core::mem::take)
    }

    /// Waits until `ready` gives a value. It is asked whenever the process is woken.
    pub async fn until<T>(&self, mut ready: impl FnMut(&mut World) -> Option<T>) -> T {
        poll_fn(|_| self.with(&mut ready).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// The same for `process`, but gives `None` once `limit` has passed.
    pub async fn within<T>(
        &self,
        process: usize,
        limit: Duration,
        mut ready: impl FnMut(&mut World) -> Option<T>,
    ) -> Option<T> {
        let deadline = self.with(|world| {
            world.schedule(world.now + limit, Event::Wake { process });
            world.now + limit
        });
        self.until(|world| ready(world).map(Some).or((world.now >= deadline).then_some(None))).await
    }

    pub async fn sleep(&self, process: usize, time: Duration) {
        self.within(process, time, |_| None::<()>).await;
    }

    /// Waits until the process is next woken.
    pub async fn woken(&self) {
        let mut has_waited = false;
        self.until(|_| core::mem::replace(&mut has_waited, true).then_some(())).await;
    }
}
