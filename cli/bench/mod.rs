//! `ccl bench`: times collectives and checks their results.

pub mod args;
mod backend;
mod case;
#[cfg(feature = "gpu")]
mod cuda;
pub mod host;
mod measure;
mod pattern;
mod report;
mod sweep;
#[cfg(test)]
mod tests;
mod values;
pub mod workload;

use std::process::ExitCode;

pub use args::Args;
use args::Device;
use backend::Backend;
use ccl::{Builder, Result, Settings};

use crate::{launch, output};

const DEFAULT_PROCESSES: usize = 2;

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut settings = Settings::from_env()?;
    if let Some(names) = &args.transport {
        let flag = |name: &str| (name == "CCL_TRANSPORT").then(|| names.clone());
        settings.transports = Settings::from_lookup(flag)?.transports;
    }
    if !Builder::is_launched() {
        return start_ranks(args);
    }
    let backend = open(args, Builder::new().settings(settings))?;
    args.check(backend.size() / args.ngpus)?;
    run_on(args, &*backend)
}

/// Checks the flags first, so that an error is printed once and not by every rank.
fn start_ranks(args: &Args) -> Result<ExitCode> {
    let processes = args.ranks.unwrap_or(DEFAULT_PROCESSES);
    args.check(processes)?;
    let on_host = args.device == Device::Cpu;
    if on_host {
        host::check_fits(processes, args.sizes()?.pop().unwrap_or(0))?;
    }
    // A GPU rank may need a second core, for the thread that serves the network.
    launch::respawn(processes, on_host)
}

fn open(args: &Args, builder: Builder) -> Result<Box<dyn Backend>> {
    match args.device {
        Device::Cpu => host::open(builder, args.memory),
        #[cfg(feature = "gpu")]
        Device::Cuda => cuda::open(builder, args.memory, args.ngpus),
        #[cfg(not(feature = "gpu"))]
        Device::Cuda => Err(ccl::Error::new(
            ccl::ErrorKind::Unavailable,
            "this build of ccl has no GPU support",
            "build it with `--features cuda`",
        )),
    }
}

fn run_on(args: &Args, backend: &dyn Backend) -> Result<ExitCode> {
    let wrong = sweep::run(args, backend)?;
    if wrong == 0 {
        return Ok(ExitCode::SUCCESS);
    }
    if backend.ranks().start == 0 {
        output::print_error(format_args!(
            "{wrong} elements were wrong; please report this as a bug"
        ));
    }
    Ok(ExitCode::FAILURE)
}
