//! The launches of one group on one stream.

use std::iter::once;
use std::sync::Arc;

use bytemuck::Zeroable;
use ccl_core::plan::gpu::fused::buffer_bytes;
use ccl_core::plan::{Plan, Protocol};
use ccl_core::{Call, Counts, OneSidedCall, RawBuffers, Result};
use smallvec::SmallVec;

use crate::driver::RawStream;
use crate::executor::Executor;
use crate::kernel::{Arguments, Grid, abi};
use crate::launch::{Links, Order, copies, fused, group, interpreted, ll_schedule, messages};
use crate::p2p::PeerWrites;

/// Keeps the record of recent calls.
pub trait Recorder {
    /// Notes one launch on the stream with the given number. Returns the launch's number, which is
    /// above 0 and above all earlier ones.
    fn record<'a>(&self, calls: impl Iterator<Item = &'a Call>, stream: u64) -> u64;

    /// The same for one-sided calls, of which there is at least one.
    fn record_one_sided(&self, calls: &[OneSidedCall], stream: u64) -> u64;
}

/// From this size on, one warp waits for the local peers before a launch takes its blocks. That
/// costs a launch, which shorter calls would notice.
const AWAITS_PEERS_BYTES: usize = 8 << 20;

/// How a collective runs, with its index in the group, or how several run.
pub enum Method {
    Fused(usize, Plan),
    Interpreted(usize, Arc<interpreted::Launch>),
    LlSchedule(usize, Arc<ll_schedule::Launch>),
    Group(Box<group::Launch>),
    Copies(usize, Box<copies::Launch>),
}

/// Its methods are unsafe for the reasons that [`Executor::enqueue`] is. They also need the context
/// to be current, and the stream to wait for all earlier launches.
pub struct Batch<'a, R> {
    pub executor: &'a Executor,
    pub links: &'a Links,
    pub order: &'a mut Order,
    pub stream: RawStream,
    /// The stream's number, or `None` if it is being captured.
    pub id: Option<u64>,
    pub peer_writes: PeerWrites,
    pub recorder: &'a R,
}

