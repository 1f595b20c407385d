//! Windows, and the calls that use them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ccl_core::{Call, Collective, Counts, DataType, Error, OneSidedCall, Result};
use smallvec::SmallVec;

use super::batch::Batch;
use super::{Executor, Recorder};
use crate::driver::{RawStream, enqueue_copy, pointer};
use crate::kernel::{Grid, abi};
use crate::launch::one_sided::{Route, Step, StepBuilder, grid};
use crate::p2p::PeerWrites;
use crate::window::{FlatLayout, Relay};

/// Counters wrap, so an origin needs room to run ahead of the longest wait.
const MAX_SIGNALS_IN_A_WAIT: u64 = i32::MAX as u64;

/// What the program's own kernels need, besides their windows.
#[derive(Clone, Copy, Debug)]
pub struct DeviceApi {
    /// Where the window for their barriers is.
    pub resources: FlatLayout,
    /// The head of the list of all windows.
    pub window_table: u64,
    /// A word that is no longer 0 once the communicator has been aborted.
    pub abort_flag: u64,
}

impl Executor {
    /// Registers this rank's part of the next window, and gives its number and the address of its
    /// record. It waits for no peer's call. `flags` are NCCL's.
    pub fn register_window(&self, start: u64, bytes: usize, flags: u32) -> Result<(u32, u64)> {
        let _entered = self.device.enter_relaxed()?;
        let shared = self.register(start, bytes)?;
        let window = self.windows.register(start..start + bytes as u64, flags, shared)?;
        Ok((window.number, window.record))
    }

    /// Maps the peers' parts of a new window. Without the device API it waits for them only briefly.
    pub fn map_window(&self, number: u32) -> Result<()> {
        self.windows.map_team(&*self.windows.get(number)?)
    }

    /// Peers' puts to it are refused from now on. Its mappings last until earlier launches have ended.
    pub fn deregister_window(&self, number: u32) {
        self.windows.deregister(number);
    }

    /// Gives back the memory of deregistered windows that no launch uses any more.
    pub fn free_retired_windows(&self) {
        self.windows.free_retired();
    }

    /// The addresses of a window's part on `peer`, once that has registered it. `None` if this
    /// rank's kernels cannot reach that peer.
    pub fn window_on(&self, number: u32, peer: usize) -> Result<Option<Range<u64>>> {
        let window = self.windows.get(number)?;
        if peer == self.rank || !self.windows.is_direct(peer) {
            return Ok((peer == self.rank).then(|| window.own.clone()));
        }
        let part = self.windows.part_of(&window, peer)?.ok_or_else(|| {
            let problem = format_args!("rank {peer} has deregistered window {number}");
            Error::invalid(problem, "keep a window on all ranks while it is in use")
        })?;
        let start = self.windows.address_of(&window, peer, &part)?;
        // A program that asks for addresses has kernels of its own.
        self.windows.map_if_registered(&window, Instant::now());
        Ok(Some(start..start + part.len as u64))
    }

    /// The consecutive ranks whose windows the program's kernels can address.
    pub fn lsa_team(&self) -> Range<usize> {
        self.windows.neighbours.team.clone()
    }

    /// Says that the program has kernels of its own, which may use any later window at once.
    pub fn expect_device_api(&self) {
        self.windows.expect_kernels();
    }

    /// Whether it has said so.
    pub fn has_device_api(&self) -> bool {
        self.windows.has_device_api()
    }

    /// Waits until the team has registered the window `resources`, and maps it and all before it.
    pub fn open_device_api(&self, resources: u32) -> Result<DeviceApi> {
        let window_table = self.windows.map_all_for_kernels(resources)?;
        let layout = self.windows.map_for_kernels(&*self.windows.get(resources)?)?;
        let resources = layout.ok_or_else(|| {
            let problem = "the ranks have registered different windows";
            Error::invalid(problem, "register the same ones, in the same order, on all ranks")
        })?;
        Ok(DeviceApi { resources, window_table, abort_flag: self.status.stop_address() })
    }

    /// There is one unless all ranks can map each other's windows.
    pub fn relay(&self) -> Option<&Arc<Relay>> {
        self.windows.relay.as_ref()
    }

    /// Whether one-sided calls with `peer` go through the [relay](Self::relay).
    pub fn is_relayed(&self, peer: usize) -> bool {
        !self.windows.is_direct(peer)
    }

    /// Checks one-sided calls and maps their windows, but launches nothing.
    pub fn prepare_one_sided(&self, calls: &[OneSidedCall]) -> Result<()> {
        let _entered = self.device.enter()?;
        self.lock().check_active()?;
        calls.iter().try_for_each(|call| self.route(call).map(drop))
    }

