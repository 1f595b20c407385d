//! Builds and runs the one program that times every library on host buffers.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::shell::{Run, command, root, target};

pub fn sources() -> PathBuf {
    root().join("xtask/compare/host")
}

/// Links the timer for `title` with `library`, which is in `folder`.
pub fn build(title: &str, arguments: &[OsString], folder: &Path, library: &str) -> Result<PathBuf> {
    let timer = target("compare")?.join(format!("timer for {title}").replace(' ', "_"));
    let mut cc = command("cc");
    cc.args(["-O3", "-march=native", "-Wall", "-Wextra", "-o"]).arg(&timer);
    cc.args(["timer.c", "sync.c"].map(|file| sources().join(file))).args(arguments);
    cc.arg("-L").arg(folder).args(["-l", library, "-Xlinker", "-rpath", "-Xlinker"]);
    cc.arg(folder).run()?;
    Ok(timer)
}

/// Adds the arguments that every run starts with.
fn prepare(launch: &mut Command) -> Result<()> {
    let sync_file = target("compare")?.join("sync");
    fs::write(&sync_file, "")?;
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cores = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true));
    launch.arg(sync_file).args(cores.cycle().take(2).map(|core| core.to_string()));
    Ok(())
}

/// Nanoseconds for a cache line to go from one of the first two cores to the other.
pub fn usual_distance(mut launch: Command) -> Result<u32> {
    prepare(&mut launch)?;
    let output = launch.read()?;
    let distance = output.lines().find_map(|line| line.strip_prefix("distance ")?.parse().ok());
    distance.with_context(|| format!("the timer gave no distance:\n{output}"))
}

/// What every library is asked to time.
pub struct Sweep<'a> {
    pub distance: u32,
    pub buffers: &'a str,
    pub collective: &'a str,
    pub sizes: &'a [u64],
}

impl Sweep<'_> {
    /// Microseconds for each size. Adds the batches at the wrong distance to `moved`.
    pub fn time(
        &self,
        mut launch: Command,
        is_own_memory: bool,
        moved: &mut u32,
    ) -> Result<Vec<(u64, f64)>> {
        prepare(&mut launch)?;
        let memory = if is_own_memory { "own" } else { "plain" };
        launch.args([&self.distance.to_string(), memory, self.buffers, self.collective]);
        let output = launch.args(self.sizes.iter().map(u64::to_string)).read()?;
        let parse = |line: &str| {
            let mut fields = line.strip_prefix("time ")?.split(' ');
            let time = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            *moved += fields.next()?.parse::<u32>().ok()?;
            Some(time)
        };
        let times: Vec<_> = output.lines().filter_map(parse).collect();
        ensure!(times.len() == self.sizes.len(), "the timer left sizes out:\n{output}");
        Ok(times)
    }
}
