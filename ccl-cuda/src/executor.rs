//! Turns groups of calls into launches.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;
use ccl_core::executor::check_group;
use ccl_core::plan::Planner;
use ccl_core::transport::LinkClass;
use ccl_core::{Call, DataType, Error, Op, RawBuffers, Result, Side};
use smallvec::SmallVec;

use crate::fused::{self, Choice, Chooser};
use crate::interpreted::{self, Library};
use crate::kernels::{Grid, Kernels};
use crate::links::Links;
use crate::messages::{self, Dispatcher};
use crate::order::{Capture, Order};
use crate::porter::Porter;
use crate::sharing::Sharing;
use crate::workspace::Workspace;
use crate::{Device, RawStream, Registration, Status, Stream, abi, pointer};

/// Keeps the record of recent calls.
pub trait Recorder {
    /// Notes one launch on the stream with the given number. Returns the launch's number, which is
    /// above 0 and above all earlier ones.
    fn record<'a>(&self, calls: impl Iterator<Item = &'a Call>, stream: u64) -> u64;
}

/// What launches change.
pub(crate) struct Launcher {
    pub links: Links,
    pub library: Library,
    pub order: Order,
}

/// One rank of a communicator on a GPU. No call waits for a peer.
///
/// It must not be dropped until it [is unused](Executor::is_unused).
pub struct Executor {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) planner: Planner,
    pub(crate) chooser: Chooser,
    /// The slowest link within an island.
    pub(crate) class: LinkClass,
    /// By peer, if there are other islands.
    pub(crate) transport_names: Vec<Option<Box<str>>>,
    pub(crate) porter: Option<Porter>,
    pub(crate) launcher: Mutex<Launcher>,
    pub(crate) workspace: Workspace,
    pub(crate) status: Arc<Status>,
    pub(crate) kernels: Arc<Kernels>,
    pub(crate) stream: Stream,
    pub(crate) device: Device,
}

enum Method {
    Fused(Choice),
    Interpreted(Box<interpreted::Launch>),
}

/// A group that has been accepted.
struct Prepared {
    /// By their place in the group.
    collectives: SmallVec<[(usize, Method); 2]>,
    messages: SmallVec<[messages::Launch; 1]>,
}

/// Where launches go.
#[derive(Clone, Copy)]
struct Target {
    stream: RawStream,
    /// The stream's number, or `None` if it is being captured.
    id: Option<u64>,
}

impl Executor {
    /// What the kernels report.
    pub fn status(&self) -> &Arc<Status> {
        &self.status
    }

    /// The GPU.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Plans the calls that no fused kernel takes.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// The most blocks in a launch.
    pub fn blocks(&self) -> usize {
        self.lock().links.geometry.demand.blocks
    }

