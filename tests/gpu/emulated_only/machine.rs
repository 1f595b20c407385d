//! Describes emulated machines, and checks the paths and warnings that jobs on them get.

use std::fs;
use std::os::unix::fs::symlink;

use ccl::raw::Collective;
use tempfile::TempDir;

use crate::driver::{self, Kind};
use crate::fixture::{Batch, GpuJob, Rank};
use crate::support::Ranks;
use crate::support::reference::Case;

/// A job before it starts.
pub struct Machine {
    pub job: GpuJob,
    ranks: usize,
    folder: Option<TempDir>,
}

impl Machine {
    /// One host with a GPU for each rank, joined by PCIe. Sysfs does not show them.
    pub fn new(ranks: usize) -> Self {
        assert!(
            driver::is_emulated(),
            "this test needs the emulated GPU: pass --skip emulated_only"
        );
        let folder = (!Ranks::is_rank()).then(|| TempDir::new().unwrap());
        let machine = Self { job: GpuJob::new(ranks), ranks, folder };
        let devices = machine.path("devices");
        let machine = machine.env("LD_PRELOAD", "libemulated-sysfs.so");
        machine.env("EMULATED_PCI_DEVICES", &devices).env("EMULATED_GPUS", &ranks.to_string())
    }

    /// Two sockets, each with two switches of two GPUs.
    pub fn with_sysfs(self) -> Self {
        for gpu in 0..8 {
            let (switch, port) = (gpu / 2, gpu % 2);
            let above = format!("pci0000:{switch}0/0000:{switch}0:00.0/0000:{switch}1:00.0");
            let path = format!("{above}/0000:{switch}2:0{port}.0/0000:e{gpu}:00.0");
            self.add_device(&path, gpu / 4, "0x030200");
        }
        self
    }

    pub fn with_nvswitch_in_sysfs(self) -> Self {
        self.add_device("pci0000:70/0000:70:00.0", 0, "0x068000");
        self.env("EMULATED_NVLINK", "switch")
    }

    fn add_device(&self, path: &str, node: usize, class: &str) {
        let Some(root) = self.folder.as_ref().map(TempDir::path) else { return };
        let (device, devices) = (root.join(path), root.join("devices"));
        [&device, &devices].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        for (name, text) in
            [("numa_node", &*node.to_string()), ("vendor", "0x10de"), ("class", class)]
        {
            fs::write(device.join(name), text).unwrap();
        }
        symlink(&device, devices.join(device.file_name().unwrap())).unwrap();
    }

    /// Launches wait for room on GPUs of this many multiprocessors.
    pub fn with_room(self, multiprocessors: usize) -> Self {
        let file = self.path("multiprocessors");
        self.folder.as_ref().inspect(|_| fs::write(&file, "").unwrap());
        let machine = self.env("EMULATED_RESIDENCY", &file);
        machine.env("EMULATED_MULTIPROCESSORS", &multiprocessors.to_string())
    }

    fn path(&self, name: &str) -> String {
        self.folder
            .as_ref()
            .map(|it| it.path().join(name).display().to_string())
            .unwrap_or_default()
    }

    pub fn env(self, name: &str, value: &str) -> Self {
        Self { job: self.job.env(name, value), ..self }
    }

    pub fn env_by_rank(mut self, name: &str, value: impl Fn(usize) -> usize) -> Self {
        for rank in 0..self.ranks {
            self.job.processes = self.job.processes.rank_env(rank, name, value(rank).to_string());
        }
        self
    }

    /// As under Slurm's `--gpus-per-task=1`.
    pub fn with_one_visible_gpu(self) -> Self {
        self.env_by_rank("EMULATED_VISIBLE_GPU", |rank| rank)
    }

    /// Runs `body`, and checks that the job's only warnings are one with each of `warnings`.
    pub fn run(self, warnings: &[&str], body: impl FnOnce(Rank)) {
        self.job.supervise(body, |job| {
            job.expect_success();
            let all: String = (0..self.ranks).map(|rank| job[rank].stderr()).collect();
            let found: Vec<_> = all.lines().filter(|line| line.starts_with("ccl: ")).collect();
            assert_eq!(found.len(), warnings.len(), "{job}");
            assert!(found.iter().zip(warnings).all(|(line, text)| line.contains(text)), "{job}");
        });
    }

    /// Checks that set-up fails on every rank, with an error that has all of `texts`.
    pub fn expect_refusal(self, texts: &[&str]) {
        self.job.processes.run(|rank| {
            let device = ccl::gpu::Device::new(rank % ccl::gpu::device_count().unwrap()).unwrap();
            let error = ccl::Builder::new().build_gpu(&device).unwrap_err().to_string();
            assert!(texts.iter().all(|text| error.contains(text)), "{error}");
        });
    }
}

/// Checks each of this rank's paths, which `expected` gives for the lower rank and the higher.
#[track_caller]
pub fn assert_paths(rank: &Rank, expected: impl Fn(usize, usize) -> &'static str) {
    for peer in (0..rank.size).filter(|peer| *peer != rank.rank) {
        let path = expected(peer.min(rank.rank), peer.max(rank.rank));
        assert_eq!(rank.comm.transport_to(peer), Some(path), "to rank {peer}");
    }
}

/// Sends data along every path, with each kernel.
pub fn exercise(rank: &Rank) {
    let with = |collective, root, bytes| Case { collective, root, ..rank.all_reduce(1, bytes) };
    let mut cases = vec![rank.all_reduce(2, 256), rank.all_reduce(3, 300_000)];
    cases.push(Case { uneven: true, ..with(Collective::AllToAll, 0, 4_000) });
    cases.extend((1..rank.size).map(|distance| with(Collective::Send, distance, 1_000)));
    cases.push(with(Collective::Send, rank.size - 1, 300_000));
    rank.check(&cases, Kind::Shareable);
    let group =
        Batch::new(&[4, 5, 6].map(|seed| rank.all_reduce(seed, 256)), rank.rank, Kind::Plain);
    rank.run(&group.groups().concat()).unwrap();
    group.check();
}
