//! Packs puts, signals and waits into launches.

use bytemuck::Zeroable;
use ccl_core::OneSidedCall;
use smallvec::SmallVec;

use crate::kernel::abi::{self, MAX_THREADS, ONE_SIDED_CALLS, WARP};
use crate::kernel::{BufferLayout, Grid};
use crate::launch::Links;
use crate::window::Relay;

/// From this size on, the driver's copy beats a kernel that has only the communicator's blocks.
const COPY_BYTES: usize = 8 << 20;
/// A block takes at least this much.
const BLOCK_BYTES: usize = 16 << 10;
const VECTOR_BYTES: usize = 16;

/// How a call reaches its peer.
#[derive(Clone, Copy)]
pub enum Route<'a> {
    /// With the address at which a put lands.
    Direct(u64),
    Relayed(&'a Relay),
}

/// One piece of work on the stream. A kernel's comes with the calls that end with it.
#[allow(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum Step {
    Copy(abi::Put),
    Kernel(abi::OneSided, SmallVec<[OneSidedCall; 2]>),
    RelayPut(abi::RelayPut, OneSidedCall),
    RelayWait(abi::RelayWait, OneSidedCall),
}

pub struct StepBuilder<'a> {
    links: &'a Links,
    may_copy: bool,
    steps: SmallVec<[Step; 1]>,
}

