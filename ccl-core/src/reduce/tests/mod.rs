//! Every instruction set of this CPU against a scalar model.

mod model;

use std::vec;
use std::vec::Vec;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use self::model::{Narrow, Step, decode, encode, is_float};
use super::isa::{Baseline, Level};
use super::number::Number;
use super::{Reducer, Term};
use crate::types::{DataType, Element, F8E4M3, F8E5M2, Form, MAX_RANKS, Op, Scalar, bf16, f16};

const GUARD: u8 = 0xA5;

/// Elements at a chosen distance from a cache line, between guard bytes.
struct Buffer {
    memory: Vec<u8>,
    start: usize,
    size: usize,
    count: usize,
}

impl Buffer {
    fn new(size: usize, elements: &[u64], offset: usize) -> Self {
        let mut memory = vec![GUARD; elements.len() * size + 512];
        let start = memory.as_ptr().align_offset(64) + 64 + offset;
        for (place, bits) in memory[start..].chunks_mut(size).zip(elements) {
            place.copy_from_slice(&bits.to_le_bytes()[..size]);
        }
        Self { memory, start, size, count: elements.len() }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    fn elements(&self) -> Vec<u64> {
        let (before, rest) = self.memory.split_at(self.start);
        let (data, after) = rest.split_at(self.count * self.size);
        assert!(before.iter().chain(after).all(|&byte| byte == GUARD), "a guard byte changed");
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        data.chunks(self.size).map(bits).collect()
    }
}

/// Where a step's buffers lie. The sources come first, then one spare buffer after another.
#[derive(Debug)]
struct Placement {
    offsets: Vec<usize>,
    destinations: Vec<usize>,
    streaming: bool,
}

impl Placement {
    fn plain(sources: usize) -> Self {
        Self { offsets: vec![0; sources + 1], destinations: vec![sources], streaming: false }
    }
}

/// Runs `step` on every instruction set, and returns the result that all must give.
fn check(step: &Step, inputs: &[Vec<u64>], placement: &Placement) -> Vec<u64> {
    let (size, count) = (step.data_type.size(), inputs[0].len());
    let column = |index: usize| inputs.iter().map(|input| input[index]).collect::<Vec<_>>();
    let expected: Vec<u64> = (0..count).map(|index| step.expect(&column(index))).collect();
    let spare = vec![0x5A; count];
    let before = |index: usize| inputs.get(index).unwrap_or(&spare);
    for level in Level::available() {
        let place = |(index, &offset)| Buffer::new(size, before(index), offset);
        let mut buffers: Vec<Buffer> = placement.offsets.iter().enumerate().map(place).collect();
        let pointers: Vec<*mut u8> = buffers.iter_mut().map(Buffer::pointer).collect();
        let term = |(&(form, own), data): (_, &*mut u8)| Term { data: *data, form, own };
        let terms: Vec<Term> = step.sources.iter().zip(&pointers).map(term).collect();
        let targets: Vec<_> = placement.destinations.iter().map(|&index| pointers[index]).collect();
        let reducer = Reducer::with_level(level, step.data_type, step.op, step.ranks);
        let reducer = if step.pairwise { reducer.pairwise() } else { reducer };
        if let [only] = &terms[..] {
            assert_eq!(reducer.is_copy(only, step.result), step.is_copy(), "{step:?}");
        }
        // SAFETY: each buffer is an allocation of its own, with `count` elements.
        unsafe { reducer.run(&terms, &targets, count * size, step.result, placement.streaming) };
        for (index, buffer) in buffers.iter().enumerate() {
            let is_written = placement.destinations.contains(&index);
            let (want, got) =
                (if is_written { &expected } else { before(index) }, buffer.elements());
            if let Some(at) = (0..count).find(|&at| want[at] != got[at]) {
                let (want, got, from) = (want[at], got[at], column(at));
                panic!(
                    "{level:?}: element {at} of {count} in buffer {index} is {got:#x}, not \
                     {want:#x}, from {from:x?}\n{step:?}\n{placement:?}"
                );
            }
        }
    }
    expected
}

/// A step that takes one raw value from each rank to the result.
fn whole(data_type: DataType, op: Op, ranks: usize) -> Step {
    let sources = (0..ranks).map(|rank| (Form::Raw, rank == 0)).collect();
    Step { data_type, op, ranks, sources, result: Form::Final, pairwise: false }
}

fn all_ops(data_type: DataType, scalar: u64) -> [Op; 6] {
    let scalar = Scalar::from_bytes(data_type, &scalar.to_le_bytes()).unwrap();
    [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg, Op::PreMulSum(scalar)]
}

fn largest_finite(data_type: DataType) -> u64 {
    let wide = if data_type == DataType::F32 { f32::MAX.into() } else { f64::MAX };
    encode(data_type, Narrow::of(data_type).map_or(wide, |narrow| *narrow.values.last().unwrap()))
}

/// Zeros, subnormals, the ends of the range, infinities and NaNs, with both signs.
fn edge_values(data_type: DataType) -> Vec<u64> {
    let sign = 1 << (8 * data_type.size() - 1);
    let mut values = vec![0, 1, 2, 3, sign - 1, sign - 2];
    if is_float(data_type) {
        let (one, top) = (encode(data_type, 1.0), largest_finite(data_type));
        let normal = encode(data_type, 2.0) - one;
        values.extend([normal - 1, normal, one - 1, one, one + 1, top - 1, top, top + 1, top + 2]);
    }
    values.iter().flat_map(|&bits| [bits, bits ^ sign]).collect()
}

fn pairs(values: &[u64]) -> [Vec<u64>; 2] {
    let left = values.iter().flat_map(|&bits| vec![bits; values.len()]).collect();
    [left, values.repeat(values.len())]
}

struct Random(TestRng);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn elements(&mut self, data_type: DataType, count: usize) -> Vec<u64> {
        let edges = edge_values(data_type);
        let element = |_| match self.below(8) {
            0 => self.pick(&edges),
            // Values of like magnitude, so that sums round.
            1..6 if is_float(data_type) => {
                encode(data_type, self.0.next_u64() as i64 as f64 / 2_f64.powi(61))
            }
            _ => self.0.next_u64() >> (64 - 8 * data_type.size()),
        };
        (0..count).map(element).collect()
    }