impl<R: Recorder> Batch<'_, R> {
    /// `calls` and `scalars` are those of the whole group.
    #[inline]
    pub unsafe fn collectives(
        &mut self,
        method: Method,
        calls: &[(Call, RawBuffers)],
        scalars: &[*const u8],
    ) -> Result<()> {
        let ranks = self.executor.ranks;
        let arithmetic = |index: usize| {
            abi::Arithmetic::new(&calls[index].0, ranks, group::scalar_address(scalars, index))
        };
        // SAFETY: passed on from the caller.
        unsafe {
            match method {
                Method::Fused(index, plan) => self.fused(&calls[index], arithmetic(index), plan),
                Method::Interpreted(index, launch) => {
                    self.interpreted(&calls[index], arithmetic(index), &launch)
                }
                Method::LlSchedule(index, launch) => {
                    let ll_schedule::Launch { mut arguments, ref program, grid } = *launch;
                    let (call, buffers) = &calls[index];
                    arguments.arithmetic = arithmetic(index);
                    arguments.buffers = [buffers.input as u64, buffers.output as u64];
                    arguments.program = self.program(program)?;
                    arguments.call = self.begin(once(call), grid, None, 0)?;
                    self.launch(&arguments, grid, &arguments.call.completion)
                }
                Method::Copies(index, launch) => self.copies(&calls[index].0, &launch),
                Method::Group(mut launch) => {
                    let group::Launch { arguments, grid, calls: indices } = &mut *launch;
                    let calls = indices.iter().map(|index| &calls[*index].0);
                    arguments.call = self.begin(calls, *grid, None, arguments.digest)?;
                    self.launch(arguments, *grid, &arguments.call.completion)
                }
            }
        }
    }

    #[inline]
    unsafe fn fused(
        &mut self,
        entry @ (call, buffers): &(Call, RawBuffers),
        arithmetic: abi::Arithmetic,
        plan: Plan,
    ) -> Result<()> {
        let (mut arguments, grid) = fused::arguments(call, *buffers, arithmetic, plan, self.links);
        // SAFETY: the arguments point to the communicator's memory and to the caller's buffers.
        unsafe {
            if let Counts::PerRank(ends) = &call.counts {
                let in_bytes = ends.iter().map(|end| (end * call.data_type.size()) as u64);
                let ends: SmallVec<[_; 8]> = in_bytes.collect();
                arguments.ends = self.program(bytemuck::cast_slice(&ends))?;
            }
            if plan.protocol == Protocol::Ll {
                arguments.call = self.begin(once(call), grid, None, 0)?;
                return self.launch(&fused::ll(call, arguments), grid, &arguments.call.completion);
            }
            let mut simple = fused::simple(arguments);
            if let Some(sharing) = self.executor.sharing() {
                fused::offer(&mut simple, entry, sharing, self.peer_writes, self.id.is_none());
            }
            simple.fused.call = self.begin(once(call), grid, Some(&simple.offers), 0)?;
            self.launch(&simple, grid, &simple.fused.call.completion)
        }
    }

    unsafe fn interpreted(
        &mut self,
        (call, buffers): &(Call, RawBuffers),
        arithmetic: abi::Arithmetic,
        launch: &interpreted::Launch,
    ) -> Result<()> {
        let interpreted::Launch { mut arguments, ref program, grid, plan } = *launch;
        arguments.arithmetic = arithmetic;
        arguments.buffers = [buffers.input as u64, buffers.output as u64];
        arguments.scratch = self.executor.workspace.scratch();
        // SAFETY: the arguments point to the communicator's memory and to the caller's buffers.
        unsafe {
            arguments.program = self.program(program)?;
            self.links.wake_proxies();
            arguments.call = self.begin(once(call), grid, None, 0)?;
            let completion = &arguments.call.completion;
            match plan.protocol {
                Protocol::Ll => self.launch(&abi::InterpretedLl(arguments), grid, completion),
                _ => self.launch(&arguments, grid, completion),
            }
        }
    }

    unsafe fn copies(&mut self, call: &Call, launch: &copies::Launch) -> Result<()> {
        let flags =
            self.executor.status.copy_flags().expect("no such launch is prepared without them");
        let [start, mut end] = flags.barriers(launch.call, self.id.is_none());
        // SAFETY: the operations name the communicator's memory, windows and the caller's input.
        unsafe {
            if let Some(id) = self.id {
                self.executor.tallies.count(once(call));
                self.order.count_without_kernel(self.recorder.record(once(call), id), &mut end);
            }
            start.enqueue(self.stream)?;
            launch.copies.enqueue_on_engines(self.stream, self.id.is_none())?;
            end.enqueue(self.stream)
        }
    }

    pub unsafe fn messages(
        &mut self,
        launch: &messages::Launch,
        group: &[(Call, RawBuffers)],
    ) -> Result<()> {
        let messages::Launch { routes, team_threads, grid, ref program, .. } = *launch;
        let calls = launch.calls.iter().map(|index| &group[*index].0);
        let completion = self.completion(calls, grid);
        self.links.wake_proxies();
        // SAFETY: the program points to the communicator's memory and to the caller's buffers.
        unsafe {
            if program.len() <= abi::SHORT_PROGRAM_BYTES {
                let program = self.program(program)?;
                let arguments = abi::FewMessages { completion, routes, team_threads, program };
                self.launch(&arguments, grid, &completion)
            } else {
                let program = self.program(program)?;
                let arguments = abi::Messages { completion, routes, team_threads, program };
                self.launch(&arguments, grid, &completion)
            }
        }
    }

    /// Records a launch of collectives, of which there is at least one, and has a large one wait
    /// for the local peers first. `offers` and `digest` are what its handshake carries.
    #[inline]
    unsafe fn begin<'a>(
        &mut self,
        calls: impl Iterator<Item = &'a Call> + Clone,
        grid: Grid,
        offers: Option<&abi::Offers>,
        digest: u64,
    ) -> Result<abi::Collective> {
        let (shape, count) = calls.clone().next().map(abi::shape_and_count).unwrap_or_default();
        let bytes = calls.clone().map(|call| buffer_bytes(call, self.executor.ranks));
        let bytes = bytes.fold(0, usize::saturating_add);
        let local_peers = self.links.domain.len() as u16 - 1;
        let completion = self.completion(calls, grid);
        let call = abi::Collective { completion, count, shape, local_peers, ..Zeroable::zeroed() };
        if bytes < AWAITS_PEERS_BYTES || local_peers == 0 || grid.blocks == 1 {
            return Ok(call);
        }
        let offers = offers.copied().unwrap_or_else(Zeroable::zeroed);
        let arguments = abi::AwaitPeers { call, digest, offers };
        // SAFETY: passed on from the caller.
        unsafe { self.executor.kernels.launch(&arguments, Grid::new(1, abi::WARP), self.stream)? };
        Ok(abi::Collective { has_sent_handshake: 1, ..call })
    }

    #[inline]
    fn completion<'a>(
        &self,
        calls: impl Iterator<Item = &'a Call> + Clone,
        grid: Grid,
    ) -> abi::Completion {
        let number = self.id.map_or(0, |id| self.recorder.record(calls.clone(), id));
        self.numbered(number, calls, grid)
    }

    /// Counts the calls of a launch that has been recorded as `number`.
    #[inline]
    pub fn numbered<'a>(
        &self,
        number: u64,
        calls: impl Iterator<Item = &'a Call>,
        grid: Grid,
    ) -> abi::Completion {
        let tally = match self.id {
            Some(_) => self.executor.tallies.count(calls),
            None => self.executor.tallies.assign(calls),
        };
        let state = self.executor.workspace.state();
        abi::Completion { tally, ..self.order.completion(state, number, grid.blocks) }
    }

    #[inline]
    pub unsafe fn launch<A: Arguments>(
        &mut self,
        arguments: &A,
        grid: Grid,
        completion: &abi::Completion,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.executor.kernels.launch(arguments, grid, self.stream)? };
        self.order.count(completion);
        Ok(())
    }

    unsafe fn program<const INLINE: usize>(&self, bytes: &[u8]) -> Result<abi::Program<INLINE>> {
        let (mut inline, mut uploaded) = ([0; INLINE], 0);
        if let Some(start) = inline.get_mut(..bytes.len()) {
            start.copy_from_slice(bytes);
        } else {
            uploaded = self.executor.workspace.program();
            // SAFETY: no program is longer than the workspace's area for it, which earlier launches are done with.
            unsafe { self.executor.kernels.upload(uploaded, bytes, self.stream)? };
        }
        Ok(abi::Program { uploaded, length: bytes.len() as u64, bytes: inline })
    }
}