impl<'a> StepBuilder<'a> {
    /// The steps that have the effect of `calls` in their order. The driver's copies run even after
    /// a failure, so they need `may_copy`.
    pub fn build(
        links: &'a Links,
        may_copy: bool,
        calls: &[OneSidedCall],
        routes: &[Route<'_>],
    ) -> SmallVec<[Step; 1]> {
        let mut builder = Self { links, may_copy, steps: SmallVec::new() };
        calls.iter().zip(routes).for_each(|(call, route)| builder.add(*call, *route));
        builder.steps
    }

    fn add(&mut self, call: OneSidedCall, route: Route<'_>) {
        let peer = call.peer();
        let (source, len, window, offset, signal) = match call {
            OneSidedCall::Put { source, len, window, offset, signal, .. } => {
                (source as u64, len, window, offset, signal)
            }
            OneSidedCall::Signal { signal, .. } => (0, 0, 0, 0, Some(signal)),
            OneSidedCall::Wait { signal, count, .. } => {
                let wait = self.wait(peer, signal, count as u32, route);
                let Route::Relayed(relay) = route else { return self.add_wait(call, wait) };
                let (completion, inbound) = (Zeroable::zeroed(), relay.inbound.address());
                let wait = abi::RelayWait { completion, inbound, wait };
                return self.steps.push(Step::RelayWait(wait, call));
            }
            _ => unreachable!("the executor has refused other calls"),
        };
        let target = match route {
            Route::Direct(target) => target,
            Route::Relayed(relay) => {
                let piece = abi::RelayPiece {
                    offset: offset as u64,
                    window,
                    peer: peer as u32,
                    signal: signal.unwrap_or(0).into(),
                    has_signal: signal.is_some().into(),
                    ..Zeroable::zeroed()
                };
                let (ring, bytes, completion) = (relay.ring(), len as u64, Zeroable::zeroed());
                let put = abi::RelayPut {
                    completion,
                    ring,
                    inbound: relay.inbound.address(),
                    source,
                    bytes,
                    piece,
                };
                return self.steps.push(Step::RelayPut(put, call));
            }
        };
        let mut put = Some(abi::Put { target, source, bytes: len as u64 }).filter(|_| len > 0);
        self.steps.extend(put.take_if(|_| self.may_copy && len >= COPY_BYTES).map(Step::Copy));
        let signal = signal.map(|signal| self.signal(peer, signal));
        let kernel = self.kernel(call, |kernel| {
            let earlier = &kernel.put[..kernel.puts as usize];
            kernel.waits == 0
                && earlier.len().max(kernel.signals.into()) < ONE_SIDED_CALLS
                && put.is_none_or(|put| earlier.iter().all(|other| !conflict(&put, other)))
        });
        if let Some(put) = put {
            kernel.put[kernel.puts as usize] = put;
            kernel.puts += 1;
        }
        if let Some(signal) = signal {
            let mut known = kernel.signal[..kernel.signals.into()].iter_mut();
            match known.find(|other| other.own == signal.own) {
                Some(same) => same.count += 1,
                None => {
                    kernel.signal[usize::from(kernel.signals)] = signal;
                    kernel.signals += 1;
                }
            }
        }
    }

    fn add_wait(&mut self, call: OneSidedCall, wait: abi::Counter) {
        let kernel = self.kernel(call, |kernel| {
            let earlier = &kernel.wait[..kernel.waits.into()];
            earlier.len() < ONE_SIDED_CALLS && earlier.iter().all(|other| other.own != wait.own)
        });
        kernel.wait[usize::from(kernel.waits)] = wait;
        kernel.waits += 1;
    }

    /// The launch that takes `call`: the last if it `fits` there, or else a new one.
    fn kernel(
        &mut self,
        call: OneSidedCall,
        fits: impl Fn(&abi::OneSided) -> bool,
    ) -> &mut abi::OneSided {
        if !matches!(self.steps.last(), Some(Step::Kernel(kernel, _)) if fits(kernel)) {
            self.steps.push(Step::Kernel(Zeroable::zeroed(), SmallVec::new()));
        }
        let Some(Step::Kernel(kernel, calls)) = self.steps.last_mut() else { unreachable!() };
        calls.push(call);
        kernel
    }

    /// Counter number `array` for `signal` in the buffer of `owner`, for its pair with `other`. One
    /// of the two is this rank.
    fn counter(&self, [owner, other]: [usize; 2], array: usize, signal: u8) -> u64 {
        let Links { symmetric, layout, local_rank, .. } = self.links;
        let offset = layout.signals(other) + array * BufferLayout::SIGNAL_BYTES;
        let peer = if owner == *local_rank { other } else { owner };
        symmetric.for_pair(peer, owner, offset + usize::from(signal) * size_of::<u32>())
    }

    fn pair(&self, peer: usize) -> [usize; 2] {
        [self.links.local_rank, self.links.domain.partition_point(|rank| *rank < peer)]
    }

    fn signal(&self, peer: usize, signal: u8) -> abi::Counter {
        let [own, theirs] = self.pair(peer);
        abi::Counter {
            arrived: self.counter([theirs, own], ARRIVED, signal),
            own: self.counter([own, theirs], SENT, signal),
            count: 1,
            ..Zeroable::zeroed()
        }
    }

    fn wait(&self, peer: usize, signal: u8, count: u32, route: Route<'_>) -> abi::Counter {
        let [arrived, own] = match route {
            Route::Direct(_) => {
                [ARRIVED, CONSUMED].map(|it| self.counter(self.pair(peer), it, signal))
            }
            Route::Relayed(relay) => relay.counters(peer, signal),
        };
        abi::Counter { arrived, own, count, peer: peer as u32, index: signal.into(), unused: 0 }
    }
}

/// The arrays at [`BufferLayout::signals`].
const ARRIVED: usize = 0;
const SENT: usize = 1;
const CONSUMED: usize = 2;

/// Whether it matters which comes first. A launch does its puts in any order.
fn conflict(a: &abi::Put, b: &abi::Put) -> bool {
    let overlap = |of_a: u64, of_b: u64| of_a < of_b + b.bytes && of_b < of_a + a.bytes;
    overlap(a.target, b.target) || overlap(a.source, b.target) || overlap(a.target, b.source)
}

/// For a launch whose longest put has `bytes`.
pub fn grid(bytes: u64, most_blocks: usize) -> Grid {
    let bytes = bytes as usize;
    let threads = bytes.div_ceil(VECTOR_BYTES).clamp(1, MAX_THREADS as usize) as u32;
    Grid::new((bytes / BLOCK_BYTES).clamp(1, most_blocks) as u32, threads.next_multiple_of(WARP))
}
