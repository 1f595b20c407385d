//! Shows that the benchmark's check can be trusted.

#[path = "../../tests/support/mod.rs"]
mod support;

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::process::ExitCode;
use std::slice;

use ccl::raw::{Call, Collective, Side};
use ccl::{Builder, DataType, Op, Result};
use clap::Parser;

use super::args::{Memory, Reduction};
use super::backend::{Backend, Buffer, Group};
use super::case::Piece;
use super::host;
use super::pattern::{PERIOD, Pattern};
use super::values::{Float, Values};
use super::workload::Workload;
use crate::Command;

/// Changes rank 1's output. It is also given what the output held before the call, and after the
/// last one.
type Fault = fn(output: &mut [u8], before: &[u8], last: &[u8]);

struct Faulty {
    inner: Box<dyn Backend>,
    fault: Fault,
    last: RefCell<Vec<u8>>,
}

impl Faulty {
    /// The benchmark's own calls carry no floats.
    fn target_bytes(&self, call: &Call) -> usize {
        let is_target = self.ranks().start == 1 && call.data_type == DataType::F32;
        if is_target { call.len(Side::Output, 1, self.size()) * size_of::<f32>() } else { 0 }
    }
}

impl Backend for Faulty {
    fn size(&self) -> usize {
        self.inner.size()
    }

    fn ranks(&self) -> Range<usize> {
        self.inner.ranks()
    }

    fn transport_to(&self, peer: usize) -> Option<String> {
        self.inner.transport_to(peer)
    }

    fn allocate(&self, local: usize, bytes: usize) -> Result<Box<dyn Buffer>> {
        self.inner.allocate(local, bytes)
    }

    unsafe fn run(&self, groups: &[Group], repeats: u64) -> Result<()> {
        let (call, buffers) = &groups[0][0];
        let bytes = self.target_bytes(call);
        // SAFETY: the caller vouches for the buffers, and no slice is alive during the call.
        unsafe {
            if bytes == 0 {
                return self.inner.run(groups, repeats);
            }
            let before = slice::from_raw_parts(buffers.output, bytes).to_vec();
            self.inner.run(groups, repeats)?;
            let output = slice::from_raw_parts_mut(buffers.output, bytes);
            let last = self.last.replace(output.to_vec());
            (self.fault)(output, &before, &last);
        }
        Ok(())
    }

    fn working_memory(&self, _buffer_bytes: usize) -> Option<(u64, &'static str)> {
        None
    }
}

/// Runs `ccl bench FLAGS` as two processes, with `fault` in one of them.
fn assert_caught(flags: &str, fault: Fault, wrong: &str) {
    let rank = |_| {
        let words = format!("ccl bench -n 1 -b 256K -e 256K {flags}");
        let Command::Bench(args) = Command::parse_from(words.split(' ')) else { unreachable!() };
        let inner = host::open(Builder::new(), Memory::Plain).unwrap();
        let backend = Faulty { inner, fault, last: RefCell::default() };
        assert_eq!(super::run_on(&args, &backend).unwrap(), ExitCode::FAILURE);
    };
    support::Ranks::new(2).supervise(rank, |job| {
        job.expect_success();
        let table = job[0].stdout();
        assert!(table.contains(&format!("{wrong} FAILED")), "{table}");
    });
}

#[test]
fn every_collective_has_a_workload() {
    // `sendrecv` covers receives.
    for collective in Collective::ALL.iter().filter(|it| **it != Collective::Receive) {
        assert!(Workload::ALL.iter().any(|it| it.collective == *collective), "{collective}");
    }
}

#[test]
fn one_flipped_bit_is_caught() {
    let flip: Fault = |output, _, _| output[output.len() - 4] ^= 1;
    assert_caught("all_reduce", flip, "values : 2");
    assert_caught("all_gatherv --in-place yes", flip, "values : 1");
}

#[test]
fn an_unwritten_element_is_caught() {
    let skip: Fault = |output, before, _| output[400..404].copy_from_slice(&before[400..404]);
    assert_caught("broadcast", skip, "values : 2");
}

#[test]
fn misplaced_blocks_are_caught() {
    let swap_halves: Fault = |output, _, _| output.rotate_left(output.len() / 2);
    for collective in ["alltoall", "all_gather", "all_reduce"] {
        assert_caught(collective, swap_halves, "");
    }
}

#[test]
fn the_result_of_an_earlier_call_is_caught() {
    let stale: Fault = |output, _, last| output[..last.len()].copy_from_slice(last);
    assert_caught("all_reduce --in-place no", stale, "");
}

#[test]
fn only_an_average_may_be_off_and_by_two_units_at_most() {
    let piece = [Piece { range: 0..1, source: 0, block: 0 }];
    for (op, units, wrong) in [(Op::Avg, 2, 0), (Op::Avg, 3, 1), (Op::Sum, 1, 1)] {
        let result = Pattern::new(DataType::F32, Some(Reduction::Plain(op)), 0..0, 3).result;
        let mut buffer = host::on_heap(4).unwrap();
        result.fill(&mut *buffer, 0, &piece, 0).unwrap();
        let right = u32::from_ne_bytes(buffer.read(0..4).unwrap().try_into().unwrap());
        buffer.fill(0..4, &(right + units).to_ne_bytes()).unwrap();
        assert_eq!(result.count_wrong(&mut *buffer, 0, &piece, 0).unwrap(), wrong);
    }
}

#[test]
fn results_depend_on_the_place_within_a_period() {
    for &data_type in DataType::ALL {
        for &reduction in Reduction::ALL {
            let values = Values { data_type, reduction, ranks: 8 };
            let results: Vec<_> = (0..PERIOD / 16).map(|index| values.result(index)).collect();
            let runs: HashSet<_> = results.windows(64).collect();
            assert_eq!(runs.len(), results.len() - 63, "{data_type} {reduction:?}");
        }
    }
}

#[test]
fn floats_are_encoded_as_the_formats_define() {
    let encode = |data_type, value| Float::of(data_type).unwrap().encode(value);
    for value in [1.0, -0.0, 1.0 / 3.0, -16_777_217.0, 1e-40, 2.0 - 1e-12] {
        assert_eq!(encode(DataType::F64, value), value.to_bits());
        assert_eq!(encode(DataType::F32, value), u64::from((value as f32).to_bits()));
    }
    assert_eq!(encode(DataType::F16, 65504.0), 0x7bff);
    assert_eq!(encode(DataType::BF16, -264.0), 0xc384);
    assert_eq!(encode(DataType::F8E4M3, 448.0), 0x7e);
    assert_eq!(encode(DataType::F8E4M3, 1.0 / 512.0), 0x01);
    assert_eq!(encode(DataType::F8E5M2, 57344.0), 0x7b);
}
