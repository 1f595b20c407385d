//! A refused call says what to change, writes nothing and leaves the communicator usable.

use ccl::{Communicator, DataType, ErrorKind, Op, Request, Result};
use ccl_core::{Call, Collective, Counts, RawBuffers};

use crate::assert_usable;
use crate::support::host::threads;

const RANKS: usize = 3;
const LEN: usize = 32;

/// A call on two buffers, and words that its error must hold.
type Refusal = (fn(&Communicator, &mut [u32], &mut [u32]) -> Result<()>, &'static [&'static str]);

/// Makes each call on all ranks, then on one alone, whose later calls must still match.
fn assert_refused(refusals: &[Refusal]) {
    threads(RANKS, |comm| {
        for (index, (call, words)) in refusals.iter().enumerate() {
            for is_my_turn in [true, comm.rank() == index % RANKS] {
                if is_my_turn {
                    let (mut first, mut second) = ([1; LEN], [2; LEN]);
                    let Err(error) = call(comm, &mut first, &mut second) else {
                        panic!("call {index} was accepted");
                    };
                    let text = error.to_string();
                    assert_eq!(error.kind(), ErrorKind::InvalidArgument, "call {index}: {text}");
                    assert!(text.starts_with(&format!("rank {}: ", comm.rank())), "{text}");
                    assert!(words.iter().all(|word| text.contains(word)), "{words:?}: {text}");
                    assert!(!error.remedy().is_empty());
                    assert_eq!((first, second), ([1; LEN], [2; LEN]), "call {index} wrote");
                }
                comm.check().unwrap();
                assert_usable(comm);
            }
        }
    });
}

fn raw(
    comm: &Communicator,
    kind: Collective,
    count: usize,
    input: *const u32,
    output: *mut u32,
) -> Result<()> {
    let call = Call::new(kind, DataType::U32, Counts::Even(count));
    // SAFETY: each use is refused before any memory is touched, which is what is being tested.
    unsafe { comm.run_raw(&[(call, RawBuffers { input: input.cast(), output: output.cast() })]) }
}

#[test]
fn wrong_lengths() {
    assert_refused(&[
        (|c, a, b| c.all_reduce((&a[..4], &mut b[..5]), Op::Sum), &["all_reduce", "5", "pass 4"]),
        (|c, a, b| c.all_reduce((&a[..0], &mut b[..1]), Op::Sum), &["all_reduce", "pass 0"]),
        (|c, a, b| c.reduce((&a[..4], &mut b[..3]), Op::Sum, c.rank()), &["reduce", "pass 4"]),
        (|c, a, b| c.broadcast((&a[..4], &mut b[..3]), c.rank()), &["broadcast", "pass 4"]),
        (|c, a, b| c.all_gather((&a[..4], &mut b[..9])), &["all_gather", "pass 3"]),
        (|c, a, _| c.all_gather(&mut a[..10]), &["all_gather", "multiple of 3"]),
        (
            |c, a, b| c.reduce_scatter((&a[..9], &mut b[..9]), Op::Sum),
            &["reduce_scatter", "pass 3"],
        ),
        (|c, a, b| c.gather((&a[..2], &mut b[..9]), c.rank()), &["gather", "pass 3"]),
        (|c, a, b| c.scatter((&a[..9], &mut b[..2]), c.rank()), &["scatter", "pass 3"]),
        (|c, a, b| c.all_to_all((&a[..6], &mut b[..9])), &["all_to_all", "pass 9"]),
        (|c, a, _| c.all_to_all(&mut a[..4]), &["all_to_all", "multiple of 3"]),
    ]);
}

#[test]
fn wrong_counts() {
    assert_refused(&[
        (|c, a, _| c.all_gather_v(&mut a[..3], &[1, 2]), &["2 counts for 3 ranks"]),
        (|c, a, _| c.all_gather_v(&mut a[..0], &[]), &["0 counts for 3 ranks"]),
        (|c, a, _| c.all_gather_v(&mut a[..5], &[1, 2, 3]), &["all_gather", "pass 6"]),
        (|c, a, b| c.reduce_scatter_v((&a[..6], &mut b[..4]), &[1, 2, 3], Op::Sum), &["output"]),
        (|c, a, b| c.all_to_all_v((&a[..3], &mut b[..4]), &[1; 3], &[1; 4]), &["4 counts"]),
        (|c, a, b| c.all_to_all_v((&a[..3], &mut b[..6]), &[1; 3], &[2; 3]), &["itself"]),
        (
            |c, a, _| {
                let [mut sent, mut received] = [[1; RANKS]; 2];
                sent[(c.rank() + 1) % RANKS] = 2;
                received[(c.rank() + 2) % RANKS] = 2;
                c.all_to_all_v(&mut a[..4], &sent, &received)
            },
            &["pass separate buffers"],
        ),
    ]);
}

