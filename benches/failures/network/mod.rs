//! Disturbs jobs on hosts that are network namespaces, and checks that none forks, hangs or gives
//! a wrong value.

mod faults;
mod job;
mod rank;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use faults::{Cluster, Fault};
use job::{Job, Violation};
pub use rank::run as run_rank;

#[derive(clap::Args)]
#[group(id = "disturbing")]
pub struct Args {
    /// Inject this many resets, outages, cuts, freezes and kills, into jobs of 3 to 6 ranks in
    /// network namespaces. It needs root
    #[arg(long, conflicts_with = "kills", value_parser = clap::value_parser!(u32).range(1..))]
    pub faults: Option<u32>,
    /// How many such jobs run side by side
    #[arg(long, default_value_t = 12, requires = "faults", value_parser = clap::value_parser!(u8).range(1..))]
    pub jobs: u8,
}

#[derive(Default)]
struct Tally {
    started: u32,
    /// How often each fault was injected, caused an error, and left no rank that went on.
    faults: BTreeMap<Fault, [u32; 3]>,
    violations: BTreeMap<Violation, u32>,
    steps: usize,
}

pub fn run(faults: u32, jobs: u8, seed: u64) {
    let (tally, start) = (Mutex::new(Tally::default()), Instant::now());
    thread::scope(|scope| {
        for index in 0..jobs {
            let tally = &tally;
            scope.spawn(move || disturb(Cluster::new(seed, index), faults, tally));
        }
    });
    let tally = tally.into_inner().unwrap();
    println!(
        "{faults} faults in {:.0} s, over {} steps",
        start.elapsed().as_secs_f64(),
        tally.steps
    );
    println!(" count errors no job");
    for (fault, [count, noticed, fatal]) in tally.faults {
        println!("{count:6} {noticed:6} {fatal:6}  {}", fault.title());
    }
    for violation in Violation::ALL {
        println!("{:6} {}", tally.violations.get(&violation).unwrap_or(&0), violation.title());
    }
    std::process::exit((!tally.violations.is_empty()).into());
}

/// Runs one job after another on `cluster`. A job ends once it has had to shrink.
fn disturb(mut cluster: Cluster, faults: u32, tally: &Mutex<Tally>) {
    let claim = || {
        let started = &mut tally.lock().unwrap().started;
        *started += 1;
        *started <= faults
    };
    let mut running: Option<Job> = None;
    while claim() {
        let mut job = running.take().unwrap_or_else(|| cluster.start_job());
        let mut fault = cluster.choose_fault();
        let outcome = job.settle().and_then(|()| cluster.inject(&mut fault, &mut job));
        cluster.mend();
        let mut tally = tally.lock().unwrap();
        let counts = tally.faults.entry(fault).or_default().iter_mut();
        counts
            .zip([true, job.has_failed(), job.has_ended()])
            .for_each(|(n, is)| *n += u32::from(is));
        tally.steps += job.take_steps();
        match outcome {
            Ok(()) => running = fault.is_harmless().then_some(job),
            Err(violation) => {
                eprintln!("{violation:?} after {fault:?}\n{job}");
                *tally.violations.entry(violation).or_default() += 1;
            }
        }
    }
}
