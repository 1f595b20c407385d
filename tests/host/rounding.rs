//! Floats whose reduction must round, so that its order shows.

use ccl::planning::Algorithm;
use ccl::{Communicator, Element, Op, bf16, f16};

use crate::support::host::{placed, threads, threads_with};
use crate::support::values::Random;

const COUNTS: [usize; 3] = [7, 1003, 70_001];

/// Every 50th element is a NaN on every rank, each with a payload of its own.
pub fn inexact_values(rank: usize, count: usize) -> Vec<f32> {
    let mut random = Random::new(&[rank as u64]);
    let value = |index| match random.bits() {
        bits if index % 50 == 3 => f32::from_bits(bits as u32 | 0x7FC0_0000),
        bits => bits as i32 as f32 / 1e9,
    };
    let period: Vec<f32> = (0..count.min(1009)).map(value).collect();
    period.repeat(count.div_ceil(period.len()))[..count].to_vec()
}

/// Each rank's buffer has another alignment, so an element takes another code path on each.
fn all_reduce_inexact(comm: &Communicator, count: usize, op: Op) -> Vec<f32> {
    let mut data = [vec![0.0; comm.rank()], inexact_values(comm.rank(), count)].concat();
    comm.all_reduce(&mut data[comm.rank()..], op).unwrap();
    data.split_off(comm.rank())
}

#[test]
fn all_ranks_get_the_same_bits_and_they_are_close() {
    for algorithm in Algorithm::all() {
        let hosts = if matches!(algorithm, Algorithm::TwoLevel(..)) { "012012" } else { "00000" };
        let ranks = hosts.len();
        let configure = placed(hosts, Some(algorithm));
        let results = threads_with(ranks, configure, |comm| {
            COUNTS.map(|count| {
                [Op::Sum, Op::Avg, Op::Prod, Op::Max].map(|op| all_reduce_inexact(comm, count, op))
            })
        });
        for (rank, result) in results.iter().enumerate() {
            for (own, first) in result.as_flattened().iter().zip(results[0].as_flattened()) {
                let [own, first] = [own, first].map(|data| bytemuck::cast_slice::<_, u8>(data));
                assert!(own == first, "{algorithm}: ranks 0 and {rank} differ");
            }
        }
        let inputs: Vec<_> = (0..ranks).map(|rank| inexact_values(rank, COUNTS[1])).collect();
        for (index, &sum) in results[0][1][0].iter().enumerate() {
            let exact: f64 = inputs.iter().map(|input| f64::from(input[index])).sum();
            let is_close = (f64::from(sum) - exact).abs() < 1e-5;
            assert!(
                is_close || (sum.is_nan() && exact.is_nan()),
                "{algorithm}: {sum}, not {exact}"
            );
        }
    }
}

#[test]
fn an_average_of_the_largest_values_stays_finite() {
    fn check<T: Element + Into<f64>>(comm: &Communicator, largest: T) {
        for count in [1, 20_001] {
            let mut data = vec![largest; count];
            comm.all_reduce(&mut data[..], Op::Avg).unwrap();
            for average in [data[0], data[count - 1]] {
                let ratio = average.into() / largest.into();
                assert!((0.98..=1.0).contains(&ratio), "{}: {ratio}", T::DATA_TYPE);
            }
        }
    }
    for ranks in [2, 3, 7, 8] {
        threads(ranks, |comm| {
            check(comm, f16::MAX);
            check(comm, bf16::MAX);
            check(comm, f32::MAX);
            check(comm, f64::MIN);
        });
    }
}

#[test]
fn a_nan_loses_to_a_number_and_zeros_are_ordered() {
    threads(3, |comm| {
        let only_here =
            |value: f32, other: f32, rank| if comm.rank() == rank { value } else { other };
        let input =
            [0, 1, 2].map(|rank| [only_here(5.0, f32::NAN, rank), only_here(0.0, -0.0, rank)]);
        for (op, zero) in [(Op::Max, 0.0_f32), (Op::Min, -0.0)] {
            let mut data = input;
            comm.all_reduce(data.as_flattened_mut(), op).unwrap();
            assert_eq!(data.map(|pair| pair.map(f32::to_bits)), [[5.0, zero].map(f32::to_bits); 3]);
        }
    });
}
