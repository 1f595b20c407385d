//! Hosts that are joined by a network plugin for NCCL, which sends from the kernels' own slots.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;
use std::{env, mem};

use ccl::planning::{Algorithm, Protocol};
use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{DataType, Settings};
use nix::libc;

use crate::driver::{Kind, Memory};
use crate::fixture::{GpuJob, Rank, compile, eventually, sized};
use crate::support::reference::{self, Case};

impl GpuJob {
    /// Joins the hosts by the test plugin, with GPUDirect. `options` are words for `MOCK_NET`.
    pub fn over_plugin(self, options: &str) -> Self {
        static PLUGIN: LazyLock<Vec<u8>> =
            LazyLock::new(|| compile(&[("plugin.c", include_str!("../plugins/nccl_net.c"))]));
        let job = self.file("NCCL_NET_PLUGIN", || PLUGIN.clone());
        job.env("MOCK_NET", &format!("cuda {options}")).env("NCCL_NET_GDR_LEVEL", "SYS")
    }
}

/// One of the plugin's counters, for the whole process.
pub fn count(name: &str) -> u64 {
    let path = CString::new(env::var("NCCL_NET_PLUGIN").unwrap()).unwrap();
    let plugin = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
    assert!(!plugin.is_null(), "the plugin is not loaded");
    let function = unsafe { libc::dlsym(plugin, c"mock_net_count".as_ptr()) };
    let function: extern "C" fn(*const c_char) -> u64 = unsafe { mem::transmute(function) };
    function(CString::new(name).unwrap().as_ptr())
}

/// Asserts that messages have gone both ways, and all through one kind of memory.
#[track_caller]
pub fn assert_slots(are_on_device: bool) {
    let counters =
        ["gpu_bytes_sent", "gpu_bytes_received", "host_bytes_sent", "host_bytes_received"];
    let used = counters.map(|name| count(name) > 0);
    assert_eq!(used, [are_on_device, are_on_device, !are_on_device, !are_on_device]);
}

