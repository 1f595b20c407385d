//! Jobs whose ranks have a GPU each or share one, and batches of checked calls.

use std::fs;
use std::process::Command;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use ccl::gpu::{self, Device, GpuCommunicator, RawStream};
use ccl::planning::Algorithm;
use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{Builder, Communicator, DataType, Op, Settings};
use tempfile::NamedTempFile;

use crate::driver::{self, Kind, Memory};
use crate::support::reference::{self, Case, Trial};
use crate::support::{Job, Process, Ranks};

/// The first on a real GPU, and the second on the emulated one, which is far slower.
pub fn sized<T>(real: T, emulated: T) -> T {
    if driver::is_emulated() { emulated } else { real }
}

/// For what ccl does in the background.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(sized(10, 60));
    while !holds() {
        assert!(Instant::now() < deadline, "{what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A shared library from named sources, which start with the C file. The test program holds those,
/// so that it can be taken to another machine.
pub fn compile(sources: &[(&str, &str)]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    sources.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let mut cc = Command::new("cc");
    cc.current_dir(&folder).args(["-shared", "-fPIC", "-I.", sources[0].0, "-o", "library.so"]);
    Process::run(&mut cc).success();
    fs::read(folder.path().join("library.so")).unwrap()
}

/// The job's ranks as if on one host. It uses neither the GPU nor the network.
pub fn host_communicator() -> Communicator {
    let on_one_host = |settings: &mut Settings| {
        (settings.host_id, settings.transports) = (None, Some(vec!["shm".into()]));
    };
    Builder::new().configure(on_one_host).build().unwrap()
}

/// Kernels that wait for each other must all fit on the GPU, so each job reserves quarters of it.
const QUARTERS: usize = 4;
static FREE_QUARTERS: (Mutex<usize>, Condvar) = (Mutex::new(QUARTERS), Condvar::new());

struct Reservation(usize);

impl Reservation {
    fn take(quarters: usize) -> Self {
        let (free, freed) = &FREE_QUARTERS;
        *freed.wait_while(free.lock().unwrap(), |free| *free < quarters).unwrap() -= quarters;
        Self(quarters)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *FREE_QUARTERS.0.lock().unwrap() += self.0;
        FREE_QUARTERS.1.notify_all();
    }
}

/// A job of real processes, before it starts.
pub struct GpuJob {
    pub processes: Ranks,
    files: Vec<NamedTempFile>,
    _reservation: Reservation,
}

impl GpuJob {
    /// A job that leaves room for others. It has `ranks` in all, on `processes`.
    pub fn spread(processes: usize, ranks: usize) -> Self {
        let blocks = sized(driver::multiprocessors() / QUARTERS / ranks, 2).max(1);
        Self::with_quarters(processes, 1).env("NCCL_MAX_CTAS", &blocks.to_string())
    }

    pub fn new(ranks: usize) -> Self {
        Self::spread(ranks, ranks)
    }

    /// A job with `shape[i]` ranks on host `i`. Its launches may have several blocks.
    pub fn on_hosts(shape: &[usize]) -> Self {
        let hosts = shape.iter().enumerate().flat_map(|(host, &ranks)| vec![host; ranks]);
        let hosts: Vec<_> = hosts.collect();
        Self::new(hosts.len()).hosts(&hosts).env("EMULATED_MULTIPROCESSORS", "64")
    }

    /// A job with the GPU to itself, and default settings.
    pub fn alone(ranks: usize) -> Self {
        Self::with_quarters(ranks, QUARTERS)
    }

    fn with_quarters(processes: usize, quarters: usize) -> Self {
        let processes = Ranks::new(processes).deadline(Duration::from_secs(sized(60, 180)));
        Self { processes, files: Vec::new(), _reservation: Reservation::take(quarters) }
    }

    pub fn env(self, name: &str, value: &str) -> Self {
        Self { processes: self.processes.env(name, value), ..self }
    }

    /// Sets a variable to the path of a file that lasts as long as the job.
    pub fn file(mut self, name: &str, contents: impl FnOnce() -> Vec<u8>) -> Self {
        if !Ranks::is_rank() {
            let file = NamedTempFile::with_suffix(".so").unwrap();
            fs::write(&file, contents()).unwrap();
            self.processes = self.processes.env(name, file.path());
            self.files.push(file);
        }
        self
    }

    /// Two emulated GPUs count as joined by PCIe, which rules out staging and direct access. So
    /// most jobs have one. A real driver ignores this.
    pub fn on_two_emulated_gpus(self) -> Self {
        self.env("EMULATED_GPUS", "2")
    }

    /// Puts all ranks on the first GPU. GPUs that are joined by PCIe would have no direct access.
    pub fn on_one_gpu(self) -> Self {
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0".into());
        self.env("CUDA_VISIBLE_DEVICES", visible.split(',').next().unwrap())
    }

    /// Puts each process on the host with the given number.
    pub fn hosts(mut self, hosts: &[usize]) -> Self {
        for (process, host) in hosts.iter().enumerate() {
            self.processes = self.processes.rank_env(process, "NCCL_HOSTID", format!("host{host}"));
        }
        self
    }

    pub fn run(self, body: impl FnOnce(Rank)) {
        self.supervise(body, Job::expect_success);
    }

    pub fn supervise(self, body: impl FnOnce(Rank), supervisor: impl FnOnce(&mut Job)) {
        self.processes.supervise(|rank| body(Rank::join(Builder::new(), rank)), supervisor);
    }

    /// Gives the body `count` ranks of each process, to drive from one thread.
    pub fn run_divided(self, count: usize, body: impl FnOnce(Vec<Rank>)) {
        self.run_divided_with(count, |_, _| {}, body);
    }

    /// The same, where `change` adapts the settings of each rank.
    pub fn run_divided_with(
        self,
        count: usize,
        change: fn(usize, &mut Settings),
        body: impl FnOnce(Vec<Rank>),
    ) {
        self.processes.run(|process| {
            let builders = Builder::new().divide(count).unwrap().into_iter().zip(process * count..);
            let start = |(builder, rank): (Builder, _)| {
                let builder = builder.configure(move |settings| change(rank, settings));
                std::thread::spawn(move || Rank::join(builder, rank))
            };
            let threads: Vec<_> = builders.map(start).collect();
            body(threads.into_iter().map(|thread| thread.join().unwrap()).collect());
        });
    }
}

pub struct Rank {
    pub comm: GpuCommunicator,
    pub stream: RawStream,
    pub rank: usize,
    pub size: usize,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for Rank {}
unsafe impl Sync for Rank {}

impl Rank {
    fn join(builder: Builder, rank: usize) -> Self {
        let ordinal = rank % gpu::device_count().unwrap();
        driver::set_device(ordinal);
        Self::of(builder.build_gpu(&Device::current().unwrap()).unwrap())
    }

    pub fn of(comm: GpuCommunicator) -> Self {
        Self { stream: driver::new_stream(), rank: comm.rank(), size: comm.size(), comm }
    }

    /// A new communicator of the same ranks.
    pub fn with(&self, change: impl FnOnce(&mut Settings)) -> Self {
        Self::of(self.comm.child().configure(change).split(Some(0), 0).unwrap().unwrap())
    }

    /// The same, with `algorithm` for every collective that it can run.
    pub fn with_algorithm(&self, algorithm: Algorithm) -> Self {
        let chosen = |name: &str| (name == "CCL_ALGO").then(|| algorithm.to_string());
        self.with(|settings| {
            settings.algorithms = Settings::from_lookup(chosen).unwrap().algorithms
        })
    }

    pub fn make_current(&self) {
        driver::set_device(self.comm.device().ordinal());
    }

    pub fn enqueue(&self, calls: &[(Call, RawBuffers)]) -> ccl::Result<()> {
        unsafe { self.comm.enqueue_raw(calls, self.stream) }
    }

    /// Waits for the stream, and gives the communicator's error.
    pub fn finish(&self) -> ccl::Result<()> {
        driver::synchronize(self.stream);
        self.comm.check()
    }

    pub fn run(&self, calls: &[(Call, RawBuffers)]) -> ccl::Result<()> {
        self.enqueue(calls).and_then(|()| self.finish())
    }

    pub fn barrier(&self) {
        self.run(&[(Call::barrier(), RawBuffers::NONE)]).unwrap();
    }

    /// Runs `step` on all ranks together, until it gives true on all of them at once.
    #[track_caller]
    pub fn repeat_until(&self, what: &str, mut step: impl FnMut() -> bool) {
        let votes = Memory::new(Kind::Pinned, 1);
        let call = Call::new(Collective::AllReduce, DataType::U8, Counts::Even(1)).with_op(Op::Min);
        let buffers = RawBuffers::in_place(votes.start, &call, self.rank);
        eventually(what, || {
            votes.write(0, &[step().into()]);
            self.run(&[(call.clone(), buffers)]).unwrap();
            votes.read(0, 1) == [1]
        });
    }

    /// Runs `cases` back to back, so that each can disturb the next, and checks them.
    pub fn check(&self, cases: &[Case], kind: Kind) {
        for cases in cases.chunks(32) {
            Batch::new(cases, self.rank, kind).run(self);
        }
    }

    pub fn sweep(&self, seed: u64, cases: usize, most_bytes: usize, kind: Kind) {
        self.check(&reference::sweep(seed, self.size, cases, most_bytes), kind);
    }

    /// An f32 sum of `bytes`, out of place.
    pub fn all_reduce(&self, seed: u64, bytes: usize) -> Case {
        Case {
            seed,
            ranks: self.size,
            collective: Collective::AllReduce,
            uneven: false,
            data_type: DataType::F32,
            op: "sum",
            root: 0,
            count: bytes / 4,
            in_place: Some(false),
        }
    }
}

/// Trials side by side in one allocation.
pub struct Batch {
    /// Each with its offset.
    trials: Vec<(Trial, usize)>,
    pub memory: Memory,
}

impl Batch {
    pub fn new(cases: &[Case], rank: usize, kind: Kind) -> Self {
        let mut end = 0;
        let place = |case: &Case| {
            let (trial, at) = (case.trial(rank), end);
            end += trial.before.len();
            (trial, at)
        };
        let batch =
            Self { trials: cases.iter().map(place).collect(), memory: Memory::new(kind, end) };
        batch.load();
        batch
    }

    /// Writes the inputs, and poisons the outputs.
    pub fn load(&self) {
        self.trials.iter().for_each(|(trial, at)| self.memory.write(*at, &trial.before));
    }

    /// The calls of each trial.
    pub fn groups(&self) -> Vec<Vec<(Call, RawBuffers)>> {
        let calls = |(trial, at): &(Trial, usize)| trial.calls(self.memory.start.wrapping_add(*at));
        self.trials.iter().map(calls).collect()
    }

    pub fn enqueue(&self, rank: &Rank) {
        self.groups().iter().for_each(|group| rank.enqueue(group).unwrap());
    }

    pub fn run(&self, rank: &Rank) {
        self.enqueue(rank);
        rank.finish().unwrap();
        self.check();
    }

    #[track_caller]
    pub fn check(&self) {
        for (trial, at) in &self.trials {
            trial.check(&self.memory.read(*at, trial.before.len()));
        }
    }

    pub fn is_untouched(&self) -> bool {
        self.trials
            .iter()
            .all(|(trial, at)| self.memory.read(*at, trial.before.len()) == trial.before)
    }
}

/// Runs a sweep on several ranks from this one thread.
pub fn sweep_together(ranks: &[Rank], seed: u64, cases: usize, most_bytes: usize) {
    let cases = reference::sweep(seed, ranks[0].size, cases, most_bytes);
    let batch = |rank: &Rank| {
        rank.make_current();
        Batch::new(&cases, rank.rank, Kind::Plain)
    };
    let batches: Vec<_> = ranks.iter().map(batch).collect();
    let groups: Vec<_> = batches.iter().map(Batch::groups).collect();
    for case in 0..cases.len() {
        let all = || ranks.iter().zip(&groups).map(|(rank, groups)| (rank, &groups[case]));
        all().for_each(|(rank, group)| rank.comm.prepare_raw(group).unwrap());
        all().for_each(|(rank, group)| rank.enqueue(group).unwrap());
    }
    ranks.iter().for_each(|rank| rank.finish().unwrap());
    batches.iter().for_each(Batch::check);
}