    /// Launches one-sided calls, in order. The caller has checked the relayed puts against their
    /// windows.
    ///
    /// # Safety
    ///
    /// As for [`Executor::enqueue`], with each source as an input.
    pub unsafe fn enqueue_one_sided(
        &self,
        calls: &[OneSidedCall],
        stream: RawStream,
        recorder: &impl Recorder,
    ) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        let _entered = self.device.enter()?;
        let routes: SmallVec<[_; 4]> =
            calls.iter().map(|it| self.route(it)).collect::<Result<_>>()?;
        // Nothing passes a failed wait on a stream that is held.
        let may_copy = self.status.is_holding();
        // SAFETY: the context is current, the calls are checked, and the caller vouches for the rest.
        unsafe {
            self.on_stream(
                (stream, PeerWrites::Shared, recorder),
                |launcher, _| Ok(StepBuilder::build(&launcher.links, may_copy, calls, &routes)),
                |steps, batch| steps.into_iter().try_for_each(|step| batch.one_sided(step)),
            )
        }
    }

    fn route(&self, call: &OneSidedCall) -> Result<Route<'_>> {
        call.check(self.ranks)?;
        let target = self.target(call).map_err(|error| error.in_call(call))?;
        let relay = self.relay().filter(|_| self.is_relayed(call.peer()));
        Ok(relay.map_or(Route::Direct(target), |relay| Route::Relayed(relay)))
    }

    /// Checks `call`, and gives the address at which it lands if it is a direct put.
    fn target(&self, call: &OneSidedCall) -> Result<u64> {
        let (source, len, peer, window, offset) = match *call {
            OneSidedCall::Put { source, len, peer, window, offset, .. } => {
                (source as u64, len, peer, window, offset as u64)
            }
            OneSidedCall::Signal { .. }
            | OneSidedCall::Wait { count: ..=MAX_SIGNALS_IN_A_WAIT, .. } => {
                return Ok(0);
            }
            _ => {
                let remedy =
                    format_args!("wait for at most {MAX_SIGNALS_IN_A_WAIT} signals at a time");
                return Err(Error::invalid("a GPU cannot make this call", remedy));
            }
        };
        pointer::check("source", source, len)?;
        let window = self.windows.get(window)?;
        if peer == self.rank {
            call.check_window(Some((window.own.end - window.own.start) as usize))?;
            return Ok(window.own.start + offset);
        } else if self.is_relayed(peer) {
            return Ok(0);
        }
        let part = self.windows.part_of(&window, peer)?;
        call.check_window(part.as_ref().map(|part| part.len))?;
        part.map_or(Ok(0), |part| Ok(self.windows.address_of(&window, peer, &part)? + offset))
    }
}

impl<R: Recorder> Batch<'_, R> {
    unsafe fn one_sided(&mut self, step: Step) -> Result<()> {
        // SAFETY: the arguments point to the communicator's memory, to windows and to the sources.
        unsafe {
            match step {
                Step::Copy(put) => {
                    enqueue_copy(put.target, put.source, put.bytes as usize, self.stream)
                }
                Step::Kernel(mut kernel, calls) => {
                    let longest = kernel.put.iter().map(|put| put.bytes).max().unwrap_or(0);
                    let grid = grid(longest, self.links.layout.params.blocks);
                    kernel.completion = self.record(&calls, grid);
                    self.launch(&kernel, grid, &kernel.completion)
                }
                Step::RelayWait(mut wait, call) => {
                    let grid = Grid::new(1, abi::MAX_THREADS);
                    wait.completion = self.record(&[call], grid);
                    self.launch(&wait, grid, &wait.completion)
                }
                Step::RelayPut(mut put, call) => {
                    let grid = grid(put.bytes, 1);
                    put.completion = self.record(&[call], grid);
                    self.launch(&put, grid, &put.completion)
                }
            }
        }
    }

    fn record(&self, calls: &[OneSidedCall], grid: Grid) -> abi::Completion {
        let counted: SmallVec<[_; 2]> = calls.iter().map(counted_as).collect();
        let number = self.id.map_or(0, |id| self.recorder.record_one_sided(calls, id));
        self.numbered(number, counted.iter(), grid)
    }
}

/// In the statistics, puts and signals are sends, and waits are receives.
fn counted_as(call: &OneSidedCall) -> Call {
    let bytes = if let OneSidedCall::Put { len, .. } = call { *len } else { 0 };
    let kind = if call.is_wait() { Collective::Receive } else { Collective::Send };
    Call::new(kind, DataType::U8, Counts::Even(bytes)).with_root(call.peer())
}
