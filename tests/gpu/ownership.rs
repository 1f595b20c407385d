//! Safe calls own their buffers: no peer writes one that has been given back, and none leaks.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, ptr};

use ccl::Op;
use ccl::gpu::{DeviceMemory, GpuBuffer, GpuCommunicator, Refused, Stream};

use crate::driver::{self, Kind, Memory};
use crate::fixture::{GpuJob, Rank, eventually, sized};

const MIB: usize = 1 << 20;

pub fn filled(rank: &Rank, bytes: usize, value: u8) -> GpuBuffer<u8> {
    let buffer = GpuBuffer::zeroed(rank.comm.device(), bytes).unwrap();
    fill(&buffer, value);
    buffer
}

fn fill(buffer: &GpuBuffer<u8>, value: u8) {
    cuda!(cuMemsetD8Async(buffer.as_ptr(), value, buffer.len(), 0));
    driver::synchronize(ptr::null_mut());
}

/// Waits until the peers have mapped `buffer`, and leaves it unregistered.
pub fn map_on_peers(comm: &GpuCommunicator, buffer: &GpuBuffer<u8>) {
    drop(unsafe { comm.register(buffer.as_ptr(), buffer.len()) }.unwrap());
}

/// Rank 1 has nearly all the data and one block to write it with, so rank 0 can give up meanwhile.
#[test]
#[ignore = "needs a GPU"]
fn a_peer_in_the_middle_of_a_failed_call_cannot_write_a_finished_buffer() {
    GpuJob::alone(2).on_one_gpu().run(|parent| {
        let bytes = sized(2048 * MIB, 16 * MIB);
        let stream = Stream::new(parent.comm.device()).unwrap();
        let mut buffer = filled(&parent, bytes, 0);
        let start = buffer.as_ptr();
        let byte = |at: usize| driver::read(start.wrapping_add(at), 1)[0];
        let mut was_mid_call = false;
        for _ in 0..sized(3, 1) {
            let rank = parent.with(|settings| settings.max_ctas = Some(1));
            fill(&buffer, rank.rank as u8);
            map_on_peers(&rank.comm, &buffer);
            parent.barrier();
            let pending = rank.comm.all_gather_v(buffer, &[1, bytes - 1], &stream).unwrap();
            if rank.rank == 0 {
                while byte(1) == 0 {}
                rank.comm.abort();
            }
            let outcome;
            (buffer, outcome) = pending.finish();
            let last_at_finish = byte(bytes - 1);
            // After this, rank 1's kernel has ended.
            parent.barrier();
            assert_eq!(buffer.as_ptr(), start);
            assert_eq!(byte(bytes - 1), last_at_finish, "a peer wrote after `finish`");
            assert_eq!(byte(1), 1, "the contents were lost");
            was_mid_call |= outcome.is_err() && last_at_finish == 0;
        }
        assert!(parent.rank == 1 || was_mid_call, "rank 1 always finished first");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn other_communicators_follow_a_buffer_that_was_moved_after_a_failure() {
    GpuJob::new(2).on_one_gpu().run(|parent| {
        let stream = Stream::new(parent.comm.device()).unwrap();
        let sum_directly = |buffer: GpuBuffer<u8>, value: u8| {
            fill(&buffer, value);
            map_on_peers(&parent.comm, &buffer);
            let writes = parent.comm.direct_access().unwrap().writes;
            let buffer = parent.comm.all_reduce(buffer, Op::Sum, &stream).unwrap().wait().unwrap();
            assert!(buffer.to_vec().unwrap().iter().all(|sum| *sum == 2 * value));
            assert_eq!(parent.comm.direct_access().unwrap().writes, writes + 1);
            buffer
        };
        let mut buffer = sum_directly(filled(&parent, sized(16 * MIB, 2 * MIB), 0), 1);
        let rank = parent.with(|_| {});
        if rank.rank == 0 {
            buffer = abort_alone(&rank, buffer, &stream);
        }
        sum_directly(buffer, 3);
    });
}

/// Makes a call that lets the peer write `buffer`, and aborts it before the peer has joined.
fn abort_alone(rank: &Rank, buffer: GpuBuffer<u8>, stream: &Stream) -> GpuBuffer<u8> {
    map_on_peers(&rank.comm, &buffer);
    let pending = rank.comm.all_reduce(buffer, Op::Sum, stream).unwrap();
    rank.comm.abort();
    let (buffer, outcome) = pending.finish();
    outcome.unwrap_err();
    buffer
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_that_cannot_be_moved_gives_errors_until_there_is_room() {
    GpuJob::alone(2).on_one_gpu().run(|parent| {
        let (rank, bytes) = (parent.with(|_| {}), sized(512 * MIB, 8 * MIB));
        parent.barrier();
        if rank.rank == 0 {
            let stream = Stream::new(rank.comm.device()).unwrap();
            let buffer = filled(&rank, bytes, 5);
            let (free, _) = rank.comm.device().memory().unwrap();
            let all_but_half = Memory::new(Kind::Plain, free - bytes / 2);
            let buffer = abort_alone(&rank, buffer, &stream);
            let error = buffer.to_vec().unwrap_err();
            assert!(error.to_string().contains("a peer may still write"), "{error}");
            let Refused { error, buffers: buffer, .. } =
                parent.comm.send(buffer, 1, &stream).unwrap_err();
            assert_eq!(error.kind(), ccl::ErrorKind::InvalidArgument);
            drop(all_but_half);
            assert!(buffer.to_vec().unwrap() == vec![5; bytes]);
        }
        // The peer must not wait on the GPU, where the free above would wait for it.
        drop(parent.with(|_| {}));
        parent.barrier();
    });
}

struct Part(Arc<GpuBuffer<u8>>, Range<usize>);

unsafe impl DeviceMemory<u8> for Part {
    fn as_raw(&self) -> (*mut u8, usize) {
        (self.0.as_ptr().wrapping_add(self.1.start), self.1.len())
    }
}

/// The rest of the buffer may be in use, so it could not be moved after a failure.
#[test]
#[ignore = "needs a GPU"]
fn peers_only_read_a_part_of_a_buffer() {
    GpuJob::new(2).on_one_gpu().run(|rank| {
        let half = sized(16 * MIB, 2 * MIB);
        let stream = Stream::new(rank.comm.device()).unwrap();
        let whole = Arc::new(filled(&rank, 2 * half, 1));
        map_on_peers(&rank.comm, &whole);
        let part = Part(whole.clone(), 0..half);
        rank.comm.all_reduce(part, Op::Sum, &stream).unwrap().wait().unwrap();
        assert!(whole.to_vec().unwrap() == [vec![2; half], vec![1; half]].concat());
        let counts = rank.comm.direct_access().unwrap();
        assert_eq!((counts.reads, counts.writes), (1, 0));
    });
}

/// It outlives the call, so it must be moved although the call drops its buffers.
#[test]
#[ignore = "needs a GPU"]
fn a_shared_buffer_is_moved_when_a_failed_call_drops_its_handle() {
    const BUFFER_ID: u32 = 7;
    GpuJob::new(2).on_one_gpu().run(|parent| {
        let rank = parent.with(|_| {});
        parent.barrier();
        if rank.rank == 0 {
            let stream = Stream::new(rank.comm.device()).unwrap();
            let whole = Arc::new(filled(&rank, sized(16 * MIB, 2 * MIB), 1));
            let identity = || {
                let mut id = 0_u64;
                cuda!(cuPointerGetAttribute(&raw mut id, BUFFER_ID, whole.as_ptr()));
                id
            };
            let before = identity();
            map_on_peers(&rank.comm, &whole);
            let all = Part(whole.clone(), 0..whole.len());
            let pending = rank.comm.all_reduce(all, Op::Sum, &stream).unwrap();
            rank.comm.abort();
            assert!(pending.wait().is_err());
            assert_ne!(identity(), before);
        }
        parent.barrier();
    });
}

static DROPS: AtomicUsize = AtomicUsize::new(0);

/// The first of these to be dropped panics.
struct Counted(Part);

unsafe impl DeviceMemory<u8> for Counted {
    fn as_raw(&self) -> (*mut u8, usize) {
        self.0.as_raw()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        assert_ne!(DROPS.fetch_add(1, SeqCst), 0, "this panic is expected");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn dropped_calls_share_one_thread_and_keep_their_buffers_until_they_end() {
    const CALLS: usize = 40;
    // The driver has threads of its own.
    let threads = || {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = tasks.flat_map(|task| fs::read_to_string(task.path().join("comm")));
        names.filter(|name| name.starts_with("ccl-")).count()
    };
    GpuJob::new(2).on_one_gpu().run(|rank| {
        let stream = Stream::new(rank.comm.device()).unwrap();
        let whole = Arc::new(filled(&rank, CALLS, 1));
        let start = |at: usize| {
            let part = Counted(Part(whole.clone(), at..at + 1));
            (rank.comm.all_reduce(part, Op::Sum, &stream).unwrap(), rank.comm.barrier(&stream))
        };
        let before = threads();
        if rank.rank == 0 {
            (0..CALLS).for_each(|at| drop(start(at)));
            assert!(threads() <= before + 1, "{} threads, from {before}", threads());
            assert_eq!(DROPS.load(SeqCst), 0, "no call can have ended");
        }
        // A barrier on the host: rank 1 joins the calls only now.
        assert!(rank.comm.split(None, 0).unwrap().is_none());
        if rank.rank == 1 {
            DROPS.store(1, SeqCst);
            (0..CALLS).for_each(|at| drop(start(at)));
        }
        eventually("buffers were not dropped", || Arc::strong_count(&whole) == 1);
        eventually("the thread is still there", || threads() <= before);
        assert_eq!(whole.to_vec().unwrap(), [2; CALLS]);
        rank.comm.synchronize().unwrap();
    });
}