    fn step(&mut self, data_type: DataType, op: Op) -> Step {
        let terms = self.pick(&[1, 1, 2, 2, 2, 3, 4, 7, 13]);
        let pairwise = self.below(2) == 0;
        let ranks = self.pick(&[1, 2, 3, 7, 8, 300, 70_001, MAX_RANKS]).max(terms);
        let (raw, partial, done) = (Form::Raw, Form::Partial, Form::Final);
        if terms == 1 {
            let (form, result) = self.pick(&[
                (raw, raw),
                (raw, done),
                (partial, partial),
                (partial, done),
                (done, done),
            ]);
            let sources = vec![(form, form != partial && self.below(2) == 0)];
            return Step { data_type, op, ranks, sources, result, pairwise };
        }
        let sources =
            (0..terms).map(|_| self.pick(&[(raw, true), (raw, false), (partial, false)])).collect();
        Step { data_type, op, ranks, sources, result: self.pick(&[partial, done]), pairwise }
    }

    fn placement(&mut self, sources: usize, size: usize) -> Placement {
        let buffers = sources + 3;
        let unit = self.pick(&[size, size, size, 1]);
        let offsets = (0..buffers).map(|_| self.below(64 / unit) * unit).collect();
        let first = self.below(buffers);
        let destinations = (0..=self.below(3)).map(|index| (first + index) % buffers).collect();
        Placement { offsets, destinations, streaming: self.below(2) == 0 }
    }
}

#[test]
fn random_steps_match_the_model() {
    let mut random = Random(TestRng::deterministic_rng(RngAlgorithm::XorShift));
    for &data_type in DataType::ALL {
        for _ in 0..30 {
            for op in all_ops(data_type, random.elements(data_type, 1)[0]) {
                let step = random.step(data_type, op);
                let most_bytes = random.pick(&[20, 600, 5000]);
                let count = random.below(most_bytes / data_type.size());
                let inputs: Vec<_> =
                    step.sources.iter().map(|_| random.elements(data_type, count)).collect();
                check(&step, &inputs, &random.placement(inputs.len(), data_type.size()));
            }
        }
    }
}

