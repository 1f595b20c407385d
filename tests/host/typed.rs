//! The safe calls, which work out their counts from the lengths of slices.

use ccl::{Communicator, Element, Op, Result, bf16};
use ccl_core::Collective::*;

use crate::support::host::{Memory, threads};
use crate::support::reference::{Case, KINDS, Trial, sweep};

/// Makes the call of `$case` with `$buffers`.
macro_rules! call {
    ($comm:ident, $case:ident, $buffers:expr) => {{
        let rank = $comm.rank();
        let (op, root) = ($case.op_on(rank), $case.root);
        let (sent, received) = ($case.send_counts(rank), $case.receive_counts(rank));
        match ($case.collective, $case.uneven) {
            (AllReduce, _) => $comm.all_reduce($buffers, op),
            (Reduce, _) => $comm.reduce($buffers, op, root),
            (Broadcast, _) => $comm.broadcast($buffers, root),
            (AllGather, false) => $comm.all_gather($buffers),
            (AllGather, true) => $comm.all_gather_v($buffers, &received),
            (ReduceScatter, false) => $comm.reduce_scatter($buffers, op),
            (ReduceScatter, true) => $comm.reduce_scatter_v($buffers, &sent, op),
            (Gather, _) => $comm.gather($buffers, root),
            (Scatter, _) => $comm.scatter($buffers, root),
            (AllToAll, false) => $comm.all_to_all($buffers),
            (AllToAll, true) => $comm.all_to_all_v($buffers, &sent, &received),
            (other, _) => unreachable!("{other} takes no buffers"),
        }
    }};
}

fn call_typed<T: Element>(comm: &Communicator, trial: &Trial, memory: &mut [T]) -> Result<()> {
    let case = &trial.case;
    let [input, output] = [&trial.input, &trial.output].map(|bytes| {
        bytes.clone().map_or(0..0, |bytes| bytes.start / size_of::<T>()..bytes.end / size_of::<T>())
    });
    if trial.in_place {
        let longer = if input.len() > output.len() { input } else { output };
        call!(comm, case, &mut memory[longer.clone()])
    } else {
        let [input, output] = memory.get_disjoint_mut([input, output]).unwrap();
        call!(comm, case, (&*input, &mut *output))
    }
}

fn check_typed<T: Element>(seed: u64, ranks: usize) {
    let mut cases = sweep(seed, ranks, 8 * KINDS.len(), 8 << 10);
    cases.retain(|case| !matches!(case.collective, Send | Barrier));
    threads(ranks, |comm| {
        for case in &cases {
            let trial = Case { data_type: T::DATA_TYPE, ..case.clone() }.trial(comm.rank());
            let mut memory = Memory::holding(comm, case.seed, &trial.before);
            let result = call_typed::<T>(comm, &trial, bytemuck::cast_slice_mut(memory.bytes()));
            result.unwrap_or_else(|error| panic!("{error}\n{case:?}"));
            trial.check(memory.bytes());
        }
    });
}

#[test]
fn every_safe_call_matches_the_reference() {
    for ranks in [1, 2, 3, 5] {
        check_typed::<bf16>(20, ranks);
        check_typed::<i64>(21, ranks);
    }
}

/// These values do not come from the reference, so that it cannot share a misreading with ccl.
#[test]
fn segments_lie_in_rank_order() {
    threads(3, |comm| {
        let rank = comm.rank();
        let mut data = [[0, 1, 2], [10, 11, 12], [20, 21, 22]][rank];
        comm.all_to_all(&mut data).unwrap();
        assert_eq!(data, [[0, 10, 20], [1, 11, 21], [2, 12, 22]][rank]);

        let mut share = vec![0; [2, 0, 1][rank]];
        comm.reduce_scatter_v((&data, &mut share), &[2, 0, 1], Op::Sum).unwrap();
        assert_eq!(share, [&[3, 33][..], &[], &[63]][rank]);

        comm.all_gather_v((&share, &mut data), &[2, 0, 1]).unwrap();
        assert_eq!(data, [3, 33, 63]);

        comm.all_reduce(&mut data, Op::PreMulSum([1, 2, -4][rank].into())).unwrap();
        assert_eq!(data, [-3, -33, -63]);

        let mut sum_of_minus_7 = [[-7, 0, 0][rank]];
        comm.all_reduce(&mut sum_of_minus_7, Op::Avg).unwrap();
        assert_eq!(sum_of_minus_7, [-2]);
    });
}

#[test]
fn allocated_buffers_start_as_zeros_also_in_the_place_of_freed_ones() {
    threads(2, |comm| {
        let lengths = [0, 1, 100_000, 100_000, 100_000, 1_100_001, 1_100_001, 7];
        for (round, len) in lengths.into_iter().enumerate() {
            let mut data = comm.allocate::<u32>(len).unwrap();
            assert!(*data == *vec![0; len]);
            data.fill(round as u32);
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(*data == *vec![2 * round as u32; len]);
        }
    });
}