#[test]
fn a_root_or_peer_out_of_range() {
    assert_refused(&[
        (|c, a, _| c.broadcast(a, RANKS), &["broadcast", "root 3", "0 to 2"]),
        (|c, a, _| c.reduce(a, Op::Sum, usize::MAX), &["reduce", "0 to 2"]),
        (|c, a, _| c.gather(&mut a[..3], 1 << 32), &["gather", "0 to 2"]),
        (|c, a, _| c.scatter(&mut a[..0], RANKS), &["scatter", "0 to 2"]),
        (|c, a, _| c.send(a, RANKS), &["send", "peer 3"]),
        (|c, a, _| c.receive(a, RANKS), &["receive", "peer 3"]),
    ]);
}

#[test]
fn buffers_that_overlap_in_part_or_cannot_be_used() {
    use Collective::*;
    fn within(
        comm: &Communicator,
        kind: Collective,
        data: &mut [u32],
        from: usize,
        to: usize,
    ) -> Result<()> {
        let start = data.as_mut_ptr();
        raw(comm, kind, 4, start.wrapping_add(from), start.wrapping_add(to))
    }
    assert_refused(&[
        (|c, a, _| within(c, AllReduce, a, 0, 3), &["all_reduce", "overlap"]),
        (|c, a, _| within(c, AllReduce, a, 1, 0), &["overlap", "the same buffer twice"]),
        (|c, a, _| within(c, AllToAll, a, 0, 4), &["overlap"]),
        (|c, a, _| within(c, AllGather, a, (c.rank() + 1) % RANKS * 4, 0), &["this rank's part"]),
        (|c, a, _| within(c, ReduceScatter, a, 0, c.rank() * 4 + 1), &["this rank's part"]),
        (|c, a, _| raw(c, AllReduce, 4, std::ptr::null(), a.as_mut_ptr()), &["input", "null"]),
        (|c, a, _| raw(c, AllReduce, 4, a.as_ptr(), std::ptr::null_mut()), &["output", "null"]),
        (
            |c, a, b| raw(c, AllReduce, 4, a.as_ptr().wrapping_byte_add(2), b.as_mut_ptr()),
            &["misaligned", "aligned to 4"],
        ),
    ]);
}

#[test]
fn a_byte_size_that_overflows() {
    use Collective::*;
    assert_refused(&[
        (|c, a, b| raw(c, AllReduce, usize::MAX, a.as_ptr(), b.as_mut_ptr()), &["overflows"]),
        (|c, a, b| raw(c, AllReduce, (1 << 62) + 1, a.as_ptr(), b.as_mut_ptr()), &["overflows"]),
        // Each segment fits, but the three do not.
        (|c, a, b| raw(c, AllGather, 1 << 60, a.as_ptr(), b.as_mut_ptr()), &["overflows"]),
        (|c, a, b| raw(c, Gather, usize::MAX / 3 + 1, a.as_ptr(), b.as_mut_ptr()), &["overflows"]),
        (|c, a, _| c.all_gather_v(&mut a[..1], &[usize::MAX, 1, 1]), &["overflows"]),
        (|c, _, _| c.allocate::<u64>(usize::MAX / 4).map(drop), &["allocate", "overflows"]),
    ]);
}

#[test]
fn raw_counts_that_reach_past_the_buffers() {
    fn backwards(comm: &Communicator, input: &mut [u32], output: &mut [u32]) -> Result<()> {
        let call =
            Call::new(Collective::AllGather, DataType::U32, Counts::PerRank([9, 1, 2].into()));
        let buffers =
            RawBuffers { input: input.as_ptr().cast(), output: output.as_mut_ptr().cast() };
        // SAFETY: both buffers are longer than any of those ends.
        unsafe { comm.run_raw(&[(call, buffers)]) }
    }
    assert_refused(&[
        (backwards, &["ends before it starts"]),
        (|c, a, b| raw(c, Collective::Barrier, 4, a.as_ptr(), b.as_mut_ptr()), &["no data"]),
    ]);
}

#[test]
fn a_scalar_of_another_type() {
    assert_refused(&[(
        |c, a, _| c.all_reduce(a, Op::PreMulSum(2.0_f32.into())),
        &["float", "uint32"],
    )]);
}

#[test]
fn one_bad_call_keeps_its_whole_group_from_starting() {
    assert_refused(&[
        (
            |c, a, b| c.group([Request::all_reduce(a, Op::Sum), Request::broadcast(b, RANKS)]),
            &["root 3"],
        ),
        (
            |c, a, b| {
                c.group([Request::send(a, (c.rank() + 1) % RANKS), Request::receive(b, RANKS)])
            },
            &["peer 3"],
        ),
    ]);
}

#[test]
fn a_group_that_is_too_long() {
    assert_refused(&[(
        |c, a, _| c.group((0..=ccl::raw::MAX_GROUP_CALLS).map(|_| Request::send(&a[..], 0))),
        &["at most 65536"],
    )]);
}

#[test]
fn a_send_to_oneself_without_its_receive() {
    assert_refused(&[
        (|c, a, _| c.send(a, c.rank()), &["send", "group"]),
        (|c, a, _| c.receive(a, c.rank()), &["receive", "group"]),
        (
            |c, a, b| {
                c.group([Request::send(&a[..2], c.rank()), Request::receive(&mut b[..3], c.rank())])
            },
            &[],
        ),
    ]);
}
