//! The words through which the host stops kernels, and kernels report. No CUDA call is made here,
//! since any may block behind a kernel that waits.

use std::mem::offset_of;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use ccl_core::{Error, ErrorKind, ReplayWait, Result, Signature};

use crate::driver::{Device, HostMemory};
use crate::kernel::CopyFlags;
use crate::kernel::abi::{self, fault};
use crate::kernel::faults::{HAS_LEFT, lost};

/// What a communicator's kernels have reported, and the means to end them.
pub struct Status {
    memory: HostMemory,
    has_failed: AtomicBool,
    issued: AtomicU64,
    has_graphs: AtomicBool,
    waited_blocks: AtomicU64,
    /// What the proxy has found, or the thread that watches the copy flags.
    host_fault: OnceLock<Error>,
    copy_flags: OnceLock<CopyFlags>,
    /// What had ended when those were released. Later calls end without having run.
    ended_at_release: OnceLock<u64>,
    /// A peer whose link broke while a kernel waited on it.
    unreachable: OnceLock<usize>,
    timeout: Option<Duration>,
    ranks: usize,
}

/// Where [`abi::Status::replay_waits`] points, after the bits of the ranks that have left.
fn replay_waits_offset(ranks: usize) -> usize {
    (size_of::<abi::Status>() + 4 * (2 * ranks).div_ceil(32))
        .next_multiple_of(size_of::<Signature>())
}

macro_rules! field {
    ($status:expr, $atomic:ty, $name:ident) => {
        // SAFETY: the field is aligned, lives as long as the status, and is only used atomically.
        unsafe { <$atomic>::from_ptr($status.at(offset_of!(abi::Status, $name)).cast()) }
    };
}

impl Status {
    pub(crate) fn new(device: &Device, ranks: usize, timeout: Option<Duration>) -> Result<Self> {
        let waits = replay_waits_offset(ranks);
        let memory = HostMemory::zeroed(device, waits + 2 * ranks * size_of::<Signature>())?;
        let status = Self {
            memory,
            has_failed: AtomicBool::new(false),
            issued: AtomicU64::new(0),
            has_graphs: AtomicBool::new(false),
            waited_blocks: AtomicU64::new(0),
            host_fault: OnceLock::new(),
            copy_flags: OnceLock::new(),
            ended_at_release: OnceLock::new(),
            unreachable: OnceLock::new(),
            timeout,
            ranks,
        };
        field!(status, AtomicU64, replay_waits).store(status.address() + waits as u64, Relaxed);
        let ticks = timeout.map_or(0, |limit| limit.as_nanos().div_ceil(1 << 20));
        field!(status, AtomicU32, timeout_ticks).store(ticks.try_into().unwrap_or(0), Relaxed);
        Ok(status)
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(offset)
    }

    pub(crate) fn address(&self) -> u64 {
        self.memory.address()
    }

    /// Where kernels find the word that [`Status::stop`] sets.
    pub(crate) fn stop_address(&self) -> u64 {
        self.address() + offset_of!(abi::Status, stop) as u64
    }

    /// Before the first launch.
    pub(crate) fn set_copy_flags(&self, flags: CopyFlags) {
        let flags = self.copy_flags.get_or_init(|| flags);
        field!(self, AtomicU64, ready_flags).store(flags.ready_flags(), Relaxed);
    }

    pub(crate) fn copy_flags(&self) -> Option<&CopyFlags> {
        self.copy_flags.get()
    }

    /// Finds the faults of collectives that have no kernel. One thread calls it about every 20 ms.
    pub fn poll_copies(&self) {
        let has_left = |rank| self.exit_bits(rank).load(Acquire) >> (2 * rank % 32) & 1 != 0;
        if let Some(Err(error)) = self.copy_flags().map(|flags| flags.poll(has_left)) {
            self.host_fault.get_or_init(|| error);
        }
    }

