//! Measures how soon each kind of failure is detected, and the overhead of detection.

use std::hint::black_box;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use ccl::raw::Call;
use ccl::{Builder, Communicator, ErrorKind, Op, Result};
use ccl_core::{Journal, Signature};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, raise};
use nix::sys::time::TimeValLike;

use crate::workers::{WorkerPool, mix, quantile, report};

const PEER_TIMEOUT: Duration = Duration::from_secs(1);
const WAIT: Duration = Duration::from_secs(3);

/// The last rank causes an event, and every other rank waits for its effect.
struct Scenario {
    title: &'static str,
    runs: usize,
    cause: fn(&Communicator) -> Result<()>,
    wait: fn(&Communicator) -> Result<()>,
    effect: ErrorKind,
}

fn sum(comm: &Communicator, count: usize) -> Result<()> {
    comm.all_reduce(&mut vec![1_f32; count], Op::Sum)
}

fn signal(signal: Signal) -> Result<()> {
    raise(signal).unwrap();
    Ok(())
}

const SCENARIOS: &[Scenario] = &[
    Scenario {
        title: "a rank is killed",
        runs: 15,
        cause: |_| signal(Signal::SIGKILL),
        wait: |comm| sum(comm, 2),
        effect: ErrorKind::PeerLost,
    },
    Scenario {
        title: "a rank aborts",
        runs: 15,
        cause: |comm| {
            comm.abort();
            comm.check()
        },
        wait: |comm| sum(comm, 2),
        effect: ErrorKind::PeerLost,
    },
    Scenario {
        title: "a rank exits too early",
        runs: 15,
        cause: |_| std::process::exit(0),
        wait: |comm| sum(comm, 2),
        effect: ErrorKind::PeerLost,
    },
    Scenario {
        title: "counts differ",
        runs: 15,
        cause: |comm| sum(comm, 3),
        wait: |comm| sum(comm, 2),
        effect: ErrorKind::Mismatch,
    },
    Scenario {
        title: "roots differ, and no rank sends",
        runs: 3,
        cause: |comm| comm.broadcast(&mut [0_u8], 0),
        wait: |comm| comm.broadcast(&mut [0_u8], comm.size() - 1),
        effect: ErrorKind::Mismatch,
    },
    Scenario {
        title: "calls wait for each other",
        runs: 3,
        cause: |comm| comm.receive(&mut [0_u8], 0),
        wait: |comm| sum(comm, 2),
        effect: ErrorKind::Mismatch,
    },
    Scenario {
        title: "a rank freezes (CCL_PEER_TIMEOUT=1)",
        runs: 3,
        cause: |_| signal(Signal::SIGSTOP),
        wait: |comm| sum(comm, 2),
        effect: ErrorKind::PeerLost,
    },
];

pub fn run(pool: impl Fn() -> WorkerPool) {
    let start = |scenario: usize| {
        let mut pool = pool();
        (0..pool.ranks)
            .for_each(|rank| _ = pool.start(&["scenario-rank", &scenario.to_string()], Some(rank)));
        pool
    };
    println!("from the event to the error on the last rank, in ms\n{:>46} {:>8}", "median", "most");
    for (index, scenario) in SCENARIOS.iter().enumerate() {
        let mut times: Vec<_> = (0..scenario.runs).map(|_| delay(start(index))).collect();
        let [median, most] = [0.5, 1.0].map(|share| quantile(&mut times, share));
        println!("{:<37} {median:>8.1} {most:>8.1}", scenario.title);
    }
    let mut pool = start(SCENARIOS.len());
    let reports: Vec<_> = (1..pool.ranks).map(|_| pool.next()).collect();
    for (index, state) in ["idle", "in a long wait"].into_iter().enumerate() {
        let micros = reports.iter().map(|report| report.numbers[index]).max().unwrap();
        println!("a rank uses {:.3}% of a core {state}", micros as f64 / WAIT.as_secs_f64() / 1e4);
    }
    println!("2 threads set up a communicator in {:.2} ms", set_up_millis(&pool.transport));
    println!("recording a call takes {:.1} ns", recording_nanos());
}

fn delay(mut pool: WorkerPool) -> f64 {
    let reports: Vec<_> = (0..pool.ranks).map(|_| pool.next()).collect();
    let last = |event| reports.iter().filter(|it| it.event == event).map(|it| it.time).max();
    (last("effect").unwrap() - last("cause").unwrap()).as_secs_f64() * 1e3
}

pub fn run_rank(scenario: usize) {
    let scenario = SCENARIOS.get(scenario);
    let builder = Builder::new().configure(|settings| {
        settings.peer_timeout = scenario.map_or(settings.peer_timeout, |_| PEER_TIMEOUT);
    });
    let comm = builder.build().unwrap();
    sum(&comm, 2).unwrap();
    let is_last = comm.rank() + 1 == comm.size();
    match scenario {
        None => report_cpu_use(&comm, is_last),
        Some(scenario) if is_last => {
            // Give the other ranks time to block in their call.
            sleep(Duration::from_millis(20 + mix(std::process::id().into()) % 40));
            report("cause", []);
            _ = (scenario.cause)(&comm);
        }
        Some(scenario) => {
            assert_eq!((scenario.wait)(&comm).unwrap_err().kind(), scenario.effect);
            report("effect", []);
        }
    }
    sleep(Duration::MAX);
}

/// Reports the processor time that a rank uses between calls, and waiting in one.
fn report_cpu_use(comm: &Communicator, is_late: bool) {
    let used = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds() as u64
    };
    let start = used();
    sleep(if is_late { 2 * WAIT } else { WAIT });
    let after_idle = used();
    sum(comm, 2).unwrap();
    if !is_late {
        report("cpu", [after_idle - start, used() - after_idle]);
    }
}

/// The median time to set up a communicator and finish its first all-reduce.
fn set_up_millis(transport: &str) -> f64 {
    let once = |_| {
        let start = Instant::now();
        let build = |builder: Builder| {
            let builder = builder.configure(|it| it.transports = Some(vec![transport.into()]));
            thread::spawn(|| builder.build().inspect(|comm| sum(comm, 2).unwrap()).unwrap())
        };
        let threads: Vec<_> = Builder::local(2).unwrap().into_iter().map(build).collect();
        let _comms: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        start.elapsed().as_secs_f64() * 1e3
    };
    quantile(&mut (0..101).map(once).collect::<Vec<_>>(), 0.5)
}

fn recording_nanos() -> f64 {
    const CALLS: u32 = 20_000_000;
    let (journal, call) = (Journal::new(2), Call::barrier());
    let (signature, start) = (Signature::new(&call, 1), Instant::now());
    for _ in 0..CALLS {
        let journal = black_box(&journal);
        journal.set_caller(1);
        journal.finish(journal.post(black_box(&call), signature));
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
}
