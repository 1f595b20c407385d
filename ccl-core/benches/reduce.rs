//! How fast one core reduces and copies. Throughput counts the bytes of one source.

#![allow(missing_docs)]

use std::hint::black_box;
use std::time::Duration;

use ccl_core::reduce::{Reducer, Term};
use ccl_core::schedule::Form;
use ccl_core::{DataType, Op, Scalar};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

/// Each byte of each source: a normal number in every float type.
const FILL: u8 = 0x3C;

#[derive(Clone, Copy)]
struct Case {
    data_type: DataType,
    op: Op,
    sources: usize,
    destinations: usize,
    bytes: usize,
    streaming: bool,
}

const PAIR: Case = Case {
    data_type: DataType::F32,
    op: Op::Sum,
    sources: 2,
    destinations: 1,
    bytes: 8 << 10,
    streaming: false,
};

fn measure(criterion: &mut Criterion, group: &str, name: String, case: Case) {
    let mut group = criterion.benchmark_group(group);
    group.throughput(Throughput::Bytes(case.bytes as u64)).bench_function(name, |bencher| {
        let mut buffers = vec![vec![FILL; case.bytes + 64]; case.sources + case.destinations];
        let aligned = |buffer: &mut Vec<u8>| {
            buffer.as_mut_ptr().wrapping_add(buffer.as_ptr().align_offset(64))
        };
        let pointers: Vec<_> = buffers.iter_mut().map(aligned).collect();
        let (sources, destinations) = pointers.split_at(case.sources);
        let term =
            |(index, data): (_, &*mut u8)| Term { data: *data, form: Form::Raw, own: index == 0 };
        let terms: Vec<_> = sources.iter().enumerate().map(term).collect();
        let reducer = Reducer::new(case.data_type, case.op, case.sources);
        // SAFETY: each buffer is an allocation of its own, and long enough.
        bencher.iter(|| unsafe {
            black_box(&reducer).run(&terms, destinations, case.bytes, Form::Final, case.streaming);
        });
    });
}

fn arithmetic(criterion: &mut Criterion) {
    for &data_type in DataType::ALL {
        let scalar = Scalar::from_bytes(data_type, &[FILL; 8]).expect("8 bytes hold any element");
        for op in [Op::Sum, Op::Prod, Op::Max, Op::Avg, Op::PreMulSum(scalar)] {
            let name = format!("{data_type}/{}", op.name());
            measure(criterion, "arithmetic", name, Case { data_type, op, ..PAIR });
        }
    }
}

fn shapes(criterion: &mut Criterion) {
    for (sources, destinations) in [(1, 1), (1, 2), (2, 1), (2, 2), (8, 1), (8, 8)] {
        for bytes in [8, 128, 4 << 10, 128 << 10] {
            let name = format!("{sources}_to_{destinations}/{bytes}");
            measure(criterion, "shape", name, Case { sources, destinations, bytes, ..PAIR });
        }
    }
}

fn past_the_cache(criterion: &mut Criterion) {
    for sources in [1, 2] {
        for (stores, streaming) in [("cached", false), ("streaming", true)] {
            let case = Case { sources, streaming, bytes: 64 << 20, ..PAIR };
            measure(criterion, "memory", format!("{sources}_to_1/{stores}"), case);
        }
    }
}

fn set_up(criterion: &mut Criterion) {
    criterion.bench_function("new", |bencher| {
        bencher.iter(|| Reducer::new(black_box(DataType::F32), black_box(Op::Sum), black_box(2)));
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(50))
        .measurement_time(Duration::from_millis(200));
    targets = arithmetic, shapes, past_the_cache, set_up
}
criterion_main!(benches);