    /// Says whether a failure keeps the stream busy until [`Status::stop`].
    pub fn set_holding(&self, holds: bool) {
        // A failed kernel must not end before the peers distrust the calls behind it.
        if !holds && self.has_fault() {
            self.stop();
        }
        field!(self, AtomicU32, hold).store(holds.into(), SeqCst);
        if !holds && self.has_failed.load(SeqCst) {
            self.stop();
        }
    }

    /// See [`Status::set_holding`].
    pub fn is_holding(&self) -> bool {
        field!(self, AtomicU32, hold).load(SeqCst) != 0
    }

    /// Ends every wait of a communicator that has failed, unless streams are to be held.
    pub fn on_failure(&self) {
        self.has_failed.store(true, SeqCst);
        if !self.is_holding() {
            self.stop();
        }
    }

    /// Ends every wait, now and later.
    pub fn stop(&self) {
        if let Some(flags) = self.copy_flags() {
            self.ended_at_release.get_or_init(|| self.ended());
            flags.release();
        }
        self.stop_kernels();
    }

    /// Like [`Status::stop`], but a peer can still end a collective by copies that this rank has ended.
    pub fn stop_kernels(&self) {
        field!(self, AtomicU32, stop).store(1, Release);
    }

    /// Whether this rank knows of any failure.
    pub(crate) fn is_failed(&self) -> bool {
        self.has_failed.load(SeqCst) || self.has_fault()
    }

    /// Whether kernels will wait no more, or the proxy has given up.
    pub(crate) fn has_ended(&self) -> bool {
        self.is_failed()
            || self.host_fault.get().is_some()
            || field!(self, AtomicU32, stop).load(Acquire) != 0
    }

    /// How long a kernel waits for a peer.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Says whether a graph may start a kernel at any time.
    pub(crate) fn set_has_graphs(&self, has_graphs: bool) {
        self.has_graphs.store(has_graphs, Relaxed);
    }

    /// Whether a graph may start a kernel at any time.
    #[inline]
    pub fn has_graphs(&self) -> bool {
        self.has_graphs.load(Relaxed)
    }

    /// Like [`Status::mark_exited`], for a rank that may still be there.
    pub(crate) fn mark_unreachable(&self, rank: usize) {
        self.unreachable.get_or_init(|| rank);
        self.mark_exited(rank);
    }

    /// Makes waits for `rank`, one of the communicator's, fail.
    pub(crate) fn mark_exited(&self, rank: usize) {
        self.exit_bits(rank).fetch_or(1 << (2 * rank % 32), Release);
    }

    /// Makes the waits for `rank` fail that depend on the relay. All that it sent has reached the relay.
    pub fn mark_relay_closed(&self, rank: usize) {
        self.exit_bits(rank).fetch_or(2 << (2 * rank % 32), Release);
    }

    fn exit_bits(&self, rank: usize) -> &AtomicU32 {
        assert!(rank < self.ranks);
        let word = self.at(size_of::<abi::Status>() + 2 * rank / 32 * 4);
        // SAFETY: there are two bits for each rank, and the words are only used atomically.
        unsafe { AtomicU32::from_ptr(word.cast()) }
    }

    /// Says that the launches from `first` to `last` follow each other on one stream, so that only
    /// the last need say that it has ended.
    #[inline]
    pub(crate) fn set_run(&self, first: u64, last: u64) {
        self.issued.store(last, Relaxed);
        field!(self, AtomicU64, run).store(last << 32 | u64::from(first as u32), Relaxed);
    }

    /// The number of the last launch.
    pub fn issued(&self) -> u64 {
        self.issued.load(Relaxed)
    }

    /// The number of a launch that has ended, well or not. In time it is that of the last.
    #[inline]
    pub fn ended(&self) -> u64 {
        field!(self, AtomicU64, ended).load(Acquire)
    }

    /// The blocks of a launch that has waited for a peer since the last but one
    /// [`Status::age_waiting_blocks`].
    pub(crate) fn waiting_blocks(&self) -> usize {
        let latest = field!(self, AtomicU64, waiting_blocks).load(Relaxed);
        latest.max(self.waited_blocks.load(Relaxed)) as usize
    }