/// Every kind of call, and what training does most: averages of bf16, in place.
fn sweep(rank: &Rank, seed: u64) {
    let large = sized(2 << 20, 192 << 10);
    let mut cases = reference::sweep(seed, rank.size, sized(39, 13), 8 << 10);
    cases.extend(reference::sweep(seed + 1, rank.size, 13, large));
    for (collective, count) in [
        (Collective::AllReduce, 67),
        (Collective::AllReduce, large / 2 - 3),
        (Collective::ReduceScatter, (large / 2 / rank.size) | 1),
    ] {
        let case = Case { collective, count, ..rank.all_reduce(seed, 0) };
        cases.push(Case { data_type: DataType::BF16, op: "avg", in_place: Some(true), ..case });
    }
    rank.check(&cases, Kind::Plain);
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_is_right_from_device_memory() {
    let shapes = [&[1, 1][..], &[2, 2], &[1, 1, 1], &[3, 3, 3], &[3, 1, 2]];
    for (shape, seed) in shapes.into_iter().zip((0..).step_by(2)) {
        GpuJob::on_hosts(shape).over_plugin("").run(|rank| {
            let paths = (0..rank.size).filter_map(|peer| rank.comm.transport_to(peer));
            let neighbours = rank.size - paths.filter(|path| *path == "nccl-net").count();
            assert!(shape.contains(&neighbours), "{neighbours} ranks share this host");
            sweep(&rank, seed);
            assert_slots(true);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_link_has_several_sends_in_flight_and_is_closed_with_its_communicator() {
    GpuJob::on_hosts(&[1, 1]).over_plugin("slow-sends").run(|parent| {
        parent.barrier();
        let rank = parent.with(|_| {});
        let before = count("memory_handles");
        parent.repeat_until("each send waited for the last", || {
            rank.check(&[rank.all_reduce(1, sized(16 << 20, 4 << 20))], Kind::Plain);
            count("most_sends_in_flight") > 1
        });
        assert!(count("memory_handles") > before);
        drop(parent);
        drop(rank);
        eventually("connections leaked", || count("connections") + count("memory_handles") == 0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn receives_are_flushed_if_the_plugin_asks_for_that() {
    GpuJob::on_hosts(&[2, 1]).over_plugin("force-flush dma-buf").run(|rank| {
        sweep(&rank, 10);
        assert_slots(true);
        assert!(count("flushes") > 0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn each_end_without_gpudirect_gives_the_plugin_pinned_slots() {
    let mut job = GpuJob::on_hosts(&[1; 4]).over_plugin("");
    job.processes = (job.processes.rank_env(1, "MOCK_NET", "cuda no-gpu-mr"))
        // The plugin does not say where its devices are, so only the widest level admits them.
        .rank_env(2, "NCCL_NET_GDR_LEVEL", "PXB")
        .rank_env(3, "NCCL_NET_GDR_LEVEL", "LOC")
        .rank_env(3, "MOCK_NET", "cuda force-flush");
    job.run(|rank| {
        sweep(&rank, 20);
        assert_slots(rank.rank == 0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn old_payloads_in_a_slot_are_not_taken_for_ll_flags() {
    const SMALL: usize = 1024;
    const LARGE: usize = 96 << 10;
    /// An LL line has eight bytes of payload, and two flags that count the link's messages.
    const LINES: usize = SMALL / 8;
    const FLAG: u32 = 1 << 31;
    GpuJob::on_hosts(&[2, 1]).over_plugin("").run(|parent| {
        let rank = parent.with_algorithm(Algorithm::OneShot);
        let call = |collective, bytes| Call::new(collective, DataType::U8, Counts::Even(bytes));
        let protocol =
            |bytes| rank.comm.planner().plan(&call(Collective::AllGather, bytes)).protocol;
        assert_eq!([SMALL, LARGE].map(protocol), [Protocol::Ll, Protocol::Simple]);

        // Whatever number a small message has, one of the lines that it replaces has its flag.
        let flags = (0..LARGE / 4).map(|word| FLAG | (word / 4 % LINES) as u32);
        let flags: Vec<_> = flags.flat_map(u32::to_ne_bytes).collect();
        let memory = Memory::new(Kind::Plain, (rank.size + 1) * LARGE);
        memory.write(0, &flags);
        let buffers = RawBuffers { input: memory.start, output: memory.start.wrapping_add(LARGE) };
        let (next, previous) = ((rank.rank + 1) % 3, (rank.rank + 2) % 3);
        let shift = [(Collective::Send, next), (Collective::Receive, previous)]
            .map(|(way, peer)| (call(way, LARGE).with_root(peer), buffers));
        let gather = [(call(Collective::AllGather, LARGE), buffers)];
        for (large, collective, parts) in
            [(&gather[..], Collective::AllGather, rank.size), (&shift, Collective::Send, 1)]
        {
            // A queue has four slots. Runs of more small calls find old lines in them too.
            for (round, (large_calls, small_calls)) in
                [(4, 9), (1, 2), (4, 5), (1, 1), (2, 6)].into_iter().enumerate()
            {
                memory.write(LARGE, &vec![0; parts * LARGE]);
                (0..large_calls).for_each(|_| rank.run(large).unwrap());
                assert!(memory.read(LARGE, parts * LARGE) == flags.repeat(parts));
                let small = |index: usize| {
                    let case = rank.all_reduce((16 * round + index) as u64, SMALL >> (index / 7));
                    Case { collective, root: 1, ..case }
                };
                rank.check(&(0..small_calls).map(small).collect::<Vec<_>>(), Kind::Plain);
            }
        }
    });
}

/// Runs each call that `algorithm` has, at a size for each protocol.
fn force(parent: &Rank, algorithm: Algorithm, allows_ll: bool, seed: u64) {
    let chosen = Settings::from_lookup(|name| match name {
        "CCL_ALGO" => Some(algorithm.to_string()),
        "NCCL_PROTO" => (!allows_ll).then(|| "Simple".into()),
        _ => None,
    });
    let Settings { algorithms, protocols, .. } = chosen.unwrap();
    let rank = parent.with(|it| (it.algorithms, it.protocols) = (algorithms, protocols));
    let planner = rank.comm.planner();
    let mut cases = reference::sweep(seed, rank.size, reference::KINDS.len(), 512);
    cases.retain(|case| algorithm.applies(case.collective, planner.topology()));
    let plan = |case: &Case| planner.plan(&case.trial(rank.rank).calls(std::ptr::null_mut())[0].0);
    assert_eq!(cases.iter().any(|case| plan(case).protocol == Protocol::Ll), allows_ll);

    let large = |case: &Case| {
        let count = sized(600_000, 40_000) / case.data_type.size();
        Case { count: count | 1, ..case.clone() }
    };
    let large: Vec<_> = cases.iter().filter(|case| !case.uneven).map(large).collect();
    // Lines are polled only in slots that have held some before.
    let again = vec![cases[0].clone(); if allows_ll { 4 } else { 0 }];
    let cases = [cases, again, large].concat();
    assert!(cases.iter().all(|case| plan(case).algorithm == algorithm));
    rank.check(&cases, Kind::Plain);
}

/// `job` makes the hosts. Each algorithm runs with LL in one shape, and without in the other.
fn force_each(job: fn(&[usize]) -> GpuJob, first_has_ll: bool) {
    let even = sized(&[2, 2, 2][..], &[2, 2]);
    for (shape, allows_ll) in [(even, first_has_ll), (&[2, 1, 1], !first_has_ll)] {
        job(shape).run(|rank| {
            let topology = rank.comm.planner().topology();
            let is_used = |it: &Algorithm| Collective::ALL.iter().any(|c| it.applies(*c, topology));
            for (algorithm, seed) in Algorithm::all().filter(is_used).zip(30..) {
                force(&rank, algorithm, allows_ll, seed);
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_algorithm_runs_over_the_plugin_with_each_protocol() {
    force_each(|shape| GpuJob::on_hosts(shape).over_plugin(""), true);
}

#[test]
#[ignore = "needs a GPU"]
fn every_algorithm_runs_over_tcp_with_each_protocol() {
    force_each(GpuJob::on_hosts, false);
}
