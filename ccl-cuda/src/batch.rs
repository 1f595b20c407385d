//! The launches of one group on one stream.

use bytemuck::Zeroable;
use ccl_core::{Call, DataType, Op, RawBuffers, Result};

use crate::fused::{self, Choice};
use crate::kernels::{Arguments, Grid};
use crate::links::Links;
use crate::order::Order;
use crate::{Executor, RawStream, abi, interpreted, messages};

/// Keeps the record of recent calls.
pub trait Recorder {
    /// Notes one launch on the stream with the given number. Returns the launch's number, which is
    /// above 0 and above all earlier ones.
    fn record<'a>(&self, calls: impl Iterator<Item = &'a Call>, stream: u64) -> u64;
}

/// How a collective runs.
pub enum Method {
    Fused(Choice),
    Interpreted(Box<interpreted::Launch>),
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
        let arithmetic =
            arithmetic(call, executor.ranks, scalar, matches!(method, Method::Fused(_)));
        let neighbours = links.island.len() as u32 - 1;
        let header = |receipt| abi::Collective { receipt, count, shape, neighbours, arithmetic };
        let calls = [call].into_iter();
        // SAFETY: the arguments point to the communicator's memory and to the caller's buffers.
        unsafe {
            match method {
                Method::Fused(choice) if choice.is_flagged => {
                    let (arguments, grid) = fused::flagged(call, *buffers, choice, links);
                    self.launch(calls, grid, arguments, |it, receipt| it.call = header(receipt))
                }
                Method::Fused(choice) => {
                    let (mut arguments, grid) = fused::staged(call, *buffers, choice, links);
                    if let Some(sharing) = executor.sharing() {
                        fused::offer(&mut arguments, entry, sharing, self.id.is_none());
                    }
                    self.launch(calls, grid, arguments, |it, receipt| {
                        it.fused.call = header(receipt)
                    })
                }
                Method::Interpreted(launch) => {
                    let interpreted::Launch { mut arguments, program, grid } = *launch;
                    arguments.scratch = executor.workspace.scratch();
                    arguments.program = self.program(&program)?;
                    links.announce(grid.blocks);
                    self.launch(calls, grid, arguments, |it, receipt| it.call = header(receipt))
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
        let receipt = Zeroable::zeroed();
        self.links.announce(grid.blocks);
        // SAFETY: the program points to the communicator's memory and to the caller's buffers.
        unsafe {
            if program.len() <= abi::SHORT_PROGRAM_BYTES {
                let program = self.program(program)?;
                let arguments = abi::FewMessages { receipt, routes, team_threads, program };
                self.launch(calls, grid, arguments, |it, receipt| it.receipt = receipt)
            } else {
                let program = self.program(program)?;
                let arguments = abi::Messages { receipt, routes, team_threads, program };
                self.launch(calls, grid, arguments, |it, receipt| it.receipt = receipt)
            }
        }
    }

    #[inline]
    unsafe fn launch<'a, A: Arguments>(
        &mut self,
        calls: impl Iterator<Item = &'a Call>,
        grid: Grid,
        mut arguments: A,
        attach: impl FnOnce(&mut A, abi::Receipt),
    ) -> Result<()> {
        let number = self.id.map_or(0, |id| self.recorder.record(calls, id));
        let receipt = self.order.receipt(self.executor.workspace.state(), number, grid.blocks);
        attach(&mut arguments, receipt);
        // SAFETY: passed on from the caller.
        unsafe { self.executor.kernels.launch(&arguments, grid, self.stream)? };
        self.order.count(&receipt);
        Ok(())
    }

    unsafe fn program<const INLINE: usize>(&self, bytes: &[u8]) -> Result<abi::Program<INLINE>> {
        let (mut inline, mut uploaded) = ([0; INLINE], 0);
        if let Some(start) = inline.get_mut(..bytes.len()) {
            start.copy_from_slice(bytes);
        } else {
            uploaded = self.executor.workspace.program();
            // SAFETY: no program is longer than its place, which earlier launches are done with.
            unsafe { self.executor.kernels.upload(uploaded, bytes, self.stream)? };
        }
        Ok(abi::Program { uploaded, length: bytes.len() as u64, bytes: inline })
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