    /// How data reaches `peer`, or `None` if that is not another rank.
    pub fn path_to(&self, peer: usize) -> Option<&str> {
        if self.lock().links.neighbour(peer).is_none() {
            return self.transport_names.get(peer)?.as_deref();
        }
        Some(if self.class == LinkClass::HostMemory { "shm" } else { "p2p" })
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

    /// Lets neighbours read and write `bytes` at `start`, where that is possible.
    pub fn register(&self, start: u64, bytes: usize) -> Result<Registration> {
        let _entered = self.device.enter_relaxed()?;
        if start.checked_add(bytes as u64).is_none() {
            return Err(Error::invalid("the buffer's end overflows", "pass its length in bytes"));
        }
        pointer::check("buffer", start, bytes)?;
        Ok(self.sharing().map(|sharing| sharing.register(start, bytes)).unwrap_or_default())
    }

    /// Checks a group and opens its links, but launches nothing.
    pub fn prepare(&self, calls: &[(Call, RawBuffers)]) -> Result<()> {
        let _entered = self.device.enter()?;
        self.check(calls, &[])?;
        self.lay_out(&mut self.lock(), calls, false).map(drop)
    }

    /// Launches a group: its collectives in order, then its sends and receives together. Unless it
    /// is null or missing, `scalars[i]` is the address of the scalar of call `i`.
    ///
    /// After [`ErrorKind::InvalidArgument`](ccl_core::ErrorKind) nothing has been launched.
    ///
    /// # Safety
    ///
    /// `stream` is live. Until the launches have ended, the buffers and scalars stay allocated,
    /// nothing else writes to an input, and nothing else uses an output.
    #[inline]
    pub unsafe fn enqueue(
        &self,
        calls: &[(Call, RawBuffers)],
        scalars: &[*const u8],
        stream: RawStream,
        recorder: &impl Recorder,
    ) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        let _entered = self.device.enter()?;
        self.check(calls, scalars)?;
        let launcher = &mut *self.lock();
        // SAFETY: the context is current, the calls are checked, and the caller vouches for the rest.
        unsafe {
            let capture = Capture::of(stream)?;
            let id = capture.is_none().then(|| launcher.order.identify(stream)).transpose()?;
            let Prepared { collectives, messages } = self.lay_out(launcher, calls, id.is_none())?;
            match &capture {
                Some(capture) => launcher.order.begin_captured(stream, capture, &self.stream)?,
                None => launcher.order.begin(stream, id.unwrap_or_default())?,
            }
            let target = Target { stream, id };
            for (index, method) in collectives {
                let scalar = scalars.get(index).map_or(0, |scalar| *scalar as u64);
                self.launch_collective(launcher, &calls[index], scalar, method, target, recorder)?;
            }
            for launch in messages {
                let messages::Launch { routes, team_threads, grid, .. } = launch;
                let calls = launch.calls.iter().map(|index| &calls[*index].0);
                let receipt = self.receipt(&mut launcher.order, calls, grid, target, recorder);
                let program = self.program(&launch.program, stream)?;
                let arguments = abi::Messages { receipt, routes, team_threads, program };
                launcher.links.announce(grid.blocks);
                self.kernels.launch(&arguments, grid, stream)?;
            }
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
        self.porter.as_ref().filter(|_| self.class <= LinkClass::NvLink).map(|it| &it.sharing)
    }

    #[inline]
    fn check(&self, calls: &[(Call, RawBuffers)], scalars: &[*const u8]) -> Result<()> {
        check_group(calls, self.rank, self.ranks)?;
        if calls.iter().any(|(call, _)| matches!(call.op, Op::Custom(_))) {
            let problem = "a custom operator cannot run on a GPU";
            return Err(ccl_core::Error::invalid(problem, "use it on host buffers"));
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

    #[inline]
    fn lay_out(
        &self,
        Launcher { links, library, .. }: &mut Launcher,
        calls: &[(Call, RawBuffers)],
        is_captured: bool,
    ) -> Result<Prepared> {
        let mut prepared = Prepared { collectives: SmallVec::new(), messages: SmallVec::new() };
        for (index, entry @ (call, _)) in calls.iter().enumerate() {
            let method = match self.chooser.choose(call) {
                _ if call.collective.is_point_to_point() => continue,
                Some(choice) => Method::Fused(choice),
                None => {
                    let launch = library.prepare(entry, &self.planner, links);
                    Method::Interpreted(launch.map_err(|it| it.in_call(call.collective))?.into())
                }
            };
            prepared.collectives.push((index, method));
        }
        if prepared.collectives.len() < calls.len() {
            let (rank, ranks, sharing) = (self.rank, self.ranks, self.sharing().map(|it| &**it));
            let mut dispatcher = Dispatcher { calls, rank, ranks, links, sharing, is_captured };
            prepared.messages = dispatcher.prepare()?;
        }
        Ok(prepared)
    }

    /// # Safety
    ///
    /// As for [`Executor::enqueue`], with the context current.
    #[inline]
    unsafe fn launch_collective(
        &self,
        Launcher { links, order, .. }: &mut Launcher,
        entry @ (call, buffers): &(Call, RawBuffers),
        scalar: u64,
        method: Method,
        target: Target,
        recorder: &impl Recorder,
    ) -> Result<()> {
        let (shape, count) = abi::shape_and_count(call);
        let arithmetic = arithmetic(call, self.ranks, scalar, matches!(method, Method::Fused(_)));
        let neighbours = links.island.len() as u32 - 1;
        let mut collective = |grid| {
            let receipt = self.receipt(order, [call].into_iter(), grid, target, recorder);
            abi::Collective { receipt, count, shape, neighbours, arithmetic }
        };
        // SAFETY: the arguments point to the communicator's memory and to the caller's buffers.
        unsafe {
            match method {
                Method::Fused(choice) if choice.is_flagged => {
                    let (mut arguments, grid) = fused::flagged(call, *buffers, choice, links);
                    arguments.call = collective(grid);
                    self.kernels.launch(&arguments, grid, target.stream)
                }
                Method::Fused(choice) => {
                    let (mut arguments, grid) = fused::staged(call, *buffers, choice, links);
                    arguments.fused.call = collective(grid);
                    if let Some(sharing) = self.sharing() {
                        fused::offer(&mut arguments, entry, sharing, target.id.is_none());
                    }
                    self.kernels.launch(&arguments, grid, target.stream)
                }
                Method::Interpreted(mut launch) => {
                    launch.arguments.call = collective(launch.grid);
                    launch.arguments.scratch = self.workspace.scratch();
                    launch.arguments.program = self.program(&launch.program, target.stream)?;
                    links.announce(launch.grid.blocks);
                    self.kernels.launch(&launch.arguments, launch.grid, target.stream)
                }
            }
        }
    }

    #[inline]
    fn receipt<'a>(
        &self,
        order: &mut Order,
        calls: impl Iterator<Item = &'a Call>,
        grid: Grid,
        target: Target,
        recorder: &impl Recorder,
    ) -> abi::Receipt {
        let (state, status) = (self.workspace.state(), self.status.address());
        let Some(id) = target.id else {
            return abi::Receipt { state, status, ..Zeroable::zeroed() };
        };
        let number = recorder.record(calls, id);
        self.sharing().inspect(|sharing| sharing.last_launch.store(number, Relaxed));
        abi::Receipt { state, status, number, last_block: order.count(number, grid.blocks).into() }
    }

    /// # Safety
    ///
    /// The context is current, and `stream` is live and waits for all earlier launches.
    unsafe fn program(&self, bytes: &[u8], stream: RawStream) -> Result<abi::Program> {
        let mut program = abi::Program::zeroed();
        if let Some(inline) = program.bytes.get_mut(..bytes.len()) {
            inline.copy_from_slice(bytes);
        } else {
            program.uploaded = self.workspace.program();
            // SAFETY: no program is longer than its place, which earlier launches are done with.
            unsafe { self.kernels.upload(program.uploaded, bytes, stream)? };
        }
        Ok(program)
    }
}

/// `is_fused` promises that every reduction has all ranks' raw values as its sources.
#[inline]
fn arithmetic(call: &Call, ranks: usize, scalar_address: u64, is_fused: bool) -> abi::Arithmetic {
    use DataType::*;
    let op = if call.collective.reduces() { call.op } else { Op::Sum };
    let is_float = matches!(call.data_type, F16 | BF16 | F32 | F64);
    let only_adds = match op {
        Op::Sum => is_float || matches!(call.data_type, I32 | U32 | I64 | U64),
        Op::Avg => is_float && is_fused && ranks.is_power_of_two(),
        _ => false,
    };
    abi::Arithmetic {
        scalar: match op {
            Op::PreMulSum(scalar) if scalar_address == 0 => u64::from_ne_bytes(scalar.to_bytes()),
            _ => scalar_address,
        },
        ranks: ranks as u32,
        share: if op == Op::Avg { 1.0 / ranks.next_power_of_two() as f32 } else { 1.0 },
        data_type: call.data_type as u8,
        op: op.code(),
        only_adds: only_adds.into(),
        scalar_is_address: (scalar_address != 0).into(),
        unused: 0,
    }
}