    pub(crate) fn age_waiting_blocks(&self) {
        let latest = field!(self, AtomicU64, waiting_blocks);
        self.waited_blocks.store(latest.load(Relaxed), Relaxed);
        latest.store(0, Relaxed);
    }

    /// The long waits that replays have reported since the last call. A signature may be torn, so
    /// trust only one that comes twice.
    pub fn take_replay_waits(&self) -> Vec<ReplayWait> {
        let first = self.at(replay_waits_offset(self.ranks)).cast::<[AtomicU64; 2]>();
        // SAFETY: there are two aligned slots for each rank, which are only used atomically.
        let slots = unsafe { std::slice::from_raw_parts(first, 2 * self.ranks) };
        let take = |(index, [head, count]): (usize, &[AtomicU64; 2])| {
            let words = [Some(head.load(Relaxed)).filter(|it| *it != 0)?, count.load(Relaxed)];
            head.store(0, Relaxed);
            Some(ReplayWait::new(bytemuck::cast(words), index / 2, index % 2 == 1))
        };
        let copies = self.copy_flags().into_iter().flat_map(CopyFlags::replay_waits);
        slots.iter().enumerate().filter_map(take).chain(copies).collect()
    }

    /// The number of the last launch that has succeeded.
    pub fn succeeded(&self) -> u64 {
        let ended = self.ended();
        let last =
            if self.has_fault() { field!(self, AtomicU64, succeeded).load(Relaxed) } else { ended };
        // A kernel that was running then may still have succeeded, but is not known to have.
        self.ended_at_release.get().map_or(last, |ended| last.min(*ended))
    }

    /// Whether a kernel has given up.
    #[inline]
    pub fn has_fault(&self) -> bool {
        field!(self, AtomicU32, fault).load(Acquire) != 0
    }

    /// Records why the proxy or the relay has given up.
    pub(crate) fn fail_network(&self, error: Error) {
        self.host_fault.get_or_init(|| error);
    }

    /// What the host has found, or else why the first kernel gave up.
    pub fn fault(&self) -> Option<Error> {
        self.host_fault.get().cloned().or_else(|| self.kernel_fault())
    }

    fn kernel_fault(&self) -> Option<Error> {
        let code = Some(field!(self, AtomicU32, fault).load(Acquire)).filter(|code| *code != 0)?;
        // SAFETY: the kernel wrote these before the code, and never does again.
        let [mine, theirs] = [offset_of!(abi::Status, mine), offset_of!(abi::Status, theirs)]
            .map(|offset| unsafe { self.at(offset).cast::<Signature>().read() });
        let peer = field!(self, AtomicU64, peer).load(Relaxed) as usize;
        let error = match code {
            fault::STOPPED => {
                Error::new(ErrorKind::Aborted, "the call was stopped", "make a new communicator")
            }
            fault::MISMATCH => Error::new(
                ErrorKind::Mismatch,
                format_args!("this rank asked for {mine}, but rank {peer} for {theirs}"),
                "make the same calls, in the same order, on all ranks",
            ),
            fault::TIMED_OUT => Error::new(
                ErrorKind::Timeout,
                format_args!(
                    "nothing has come from rank {peer} for {:.1} s",
                    self.timeout.unwrap_or_default().as_secs_f64()
                ),
                "check that all ranks make this call, or raise CCL_TIMEOUT",
            ),
            fault::PEER_EXITED if self.unreachable.get() != Some(&peer) => lost(peer, HAS_LEFT),
            fault::PEER_COPIES => self.copy_flags()?.mismatch(mine, peer),
            fault::PEER_FAILED => lost(peer, "gave up while its buffer was being read"),
            _ => lost(peer, "can no longer be reached"),
        };
        Some(error.with_peer(peer).in_call(mine))
    }
}
