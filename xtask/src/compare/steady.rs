//! Keeps contenders' runs comparable where a hypervisor moves the cores.
//!
//! Cores that share a cache are several times closer than those that do not, which outweighs any
//! difference between libraries. So a run counts only if the distance was the usual one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::results::median;

const TRIES: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Steady {
    /// Nanoseconds for a cache line to go from one of the first two cores to the other.
    pub usual: f64,
    /// Runs that count although the distance had changed on every try.
    pub unsteady: usize,
}

impl Steady {
    pub fn new() -> Result<Self> {
        let samples = (0..21).map(|_| distance().inspect(|_| pause()));
        Ok(Self { usual: median(samples.collect::<Result<_>>()?), unsteady: 0 })
    }

    pub fn run<T>(&mut self, mut time: impl FnMut() -> Result<T>) -> Result<T> {
        let mut tries = 0;
        loop {
            let start = Instant::now();
            while !self.is_usual()? && start.elapsed() < LONGEST_PAUSE {
                pause();
            }
            let (was_usual, times) = (start.elapsed() < LONGEST_PAUSE, time()?);
            let is_steady = was_usual && self.is_usual()?;
            tries += 1;
            if is_steady || tries == TRIES {
                self.unsteady += usize::from(!is_steady);
                return Ok(times);
            }
        }
    }

    fn is_usual(&self) -> Result<bool> {
        let distance = distance()?;
        Ok(distance <= 1.6 * self.usual && self.usual <= 1.6 * distance)
    }
}

fn pause() {
    thread::sleep(Duration::from_millis(50));
}

/// With only one core, 0.
fn distance() -> Result<f64> {
    const BATCHES: u64 = 9;
    const TRIPS: u64 = 200;
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cores = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true));
    let (Some(first), Some(second)) = (cores.next(), cores.next()) else { return Ok(0.0) };
    let ball = AtomicU64::new(0);
    let play = |core, side| {
        let mut only = CpuSet::new();
        let pinned = only.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only));
        let batch = |batch| {
            let start = Instant::now();
            for trip in batch * TRIPS..(batch + 1) * TRIPS {
                while ball.load(Ordering::Acquire) != 2 * trip + side {}
                ball.store(2 * trip + side + 1, Ordering::Release);
            }
            start.elapsed().as_nanos() as f64 / (2 * TRIPS) as f64
        };
        let times = (0..BATCHES).map(batch).collect();
        pinned.map(|()| median(times))
    };
    thread::scope(|scope| {
        scope.spawn(|| play(second, 1));
        Ok(scope.spawn(|| play(first, 0)).join().expect("playing does not panic")?)
    })
}
