//! A communicator's windows, and the peers' parts of each.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Result};

use super::flat::{Arena, Slot};
use super::inbound::Inbound;
use super::part::MappedPart;
use super::records::Records;
use super::{FlatLayout, Relay, lock};
use crate::driver::Device;
use crate::driver::allocation::Allocation;
use crate::kernel::{Kernels, Status, faults};
use crate::p2p::{Announcement, MAX_WINDOWS, Registration, Sharing, Standing, WindowMemory};

/// `NCCL_WIN_COLL_SYMMETRIC`: all ranks register the window, and use it alike in collectives.
const SYMMETRIC: u32 = 1;
/// How long a registration waits for its peers, where nothing shows that they will register too.
const PATIENCE: Duration = Duration::from_secs(1);
/// Set once that has run out. The program may have local windows, and pays for that only once.
static HAS_WAITED_IN_VAIN: AtomicBool = AtomicBool::new(false);

/// The ranks whose windows this one can map.
pub struct Neighbours {
    /// Each with whether it uses this context, in order.
    pub peers: Vec<(usize, bool)>,
    /// NCCL's LSA team: consecutive ranks that all map each other. It is equally long on all ranks.
    pub team: Range<usize>,
    /// False if one is in this process with another context, where CUDA opens no IPC handle of ours.
    pub can_open_handles: bool,
}

pub struct Window {
    pub number: u32,
    pub own: Range<u64>,
    /// The value of its `ncclWindow_t`.
    pub record: u64,
    record_index: usize,
    flags: u32,
    pub announcement: Announcement,
    mapped: Mutex<Mapped>,
    /// The relay and this rank's own puts may use the memory after its owner has dropped it.
    _allocation: Option<Arc<Allocation>>,
    registration: Mutex<Registration>,
}

#[derive(Default)]
struct Mapped {
    /// Chosen once, when the first part is mapped.
    slot: Option<Option<Slot>>,
    /// By rank.
    parts: HashMap<usize, MappedPart>,
}

#[derive(Default)]
struct Table {
    registered: u32,
    live: BTreeMap<u32, Arc<Window>>,
    /// Each with the number of the last launch that may use it.
    retired: Vec<(Arc<Window>, u64)>,
}

pub struct Windows {
    pub neighbours: Neighbours,
    pub relay: Option<Arc<Relay>>,
    table: Mutex<Table>,
    records: Mutex<Records>,
    arena: Mutex<Arena>,
    /// Whether the program's own kernels may use windows at any time.
    has_device_api: AtomicBool,
    sharing: Option<Arc<Sharing>>,
    status: Arc<Status>,
    /// How long a call waits for a peer to register a window.
    pub timeout: Duration,
    rank: usize,
    device: Device,
}

impl Windows {
    pub fn new(
        device: &Device,
        (rank, ranks): (usize, usize),
        neighbours: Neighbours,
        (sharing, status, kernels): (Option<Arc<Sharing>>, Arc<Status>, &Arc<Kernels>),
        timeout: Duration,
    ) -> Result<Self> {
        let start_relay = || {
            let inbound = Inbound::new(device, kernels.clone(), status.clone(), timeout)?;
            Relay::new(device, ranks, inbound).map(Arc::new)
        };
        Ok(Self {
            relay: (neighbours.team.len() < ranks).then(start_relay).transpose()?,
            records: Mutex::new(Records::new(device, rank, ranks, neighbours.team.clone())),
            neighbours,
            table: Mutex::default(),
            arena: Mutex::default(),
            has_device_api: AtomicBool::new(false),
            sharing,
            status,
            timeout,
            rank,
            device: device.clone(),
        })
    }

    /// Whether this rank's kernels write to the windows of `peer` themselves.
    pub fn is_direct(&self, peer: usize) -> bool {
        peer == self.rank || self.neighbours.peers.binary_search_by_key(&peer, |it| it.0).is_ok()
    }

    pub fn device_bytes(&self) -> usize {
        lock(&self.records).bytes()
    }

