//! Runs host communicators as threads, and the reference's cases on them.

use std::thread;

use ccl::planning::Algorithm;
use ccl::{Builder, Communicator, Settings};

use super::process::DEADLINE;
use super::reference::Case;
use super::values::Random;

/// Runs `body` on each rank of a new job in this process, and gives the results in rank order.
pub fn threads<R: Send>(ranks: usize, body: impl Fn(&Communicator) -> R + Sync) -> Vec<R> {
    threads_with(ranks, |_, _| {}, body)
}

/// The same, after `configure` has changed each rank's settings.
pub fn threads_with<R: Send>(
    ranks: usize,
    configure: impl Fn(usize, &mut Settings) + Sync,
    body: impl Fn(&Communicator) -> R + Sync,
) -> Vec<R> {
    let (configure, body) = (&configure, &body);
    thread::scope(|scope| {
        let start = |(rank, builder): (usize, Builder)| {
            scope.spawn(move || {
                let builder = builder.configure(|settings| {
                    settings.timeout = Some(DEADLINE);
                    configure(rank, settings);
                });
                body(&builder.build().unwrap())
            })
        };
        let builders = Builder::local(ranks).unwrap();
        let running: Vec<_> = builders.into_iter().enumerate().map(start).collect();
        running.into_iter().map(|rank| rank.join().expect("a rank panicked")).collect()
    })
}

/// Settings for [`threads_with`] that put each rank on the host of its digit in `hosts`.
pub fn placed(hosts: &str, algorithm: Option<Algorithm>) -> impl Fn(usize, &mut Settings) + Sync {
    move |rank, settings| {
        settings.host_id = Some(hosts[rank..=rank].to_owned());
        let chosen = |name: &str| algorithm.filter(|_| name == "CCL_ALGO").map(|it| it.to_string());
        settings.algorithms = Settings::from_lookup(chosen).unwrap().algorithms;
    }
}

/// Runs and checks the cases one by one.
pub fn run(comm: &Communicator, cases: &[Case]) {
    for case in cases {
        run_group(comm, std::slice::from_ref(case));
    }
}

/// Runs the cases as one group, and checks them. For each, a rank picks plain or allocated memory.
pub fn run_group(comm: &Communicator, cases: &[Case]) {
    let trials: Vec<_> = cases.iter().map(|case| case.trial(comm.rank())).collect();
    let mut memories = Vec::new();
    let mut calls = Vec::new();
    for trial in &trials {
        let mut memory = Memory::holding(comm, trial.case.seed, &trial.before);
        calls.extend(trial.calls(memory.bytes().as_mut_ptr()));
        memories.push(memory);
    }
    // SAFETY: each trial's buffers lie in its own memory, which outlives the call.
    let result = unsafe { comm.run_raw(&calls) };
    result.unwrap_or_else(|error| panic!("{error}\n{cases:?}"));
    for (trial, memory) in trials.iter().zip(&mut memories) {
        trial.check(memory.bytes());
        // Overwrite the buffer, so that a peer that still reads it gets a wrong result.
        memory.bytes().fill(0xEE);
    }
}

/// Bytes that are aligned for every element type.
pub enum Memory {
    Plain(Vec<u64>),
    Allocated(ccl::HostBuffer<u64>),
}

impl Memory {
    /// By `seed`, the memory is plain on all ranks, allocated on all, or either on each.
    pub fn holding(comm: &Communicator, seed: u64, bytes: &[u8]) -> Self {
        let words = bytes.len() / 8;
        let allocated = match seed % 4 {
            0 => true,
            1 => Random::new(&[seed, 3, comm.rank() as u64]).below(2) == 0,
            _ => false,
        };
        let mut memory = if allocated {
            Self::Allocated(comm.allocate(words).unwrap())
        } else {
            Self::Plain(vec![0; words])
        };
        memory.bytes().copy_from_slice(bytes);
        memory
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(match self {
            Self::Plain(words) => &mut words[..],
            Self::Allocated(words) => &mut words[..],
        })
    }
}