#[test]
fn all_pairs_of_edge_values_and_of_bytes_match_the_model() {
    for &data_type in DataType::ALL {
        let values =
            if data_type.size() == 1 { (0..256).collect() } else { edge_values(data_type) };
        let scalar = if is_float(data_type) { encode(data_type, 0.3) } else { 3 };
        for op in all_ops(data_type, scalar) {
            check(&whole(data_type, op, 2), &pairs(&values), &Placement::plain(2));
        }
    }
}

#[test]
fn every_16_bit_value_matches_the_model() {
    let all: Vec<u64> = (0..1 << 16).collect();
    for data_type in [DataType::F16, DataType::BF16] {
        // Adding -0 converts both ways, and 1.5 times a value is a tie every other time.
        for (op, other) in [(Op::Sum, -0.0), (Op::Prod, 1.5)] {
            let inputs = [all.clone(), vec![encode(data_type, other); all.len()]];
            check(&whole(data_type, op, 2), &inputs, &Placement::plain(2));
        }
    }
    for (data_type, ranks) in [(DataType::I16, 3), (DataType::U16, 7), (DataType::U16, 65_535)] {
        let step =
            Step { ranks, sources: vec![(Form::Partial, false)], ..whole(data_type, Op::Avg, 1) };
        check(&step, core::slice::from_ref(&all), &Placement::plain(1));
    }
}

#[test]
fn narrow_floats_round_to_nearest_even_at_every_boundary() {
    fn boundaries<T: Number<Wide = f32> + Element>(bits: fn(T) -> u64) {
        let values = &Narrow::of(T::DATA_TYPE).unwrap().values;
        let (last, before) = (values[values.len() - 1], values[values.len() - 2]);
        let middles = values.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0);
        let ends = [last + (last - before) / 2.0, f32::MAX.into(), f64::INFINITY, f64::NAN];
        for point in values.iter().copied().chain(middles).chain(ends).map(|point| point as f32) {
            for value in [point.next_down(), point, point.next_up()] {
                let got = T::narrow_all(Baseline, [value, -value]).map(bits);
                let want = [value, -value].map(|value| encode(T::DATA_TYPE, value.into()));
                assert_eq!(got, want, "{value:e} as {}", T::DATA_TYPE);
            }
        }
    }
    boundaries::<f16>(|value| value.to_bits().into());
    boundaries::<bf16>(|value| value.to_bits().into());
    boundaries::<F8E4M3>(|value| value.to_bits().into());
    boundaries::<F8E5M2>(|value| value.to_bits().into());
    assert_eq!((F8E4M3::MAX.to_f32(), F8E5M2::MAX.to_f32()), (448.0, 57344.0));
}

#[test]
fn averages_of_the_largest_values_stay_finite() {
    for &data_type in DataType::ALL.iter().filter(|&&data_type| is_float(data_type)) {
        let largest = vec![largest_finite(data_type); 70];
        for ranks in 2..=33 {
            let step = whole(data_type, Op::Avg, ranks);
            let at_once = check(&step, &vec![largest.clone(); ranks], &Placement::plain(ranks));
            let mut in_a_ring = largest.clone();
            for rank in 1..ranks {
                let so_far = if rank == 1 { Form::Raw } else { Form::Partial };
                let result = if rank + 1 == ranks { Form::Final } else { Form::Partial };
                let sources = vec![(so_far, false), (Form::Raw, true)];
                let hop = Step { sources, result, ..step.clone() };
                in_a_ring = check(&hop, &[in_a_ring, largest.clone()], &Placement::plain(2));
            }
            for bits in [at_once[0], in_a_ring[0]] {
                assert!(decode(data_type, bits).is_finite(), "{data_type} at {ranks} ranks");
            }
        }
    }
}

#[test]
fn narrow_floats_round_once_per_step() {
    let inputs =
        [256.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0].map(|x| vec![encode(DataType::BF16, x)]);
    let sum = check(&whole(DataType::BF16, Op::Sum, 8), &inputs, &Placement::plain(8));
    assert_eq!(decode(DataType::BF16, sum[0]), 264.0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn detection_agrees_with_the_standard_library() {
    use std::is_x86_feature_detected as has;
    let avx2 = has!("avx2") && has!("f16c");
    let avx512 = has!("avx512f") && has!("avx512dq") && has!("avx512bw") && has!("avx512vl");
    assert_eq!(Level::available().count(), 1 + usize::from(avx2) + usize::from(avx512));
}
