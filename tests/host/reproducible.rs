//! Reproducible mode: the bits of a result depend only on the values and the rank count.

use ccl::planning::Algorithm;
use ccl::{Communicator, Op, Settings, bf16, f16};

use crate::rounding::inexact_values;
use crate::support::Ranks;
use crate::support::host::{placed, run, threads_with};
use crate::support::reference::every_reduction;

const VALUES: usize = 101;

type Combine = fn(f32, f32) -> f32;

fn reproducible(_rank: usize, settings: &mut Settings) {
    settings.reproducible = true;
}

fn tree(values: &[f32], combine: Combine) -> f32 {
    if let [only] = values {
        return *only;
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    combine(tree(left, combine), tree(right, combine))
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Sends the same values through each reducing call, alone and in every part of large buffers.
fn assert_gives_the_tree(comm: &Communicator) {
    let (rank, ranks) = (comm.rank(), comm.size());
    let inputs: Vec<_> = (0..ranks).map(|rank| inexact_values(rank, VALUES)).collect();
    let ops: [(Op, Combine); 2] = [(Op::Sum, |a, b| a + b), (Op::Prod, |a, b| a * b)];
    for (op, combine) in ops {
        let result =
            |at: usize| tree(&inputs.iter().map(|input| input[at]).collect::<Vec<_>>(), combine);
        let one_nan = |value: f32| if value.is_nan() { 0x7FFF_FFFF } else { value.to_bits() };
        let expected: Vec<u32> = (0..VALUES).map(result).map(one_nan).collect();
        for copies in [1, 300] {
            let input = inputs[rank].repeat(copies * ranks);
            let mut output = vec![0.0; input.len()];
            let assert_right = |output: &mut [f32]| {
                assert!(
                    bytemuck::cast_slice::<_, u32>(output)
                        .chunks(VALUES)
                        .all(|copy| copy == expected),
                    "{:x?}",
                    bits(&output[..VALUES])
                );
                output.fill(0.0);
            };
            comm.all_reduce((&input, &mut output), op).unwrap();
            assert_right(&mut output);
            comm.reduce((&input, &mut output), op, ranks - 2).unwrap();
            if rank == ranks - 2 {
                assert_right(&mut output);
            }
            comm.reduce_scatter((&input, &mut output[..copies * VALUES]), op).unwrap();
            assert_right(&mut output[..copies * VALUES]);
        }
    }
}

#[test]
fn results_follow_one_tree_whatever_the_size_call_placement_and_algorithm() {
    for hosts in ["00", "000", "0000", "0000000", "0101", "00101", "01201201"] {
        // A ring cannot add in the tree's order, so the planner must not pick it for reductions.
        for algorithm in
            [None, Some(Algorithm::TwoShot), Some(Algorithm::Star), Some(Algorithm::Ring)]
        {
            let configure = |rank, settings: &mut Settings| {
                placed(hosts, algorithm)(rank, settings);
                reproducible(rank, settings);
            };
            threads_with(hosts.len(), configure, assert_gives_the_tree);
        }
    }
    Ranks::new(6).env("CCL_REPRODUCIBLE", "1").run(|_| {
        assert_gives_the_tree(&Communicator::from_env().unwrap());
    });
}

#[test]
fn every_type_meets_every_operator() {
    let cases = every_reduction(30, 5, 32 << 10);
    threads_with(5, reproducible, |comm| run(comm, &cases));
}

#[test]
fn narrow_floats_are_rounded_once() {
    threads_with(8, reproducible, |comm| {
        for copies in [1, 20_000] {
            // Rank `i` contributes the value 256 to element `i`.
            let value = |at| bf16::from_f32(if at == comm.rank() { 256.0 } else { 1.0 });
            let mut sums = (0..8).map(value).collect::<Vec<_>>().repeat(copies);
            comm.all_reduce(&mut sums, Op::Sum).unwrap();
            assert!(sums.iter().all(|sum| sum.to_f32() == 264.0));
        }
    });
    for ranks in [3, 5, 7] {
        threads_with(ranks, reproducible, |comm| {
            let mut averages = [f16::from_f32(60000.0); 999];
            comm.all_reduce(&mut averages, Op::Avg).unwrap();
            assert!(averages.iter().all(|average| average.to_f32() == 60000.0));
        });
    }
}