    /// The range has been checked, and the context is current.
    pub fn register(
        &self,
        own: Range<u64>,
        flags: u32,
        shared: Registration,
    ) -> Result<Arc<Window>> {
        if lock(&self.table).live.len() >= MAX_WINDOWS {
            let problem = format_args!("the communicator has {MAX_WINDOWS} windows already");
            return Err(Error::invalid(problem, "deregister some, or use fewer and longer ones"));
        }
        let announcement = Announcement::of(&self.device, &own, self.neighbours.can_open_handles);
        let allocation = Allocation::starting_at(own.start - announcement.offset as u64);
        if let Some(allocation) = &allocation {
            allocation.settle()?;
            allocation.keep_pages();
        }
        let mut records = lock(&self.records);
        let record_index = records.take()?;
        let window = Arc::new(Window {
            // Numbers are given under the lock on the records, so peers hear of them in order.
            number: lock(&self.table).registered,
            own,
            record: records.address(record_index),
            record_index,
            flags,
            announcement,
            mapped: Mutex::default(),
            _allocation: allocation,
            registration: Mutex::new(shared),
        });
        let mut table = lock(&self.table);
        table.registered += 1;
        table.live.insert(window.number, window.clone());
        drop(table);
        let Window { number, own, announcement, .. } = &*window;
        self.relay.iter().for_each(|relay| relay.inbound.add_window(*number, own.clone()));
        if let Some(sharing) = &self.sharing {
            sharing.announce(*number, announcement, own.start, &self.neighbours.peers);
        }
        drop(records);
        // This may block behind a kernel that waits for a put into the new window, so it comes last.
        self.free_retired();
        Ok(window)
    }

    pub fn deregister(&self, number: u32) {
        let Some(window) = lock(&self.table).live.remove(&number) else { return };
        self.relay.iter().for_each(|relay| relay.inbound.remove_window(number));
        if let Some(sharing) = &self.sharing {
            self.neighbours.peers.iter().for_each(|it| sharing.withdraw_window(number, it.0));
        }
        drop(std::mem::take(&mut *lock(&window.registration)));
        lock(&self.table).retired.push((window, self.status.issued()));
        self.free_retired();
    }

    /// Unmaps the deregistered windows that no launch uses any more. After a failure kernels may
    /// still be running, and CUDA calls may block behind them.
    pub fn free_retired(&self) {
        if self.status.has_ended() {
            return;
        }
        let is_unused = |it: &mut (_, u64)| it.1 <= self.status.ended();
        let unused: Vec<_> = lock(&self.table).retired.extract_if(.., is_unused).collect();
        for (window, _) in unused {
            // This fails only in a context that runs no kernel any more.
            let _ = lock(&self.records).give_back(window.record_index);
        }
    }

    pub fn get(&self, number: u32) -> Result<Arc<Window>> {
        lock(&self.table).live.get(&number).cloned().ok_or_else(|| {
            let problem = format_args!("this rank has no window {number}");
            Error::invalid(problem, "register it on all ranks, and keep it while it is in use")
        })
    }

    /// The oldest symmetric window that holds all of `range`.
    pub fn holding(&self, range: &Range<u64>) -> Option<Arc<Window>> {
        let holds = |it: &&Arc<Window>| {
            it.flags & SYMMETRIC != 0 && it.own.start <= range.start && range.end <= it.own.end
        };
        lock(&self.table).live.values().find(holds).cloned()
    }

    fn standing(&self, window: &Window, peer: usize, deadline: Instant) -> Option<Standing> {
        let mailbox = &self.sharing.as_ref()?.mailbox;
        mailbox.wait(peer, (deadline, &self.status), |from| from.standing(window.number))
    }

    /// The part of `peer`, another direct rank, once it has registered that. `None` if it has
    /// deregistered it since.
    pub fn part_of(&self, window: &Window, peer: usize) -> Result<Option<Arc<Announcement>>> {
        match self.standing(window, peer, Instant::now() + self.timeout) {
            Some(Standing::Registered(part)) => Ok(Some(part)),
            Some(Standing::Deregistered) => Ok(None),
            Some(Standing::Never) => Err(faults::lost(peer, faults::HAS_LEFT)),
            None => {
                let (number, seconds) = (window.number, self.timeout.as_secs_f64());
                let problem =
                    format_args!("rank {peer} did not register window {number} within {seconds} s");
                let remedy = "register the same windows on all ranks, or raise CCL_TIMEOUT";
                Err(Error::new(ErrorKind::Timeout, problem, remedy).with_peer(peer))
            }
        }
    }

    /// Where this rank's kernels find `part`, which is that of `rank`.
    pub fn address_of(&self, window: &Window, rank: usize, part: &Announcement) -> Result<u64> {
        let Mapped { slot, parts } = &mut *lock(&window.mapped);
        if let Some(known) = parts.get(&rank) {
            return Ok(known.address);
        }
        let (slot, team) = (self.slot(window, slot)?, &self.neighbours.team);
        let place = slot
            .filter(|_| team.contains(&rank))
            .and_then(|slot| Some((&slot.reservation, slot.place(rank - team.start, part)?)));
        let mapped = MappedPart::new(&self.device, (rank, part), place)?;
        Ok(parts.entry(rank).or_insert(mapped).address)
    }

