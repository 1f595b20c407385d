//! What planning costs one rank, in time and in memory.

#![allow(missing_docs)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ccl_core::plan::Planner;
use ccl_core::schedule::Lane;
use ccl_core::transport::{LinkClass, LinkCost};
use ccl_core::{Call, Collective, Counts, DataType, Topology};
use criterion::{Criterion, criterion_group, criterion_main};

const RANKS_PER_HOST: usize = 8;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Names as scattered as hashes, for hosts that get their ranks in blocks or in turn.
fn host_names(ranks: usize, in_turn: bool) -> Vec<[u8; 16]> {
    let host = |rank| if in_turn { rank % (ranks / RANKS_PER_HOST) } else { rank / RANKS_PER_HOST };
    let name = |host| (host as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    (0..ranks).map(|rank| name(host(rank)).to_le_bytes()).collect()
}

fn planner(hosts: &[[u8; 16]]) -> Planner {
    let [within, across] = [LinkClass::NvLink, LinkClass::Network].map(LinkCost::typical);
    Planner::new(Arc::new(Topology::new(hosts, within, across).with_nics_per_host(RANKS_PER_HOST)))
}

fn all_reduce(bytes: usize) -> Call {
    Call::new(Collective::AllReduce, DataType::F32, Counts::Even(bytes / 4))
}

/// All that one rank does from the list of hosts to the steps of its first all-reduce.
fn first_call(hosts: &[[u8; 16]]) -> Vec<ccl_core::schedule::Step> {
    let (planner, call) = (planner(hosts), all_reduce(1 << 30));
    let algorithm = planner.plan(&call).algorithm;
    let schedule = algorithm.schedule(call.collective, 0, planner.topology(), hosts.len() / 3);
    schedule.unwrap().lanes.iter().flat_map(Lane::steps).collect()
}

fn planning(criterion: &mut Criterion) {
    for (ranks, in_turn) in [(8, false), (4096, false), (131_072, false), (131_072, true)] {
        let name =
            format!("first call/{ranks} ranks{}", if in_turn { ", round-robin" } else { "" });
        let hosts = host_names(ranks, in_turn);
        let before = HELD.load(Relaxed);
        PEAK.store(before, Relaxed);
        black_box(first_call(&hosts));
        println!("{name}: at most {} KiB", (PEAK.load(Relaxed) - before).div_ceil(1024));
        criterion.bench_function(&name, |bencher| bencher.iter(|| first_call(black_box(&hosts))));
    }
    for ranks in [8, 131_072] {
        let (planner, call) = (planner(&host_names(ranks, false)), all_reduce(1 << 20));
        criterion.bench_function(&format!("new size/{ranks} ranks"), |bencher| {
            bencher.iter(|| planner.plan(black_box(&call)));
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600));
    targets = planning
}
criterion_main!(benches);
