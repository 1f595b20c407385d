//! Turns groups of calls into launches.

mod batch;
mod bootstrap;
mod fallback;
mod launch_event;
mod neighbours;
mod one_sided;
mod peers;
mod readout;
mod setup;
mod suspension;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use batch::Recorder;
use batch::{Batch, Method};
pub use bootstrap::{Bootstrap, Config, Fabric, Inquiry, Wiring};
use ccl_core::executor::check_group;
use ccl_core::plan::Planner;
use ccl_core::plan::gpu::ll_schedule;
use ccl_core::transport::LinkClass;
use ccl_core::{Call, Error, Op, RawBuffers, Result, Side};
pub use one_sided::DeviceApi;
pub use readout::Readout;
use smallvec::SmallVec;
pub use suspension::MemoryUsage;
use suspension::Phase;

use crate::driver::{Device, HostMemory, RawStream, Stream, pointer};
use crate::kernel::{DirectAccess, Kernels, Residency, Status, Workspace};

use crate::launch::group::GroupBuilder;
use crate::launch::interpreted::ProgramCache;
use crate::launch::messages::{self, MessageBuilder};
use crate::launch::{Capture, Links, Order, Tallies, copies};
use crate::net::NetworkQueues;
use crate::p2p::{IpcMapper, PeerWrites, Registration, Sharing};
use crate::window::Windows;

/// What launches change.
struct Launcher {
    links: Links,
    programs: ProgramCache,
    order: Order,
    phase: Phase,
}

/// One rank of a communicator on a GPU. No call waits for a peer's call.
///
/// It must not be dropped until it [is unused](Executor::is_unused).
pub struct Executor {
    rank: usize,
    ranks: usize,
    planner: Planner,

    /// The slowest link within a P2P domain.
    class: LinkClass,
    /// By peer, if there are other P2P domains.
    transport_names: Vec<Option<Box<str>>>,
    /// Dropped first, since it may wait for the program's kernels.
    windows: Windows,
    mapper: Option<IpcMapper>,
    launcher: Mutex<Launcher>,
    /// For [`Readout`]. Dropped before the workspace, which a kernel still writes just after it has
    /// reported its end: unpinning waits for kernels, and unmapping does not.
    readout_buffer: Mutex<HostMemory>,
    /// Changed under the lock on that buffer.
    is_suspended: AtomicBool,
    workspace: Workspace,
    tallies: Tallies,
    status: Arc<Status>,
    residency: Residency,
    kernels: Arc<Kernels>,
    stream: Stream,
    device: Device,
}

/// How a group may run.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Which outputs the local peers may write.
    pub peer_writes: PeerWrites,
    /// Whether collectives on windows use copies in place of a kernel, where they can. Streams must
    /// be [held on failure](Status::set_holding), since nothing else keeps those from running.
    pub prefers_copies: bool,
}

/// By the index of their calls, in order.
type CopyLaunches = Vec<(usize, Box<copies::Launch>)>;

/// A group that has been accepted.
struct Prepared {
    collectives: SmallVec<[Method; 2]>,
    messages: SmallVec<[messages::Launch; 1]>,
}

impl Executor {
    /// What the kernels report.
    pub fn status(&self) -> &Arc<Status> {
        &self.status
    }

    /// Whether its launches find room on the GPU.
    pub fn residency(&self) -> &Residency {
        &self.residency
    }

    /// The GPU.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Plans every collective.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// The most blocks in a launch.
    pub fn blocks(&self) -> usize {
        self.lock().links.layout.params.blocks
    }

    /// How data reaches `peer`, or `None` if that is not another rank.
    pub fn path_to(&self, peer: usize) -> Option<&str> {
        let local = self.lock().links.local_path(peer);
        local.or_else(|| self.transport_names.get(peer)?.as_deref())
    }

    /// Counts the calls so far that needed no staging.
    pub fn direct_access(&self) -> Result<DirectAccess> {
        self.workspace.direct_access(&Stream::new(&self.device)?)
    }