    /// The window's slot, which is chosen to fit the parts that are known by the first call.
    fn slot<'a>(
        &self,
        window: &Window,
        slot: &'a mut Option<Option<Slot>>,
    ) -> Result<Option<&'a Slot>> {
        if slot.is_none() {
            let (team, parts) = (&self.neighbours.team, self.team_parts(window, Instant::now()));
            let others = parts.iter().map(|it| &*it.1);
            let new =
                lock(&self.arena).slot(&self.device, team.len(), &window.announcement, others)?;
            let layout = new.as_ref().map(Slot::layout).unwrap_or_default();
            lock(&self.records).fill(window.record_index, &window.own, window.flags, layout)?;
            *slot = Some(new);
        }
        Ok(slot.as_ref().and_then(Option::as_ref))
    }

    fn team_peers(&self) -> impl Iterator<Item = usize> {
        self.neighbours.team.clone().filter(|peer| *peer != self.rank)
    }

    fn team_parts(&self, window: &Window, deadline: Instant) -> Vec<(usize, Arc<Announcement>)> {
        let registered = |peer| match self.standing(window, peer, deadline)? {
            Standing::Registered(part) => Some((peer, part)),
            Standing::Deregistered | Standing::Never => None,
        };
        self.team_peers().filter_map(registered).collect()
    }

    /// Maps the team's parts of a new window, for the program's own kernels. It needs the peers'
    /// parts only once the program has shown that it has such kernels.
    pub fn map_team(&self, window: &Window) -> Result<()> {
        if self.has_device_api() {
            return self.map_for_kernels(window).map(drop);
        }
        let patience = if HAS_WAITED_IN_VAIN.load(Relaxed) { Duration::ZERO } else { PATIENCE };
        let deadline = Instant::now() + patience;
        self.map_if_registered(window, deadline);
        let is_first = Instant::now() >= deadline && !HAS_WAITED_IN_VAIN.swap(true, Relaxed);
        if is_first && window.flags & SYMMETRIC != 0 {
            log::warn!(
                "rank {}: some local rank has not registered window {} yet; call ncclDevCommCreate \
                 before a kernel of the program's own uses this or a later window",
                self.rank,
                window.number
            );
        }
        Ok(())
    }

    /// Maps the team's parts, if all are registered by `deadline`.
    pub fn map_if_registered(&self, window: &Window, deadline: Instant) {
        let parts = self.team_parts(window, deadline);
        if parts.len() + 1 == self.neighbours.team.len()
            && let Err(error) = self.map_pieces(window, &parts)
        {
            log::debug!("window {} is not mapped yet: {error}", window.number);
        }
    }

    /// Memory from `cudaMalloc` is opened only on demand: its owner must not free it while it is open.
    fn map_pieces(&self, window: &Window, parts: &[(usize, Arc<Announcement>)]) -> Result<()> {
        let own = (self.rank, &window.announcement);
        let all = parts.iter().map(|(peer, part)| (*peer, &**part)).chain([own]);
        let mut in_pieces = all.filter(|it| matches!(it.1.memory, WindowMemory::Pieces(_)));
        in_pieces.try_for_each(|(rank, part)| self.address_of(window, rank, part).map(drop))
    }

    /// Waits for the team's parts, and maps them. Gives the layout if all are where it says.
    pub fn map_for_kernels(&self, window: &Window) -> Result<Option<FlatLayout>> {
        static WARNING: Once = Once::new();
        self.team_peers().try_for_each(|peer| self.part_of(window, peer).map(drop))?;
        let parts = self.team_parts(window, Instant::now());
        self.map_pieces(window, &parts)?;
        let mapped = lock(&window.mapped);
        let is_flat = |rank: &usize| mapped.parts.get(rank).is_some_and(|part| part.is_flat);
        let Some(rank) = parts.iter().map(|it| it.0).chain([self.rank]).find(|it| !is_flat(it))
        else {
            return Ok(mapped.slot.iter().flatten().next().map(Slot::layout));
        };
        WARNING.call_once(|| {
            log::warn!(
                "kernels that use the device API cannot reach window {} on rank {rank}; allocate \
                 it with ncclMemAlloc, and register it at the same offset on all ranks",
                window.number
            );
        });
        Ok(None)
    }

    pub fn has_device_api(&self) -> bool {
        self.has_device_api.load(Relaxed)
    }

    /// From now on, each new window waits for its team.
    pub fn expect_kernels(&self) {
        self.has_device_api.store(true, Relaxed);
    }

    /// Maps all windows up to `last` for the program's kernels, and gives the head of their list.
    pub fn map_all_for_kernels(&self, last: u32) -> Result<u64> {
        let live: Vec<_> = lock(&self.table).live.range(..=last).map(|it| it.1.clone()).collect();
        live.iter().try_for_each(|window| self.map_for_kernels(window).map(drop))?;
        Ok(lock(&self.records).table())
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        self.relay.iter().for_each(|relay| relay.inbound.close());
        if self.has_device_api() {
            // Nothing else knows when the program's kernels have ended.
            let _ = self.device.synchronize();
        }
    }
}
