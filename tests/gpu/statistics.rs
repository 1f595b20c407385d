//! Counts of calls and waits, for the program and for `ccl status` and `ccl trace`.

use std::process::Command;
use std::thread;
use std::time::Duration;

use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{DataType, Op};
use serde_json::Value;

use crate::command::ccl;
use crate::driver::{Graph, Kind, Memory};
use crate::fixture::{GpuJob, Rank, eventually, sized};
use crate::support::Process;

fn bytes(collective: Collective, count: usize) -> Call {
    Call::new(collective, DataType::U8, Counts::Even(count))
}

fn sum(memory: &Memory, count: usize) -> [(Call, RawBuffers); 1] {
    let call = bytes(Collective::AllReduce, count).with_op(Op::Sum);
    [(call.clone(), RawBuffers::in_place(memory.start, &call, 0))]
}

#[test]
#[ignore = "needs a GPU"]
fn calls_and_replays_are_counted_with_their_waits() {
    const LATE: Duration = Duration::from_millis(400);
    // The large call has a launch of its own that waits for the peers.
    let large = sized(16 << 20, 1 << 10);
    GpuJob::new(2).run(|rank| {
        let (memory, peer) = (Memory::new(Kind::Plain, large), 1 - rank.rank);
        let (input, output) = (memory.start.cast_const(), memory.start.wrapping_add(512));
        let exchange = [Collective::Send, Collective::Receive]
            .map(|it| (bytes(it, 100).with_root(peer), RawBuffers { input, output }));
        rank.run(&sum(&memory, 8)).unwrap();
        let graph = Graph::capture(rank.stream, || {
            rank.enqueue(&sum(&memory, large)).unwrap();
            rank.enqueue(&exchange).unwrap();
        });
        let before = rank.comm.statistics().unwrap();
        assert_eq!(before.of(Collective::AllReduce).calls, 1, "a captured call has not run");
        rank.barrier();
        if rank.rank == 1 {
            thread::sleep(LATE);
        }
        (0..3).for_each(|_| graph.replay(rank.stream));
        rank.finish().unwrap();

        let after = rank.comm.statistics().unwrap();
        let counts = after.collectives().map(|(kind, it)| (kind.name(), it.calls, it.bytes));
        let sums = ("all_reduce", 4, 8 + 3 * large as u64);
        let expected = [sums, ("barrier", 1, 0), ("send", 3, 300), ("receive", 3, 300)];
        assert_eq!(counts.collect::<Vec<_>>(), expected);
        let time = after.of(Collective::AllReduce).time;
        assert!(!after.of(Collective::Send).time.is_zero() && time < after.age(), "{after:?}");
        if rank.rank == 0 {
            let waited = after.waited_for(1) - before.waited_for(1);
            assert!(waited > LATE / 4 && waited < after.age() && time > LATE / 4, "{after:?}");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_is_late_for_its_replays_is_named_and_traced() {
    // Killing a rank whose kernel runs would fault the other tests' kernels under MPS, so a file stops them.
    let stop_name = |process: u32| format!("ccl-stop-{process}");
    let body = |rank: Rank| {
        let stop = std::env::temp_dir().join(stop_name(std::process::id()));
        let memory = Memory::new(Kind::Plain, 8);
        let graph = Graph::capture(rank.stream, || rank.enqueue(&sum(&memory, 8)).unwrap());
        println!("ready");
        loop {
            thread::sleep(Duration::from_millis(if rank.rank == 1 { 100 } else { 1 }));
            memory.write(0, &[stop.exists().into()]);
            graph.replay(rank.stream);
            rank.finish().unwrap();
            if memory.read(0, 1) != [0] {
                break;
            }
        }
    };
    GpuJob::new(2).supervise(body, |job| {
        job[0].wait_for("ready");
        let id = job[0].id().to_string();
        let run = |words: &[&str]| Process::run(Command::new(ccl()).args(words).arg(&id)).success();
        eventually("rank 1 is named", || {
            let status: Value = run(&["status", "--format", "json"]).parse().unwrap();
            let mut communicators = status["communicators"].as_array().unwrap().iter();
            communicators.any(|it| it["slowest"]["rank"] == 1)
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        run(&["trace", "--seconds", "1.5", "--output", file.path().to_str().unwrap()]);
        let stop =
            tempfile::Builder::new().prefix(&stop_name(job[0].id())).rand_bytes(0).tempfile();
        job.expect_success();
        drop(stop.unwrap());
        let trace: Value = std::fs::read_to_string(file.path()).unwrap().parse().unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        assert!(events.iter().any(|it| it["name"] == "wait for rank 1"), "{trace}");
        // With clocks aligned, a call starts on each rank before it has ended on the other.
        let calls: Vec<_> = events.iter().filter(|it| it["name"] == "all_reduce").collect();
        let time = |call: &Value, field: &str| call[field].as_f64().unwrap();
        let mut pairs = 0;
        for (a, b) in calls.iter().flat_map(|a| calls.iter().map(move |b| (a, b))) {
            if a["tid"] != b["tid"] && a["args"]["number"] == b["args"]["number"] {
                let slack = sized(5_000.0, 50_000.0);
                assert!(time(a, "ts") < time(b, "ts") + time(b, "dur") + slack, "{a} {b}");
                pairs += 1;
            }
        }
        assert!(pairs > 0, "{trace}");
    });
}