    /// Whether every launch and replay so far has ended.
    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.lock().order.is_idle()? || self.stream.check().map(|()| false)?)
    }

    /// Whether no kernel uses the communicator, and no graph can start one.
    pub fn is_unused(&self) -> bool {
        let has_graphs = self.lock().order.has_graphs();
        // After an error of the context, nothing runs in it.
        !has_graphs && self.is_idle().unwrap_or(true)
    }

    /// Whether `stream` is being captured into a graph.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let _entered = self.device.enter()?;
        // SAFETY: passed on from the caller.
        Ok(unsafe { Capture::of(stream)? }.is_some())
    }

    /// Lets local peers read and write `bytes` at `start`, where that is possible.
    pub fn register(&self, start: u64, bytes: usize) -> Result<Registration> {
        let _entered = self.device.enter_relaxed()?;
        if start.checked_add(bytes as u64).is_none() {
            return Err(Error::invalid("the buffer's end overflows", "pass its length in bytes"));
        }
        pointer::check("buffer", start, bytes)?;
        Ok(self.sharing().map(|sharing| sharing.register(start, bytes)).unwrap_or_default())
    }

    /// Checks a group and opens its links, but launches nothing.
    pub fn prepare(&self, calls: &[(Call, RawBuffers)], prefers_copies: bool) -> Result<()> {
        let _entered = self.device.enter()?;
        self.check(calls, &[])?;
        let copies = self.prepare_copies(calls, prefers_copies)?;
        let launcher = &mut *self.lock();
        launcher.check_active()?;
        self.prepare_launches(launcher, (calls, &[]), copies, false).map(drop)
    }

    /// Launches a group: its collectives as if in order, then its sends and receives together. Unless it
    /// is null or missing, `scalars[i]` is the address of the scalar of call `i`.
    ///
    /// After [`ErrorKind::InvalidArgument`](ccl_core::ErrorKind) nothing has been launched.
    ///
    /// # Safety
    ///
    /// `stream` is live. Until the launches have ended, the buffers and scalars stay allocated,
    /// nothing else writes to an input, and nothing else uses an output. The executor
    /// is not dropped until it [is unused](Executor::is_unused).
    #[inline]
    pub unsafe fn enqueue(
        &self,
        calls: &[(Call, RawBuffers)],
        scalars: &[*const u8],
        stream: RawStream,
        policy: Policy,
        recorder: &impl Recorder,
    ) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        let _entered = self.device.enter()?;
        self.check(calls, scalars)?;
        let copies = self.prepare_copies(calls, policy.prefers_copies)?;
        // SAFETY: the context is current, the calls are checked, and the caller vouches for the rest.
        unsafe {
            self.on_stream(
                (stream, policy.peer_writes, recorder),
                |launcher, is_captured| {
                    self.prepare_launches(launcher, (calls, scalars), copies, is_captured)
                },
                |Prepared { collectives, messages }, batch| {
                    collectives
                        .into_iter()
                        .try_for_each(|it| batch.collectives(it, calls, scalars))?;
                    messages.iter().try_for_each(|launch| batch.messages(launch, calls))
                },
            )
        }
    }

    /// Has `launch` put work on `stream`, after all earlier work of the communicator. `prepare`
    /// comes first, learns whether the stream is being captured, and may still refuse.
    ///
    /// # Safety
    ///
    /// The context is current, and `stream` is live.
    #[inline]
    unsafe fn on_stream<P, R: Recorder>(
        &self,
        (stream, peer_writes, recorder): (RawStream, PeerWrites, &R),
        prepare: impl FnOnce(&mut Launcher, bool) -> Result<P>,
        launch: impl FnOnce(P, &mut Batch<'_, R>) -> Result<()>,
    ) -> Result<()> {
        let launcher = &mut *self.lock();
        launcher.check_active()?;
        // SAFETY: passed on from the caller.
        unsafe {
            let capture = Capture::of(stream)?;
            let id = capture.is_none().then(|| launcher.order.identify(stream)).transpose()?;
            let prepared = prepare(launcher, id.is_none())?;
            match &capture {
                Some(capture) => launcher.order.begin_captured(stream, capture, &self.stream)?,
                None => launcher.order.begin(stream, id.unwrap_or_default())?,
            }
            let Launcher { links, order, .. } = launcher;
            launch(
                prepared,
                &mut Batch { executor: self, links, order, stream, id, peer_writes, recorder },
            )?;
            if id.is_some() {
                launcher.order.end(stream)
            } else {
                launcher.order.end_captured(stream)
            }
        }
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, Launcher> {
        self.launcher.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only over fast links does reading a peer's memory beat having it written here.
    fn sharing(&self) -> Option<&Arc<Sharing>> {
        self.mapper.as_ref().filter(|_| self.class <= LinkClass::NvLink).map(|it| &it.sharing)
    }

    #[inline]
    fn check(&self, calls: &[(Call, RawBuffers)], scalars: &[*const u8]) -> Result<()> {
        check_group(calls, self.rank, self.ranks)?;
        if calls.iter().any(|(call, _)| matches!(call.op, Op::Custom(_))) {
            let problem = "a custom operator cannot run on a GPU";
            return Err(Error::invalid(problem, "use it on host buffers"));
        }
        calls.iter().enumerate().try_for_each(|(index, (call, buffers))| {
            let size = call.data_type.size();
            let range = |side, start: u64| (start, call.len(side, self.rank, self.ranks) * size);
            let input = range(Side::Input, buffers.input as u64);
            let output = range(Side::Output, buffers.output as u64);
            let check = || {
                pointer::check("input", input.0, input.1)?;
                if output != input {
                    pointer::check("output", output.0, output.1)?;
                }
                match scalars.get(index).map(|scalar| *scalar as u64) {
                    None | Some(0) => Ok(()),
                    Some(scalar) if scalar % size as u64 == 0 => {
                        pointer::check("scalar", scalar, size)
                    }
                    Some(_) => {
                        Err(Error::invalid("the scalar is misaligned", "align it as an element"))
                    }
                }
            };
            check().map_err(|error| error.in_call(call.collective))
        })
    }

    /// It may wait for the peers' windows, so it runs outside the lock.
    #[inline]
    fn prepare_copies(
        &self,
        calls: &[(Call, RawBuffers)],
        are_wanted: bool,
    ) -> Result<CopyLaunches> {
        let mut launches = Vec::new();
        if are_wanted && self.status.copy_flags().is_some() {
            for (index, entry) in calls.iter().enumerate() {
                let launch = copies::prepare(entry, &self.windows, (self.rank, self.ranks));
                let launch = launch.map_err(|error| error.in_call(entry.0.collective))?;
                launches.extend(launch.map(|launch| (index, Box::new(launch))));
            }
        }
        Ok(launches)
    }

    #[inline]
    fn prepare_launches(
        &self,
        Launcher { links, programs, .. }: &mut Launcher,
        (calls, scalars): (&[(Call, RawBuffers)], &[*const u8]),
        copies: CopyLaunches,
        is_captured: bool,
    ) -> Result<Prepared> {
        let mut prepared = Prepared { collectives: SmallVec::new(), messages: SmallVec::new() };
        let (mut index, mut copies) = (0, copies.into_iter().peekable());
        while let Some((call, _)) = calls.get(index) {
            let first = index;
            index += 1;
            if call.collective.is_point_to_point() {
                continue;
            }
            if let Some((_, launch)) = copies.next_if(|(next, _)| *next == first) {
                prepared.collectives.push(Method::Copies(first, launch));
                continue;
            }
            let Some(plan) = self.planner.fused(call) else {
                let launch = programs.prepare(call, &self.planner, links);
                let launch = launch.map_err(|it| it.in_call(call.collective))?;
                prepared.collectives.push(Method::Interpreted(first, launch));
                continue;
            };
            if ll_schedule::ALGORITHMS.contains(&plan.algorithm) {
                let launch = programs.prepare_ll(call, plan, &self.planner, links);
                let launch = launch.map_err(|it| it.in_call(call.collective))?;
                prepared.collectives.push(Method::LlSchedule(first, launch));
                continue;
            }
            let calls = &calls[..copies.peek().map_or(calls.len(), |(next, _)| *next)];
            let builder = GroupBuilder { calls, scalars, planner: &self.planner, links };
            let group = (index < calls.len()).then(|| builder.starting_at(first)).flatten();
            index = group.as_ref().and_then(|it| it.calls.last()).map_or(index, |last| last + 1);
            prepared.collectives.push(group.map_or(Method::Fused(first, plan), Method::Group));
        }
        if calls.iter().any(|(call, _)| call.collective.is_point_to_point()) {
            let (rank, ranks, sharing) = (self.rank, self.ranks, self.sharing().map(|it| &**it));
            let mut builder = MessageBuilder { calls, rank, ranks, links, sharing, is_captured };
            prepared.messages = builder.prepare()?;
        }
        links.network.iter_mut().for_each(NetworkQueues::await_links);
        Ok(prepared)
    }
}
