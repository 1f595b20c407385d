//! The launches of one group on one stream.

use std::sync::Arc;

use bytemuck::Zeroable;
use ccl_core::plan::{Plan, Protocol};
use ccl_core::{Call, DataType, Op, RawBuffers, Result};

use crate::driver::RawStream;
use crate::executor::Executor;
use crate::kernel::{Arguments, Grid, abi};
use crate::launch::{Links, Order, fused, interpreted, messages};
use crate::p2p::PeerWrites;

/// Keeps the record of recent calls.
pub trait Recorder {
    /// Notes one launch on the stream with the given number. Returns the launch's number, which is
    /// above 0 and above all earlier ones.
    fn record<'a>(&self, calls: impl Iterator<Item = &'a Call>, stream: u64) -> u64;
}

/// How a collective runs.
pub enum Method {
    Fused(Plan),
    Interpreted(Arc<interpreted::Launch>),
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
    /// `scalar` is the address of the call's scalar, or 0.
    #[inline]
    pub unsafe fn collective(
        &mut self,
        entry @ (call, buffers): &(Call, RawBuffers),
        scalar: u64,
        method: Method,
    ) -> Result<()> {
        let Self { executor, links, .. } = *self;
        let (shape, count) = abi::shape_and_count(call);
        let arithmetic = arithmetic(call, executor.ranks, scalar);
        let local_peers = links.domain.len() as u32 - 1;
        let header =
            |completion| abi::Collective { completion, count, shape, local_peers, arithmetic };
        let calls = [call].into_iter();
        // SAFETY: the arguments point to the communicator's memory and to the caller's buffers.
        unsafe {
            match method {
                Method::Fused(plan) => match plan.protocol {
                    Protocol::Ll => {
                        let (arguments, grid) = fused::ll(call, *buffers, plan, links);
                        self.launch(calls, grid, arguments, |it, completion| {
                            it.call = header(completion)
                        })
                    }
                    _ => {
                        let (mut arguments, grid) = fused::simple(call, *buffers, plan, links);
                        if let Some(sharing) = executor.sharing() {
                            fused::offer(
                                &mut arguments,
                                entry,
                                sharing,
                                self.peer_writes,
                                self.id.is_none(),
                            );
                        }
                        self.launch(calls, grid, arguments, |it, completion| {
                            it.fused.call = header(completion)
                        })
                    }
                },
                Method::Interpreted(launch) => {
                    let interpreted::Launch { mut arguments, ref program, grid, plan } = *launch;
                    arguments.buffers = [buffers.input as u64, buffers.output as u64];
                    arguments.scratch = executor.workspace.scratch();
                    arguments.program = self.program(program)?;
                    links.wake_proxies();
                    if plan.protocol == Protocol::Ll {
                        self.launch(calls, grid, abi::InterpretedLl(arguments), |it, completion| {
                            it.0.call = header(completion)
                        })
                    } else {
                        self.launch(calls, grid, arguments, |it, completion| {
                            it.call = header(completion)
                        })
                    }
                }
            }
        }
    }

    pub unsafe fn messages(
        &mut self,
        launch: &messages::Launch,
        group: &[(Call, RawBuffers)],
    ) -> Result<()> {
        let messages::Launch { routes, team_threads, grid, ref program, .. } = *launch;
        let calls = launch.calls.iter().map(|index| &group[*index].0);
        let completion = Zeroable::zeroed();
        self.links.wake_proxies();
        // SAFETY: the program points to the communicator's memory and to the caller's buffers.
        unsafe {
            if program.len() <= abi::SHORT_PROGRAM_BYTES {
                let program = self.program(program)?;
                let arguments = abi::FewMessages { completion, routes, team_threads, program };
                self.launch(calls, grid, arguments, |it, completion| it.completion = completion)
            } else {
                let program = self.program(program)?;
                let arguments = abi::Messages { completion, routes, team_threads, program };
                self.launch(calls, grid, arguments, |it, completion| it.completion = completion)
            }
        }
    }

    #[inline]
    unsafe fn launch<'a, A: Arguments>(
        &mut self,
        calls: impl Iterator<Item = &'a Call>,
        grid: Grid,
        mut arguments: A,
        attach: impl FnOnce(&mut A, abi::Completion),
    ) -> Result<()> {
        let number = self.id.map_or(0, |id| self.recorder.record(calls, id));
        let completion =
            self.order.completion(self.executor.workspace.state(), number, grid.blocks);
        attach(&mut arguments, completion);
        // SAFETY: passed on from the caller.
        unsafe { self.executor.kernels.launch(&arguments, grid, self.stream)? };
        self.order.count(&completion);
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

#[inline]
fn arithmetic(call: &Call, ranks: usize, scalar_address: u64) -> abi::Arithmetic {
    use DataType::*;
    let op = if call.collective.reduces() { call.op } else { Op::Sum };
    let is_float = matches!(call.data_type, F16 | BF16 | F32 | F64);
    let only_adds = match op {
        Op::Sum => is_float || matches!(call.data_type, I32 | U32 | I64 | U64),
        Op::Avg => is_float,
        _ => false,
    };
    abi::Arithmetic {
        scalar: match op {
            Op::PreMulSum(scalar) if scalar_address == 0 => u64::from_ne_bytes(scalar.to_bytes()),
            _ => scalar_address,
        },
        ranks: ranks as u32,
        scale: if op == Op::Avg { 1.0 / ranks.next_power_of_two() as f32 } else { 1.0 },
        data_type: call.data_type as u8,
        op: op.code(),
        only_adds: only_adds.into(),
        scalar_is_address: (scalar_address != 0).into(),
        unused: 0,
    }
}
