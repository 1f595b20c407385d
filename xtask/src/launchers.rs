//! Installs real launchers, and runs jobs under them.

use std::path::PathBuf;

use anyhow::Result;

use crate::compare::Mpi;
use crate::suite::Outcome;
use crate::{cargo, install, network};

/// Runs the tests called `names`, with each launcher's program in its variable.
fn test(
    names: &[&str],
    install: impl FnOnce() -> Result<Vec<(&'static str, PathBuf)>>,
) -> Result<Outcome> {
    if let Some(skipped) = network::prepare_hosts()? {
        return Ok(skipped);
    }
    let mut test = cargo::workspace("test")?;
    test.envs(install()?).args(["--test", "command", "--", "--ignored", "--exact"]);
    cargo::count_tests(test.args(names.iter().map(|name| format!("launchers::{name}"))))
}

pub fn mpi() -> Result<Outcome> {
    test(&["open_mpi", "mpich", "intel_mpi"], || {
        let mpiexec = |mpi: Mpi| mpi.prefix().map(|prefix| prefix.join("bin/mpiexec"));
        let [open_mpi, mpich] = if install::conda_client().is_some() {
            [mpiexec(Mpi::Openmpi)?, mpiexec(Mpi::Mpich)?]
        } else {
            install::apt(&["openmpi-bin", "mpich"])?;
            ["/usr/bin/mpirun.openmpi", "/usr/bin/mpiexec.mpich"].map(PathBuf::from)
        };
        let intel = mpiexec(Mpi::Impi)?;
        Ok(vec![("TEST_OPEN_MPI", open_mpi), ("TEST_MPICH", mpich), ("TEST_INTEL_MPI", intel)])
    })
}

pub fn slurm() -> Result<Outcome> {
    // Slurm loads PMIx under the name that only the development package has.
    let packages = ["slurmctld", "slurmd", "slurm-client", "munge", "libpmix-dev"];
    test(&["slurm"], || install::apt(&packages).map(|()| Vec::new()))
}

pub fn torchrun() -> Result<Outcome> {
    test(&["torchrun", "torchrun_restart"], || {
        let prefix = install::conda("ccl/torch-cpu", &["pytorch-cpu"])?;
        Ok(vec![("TEST_TORCHRUN", prefix.join("bin/torchrun"))])
    })
}
