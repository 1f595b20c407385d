//! Installs, tunes and starts the MPI libraries.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use super::timer;
use crate::install;

/// Keeps freed scratch buffers mapped, or an MPI pays for page faults on every large call.
const MALLOC_TUNING: &str = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1099511627776";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mpi {
    Openmpi,
    Mpich,
    Impi,
}

/// How the ranks of a comparison are placed.
#[derive(Clone, Copy)]
pub struct Placement {
    pub ranks: usize,
    pub over_tcp: bool,
    /// Whether ranks outnumber cores.
    pub crowded: bool,
}

impl Mpi {
    pub fn title(self) -> &'static str {
        match self {
            Self::Openmpi => "Open MPI",
            Self::Mpich => "MPICH",
            Self::Impi => "Intel MPI",
        }
    }

    /// Installs the library, and gives its folder.
    pub fn prefix(self) -> Result<PathBuf> {
        match self {
            Self::Openmpi => install::conda("ccl-peers/openmpi", &["openmpi=5"]),
            Self::Mpich => install::conda("ccl-peers/mpich", &["mpich=5"]),
            Self::Impi => install::pip(
                "ccl-peers/impi",
                &["--no-deps", "impi-rt==2021.18.1", "impi-devel==2021.18.1"],
            ),
        }
    }

    /// Installs the library, and builds the timing program against it.
    pub fn install(self) -> Result<Installed> {
        let prefix = self.prefix()?;
        let source = timer::sources().join("mpi_library.c");
        let arguments = [source.into(), "-I".into(), prefix.join("include").into()];
        let timer = timer::build(self.title(), &arguments, &prefix.join("lib"), "mpi")?;
        Ok(Installed { mpi: self, prefix, timer })
    }
}

pub struct Installed {
    pub mpi: Mpi,
    prefix: PathBuf,
    timer: PathBuf,
}

impl Installed {
    /// Adds the launcher and the timing program to `command`. Variables that the user has set
    /// override our tuning.
    pub fn launch(&self, command: &mut Command, placement: Placement) -> Result<()> {
        command.arg(self.prefix.join("bin/mpiexec")).args(["-n", &placement.ranks.to_string()]);
        let local = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1".split(' ');
        match self.mpi {
            Mpi::Openmpi => {
                command.args(["--allow-run-as-root", "--map-by", "core:oversubscribe"]);
                command.args(["--bind-to", "core:overload-allowed"]);
            }
            Mpi::Mpich => {
                command.args(local).args(["-bind-to", "core"]);
            }
            Mpi::Impi => {
                let (lib, path) =
                    (self.prefix.join("lib"), env::var_os("PATH").unwrap_or_default());
                let path = [self.prefix.join("bin")].into_iter().chain(env::split_paths(&path));
                command
                    .args(local)
                    .env("I_MPI_ROOT", &self.prefix)
                    .env("PATH", env::join_paths(path)?);
                command.env("LD_LIBRARY_PATH", &lib).env("FI_PROVIDER_PATH", &lib);
            }
        }
        let tuning = self.tuning(placement).into_iter();
        command.envs(tuning.filter(|(name, _)| env::var_os(name).is_none())).arg(&self.timer);
        Ok(())
    }

    fn tuning(&self, Placement { over_tcp, crowded, .. }: Placement) -> Vec<(&str, &str)> {
        let flag = |set| if set { "1" } else { "0" };
        let mut tuning = vec![
            ("GLIBC_TUNABLES", MALLOC_TUNING),
            ("FI_PROVIDER", "tcp"),
            ("FI_TCP_IFACE", "lo"),
            ("OMP_NUM_THREADS", "1"),
        ];
        match self.mpi {
            Mpi::Openmpi => tuning.extend([
                ("OMPI_MCA_pml", "ob1"),
                ("OMPI_MCA_btl", if over_tcp { "self,tcp" } else { "self,sm" }),
                ("OMPI_MCA_btl_tcp_if_include", "lo"),
                ("OMPI_MCA_mpi_yield_when_idle", flag(crowded)),
                ("PRTE_MCA_oob_tcp_if_include", "lo"),
            ]),
            Mpi::Mpich => tuning.extend([
                ("MPIR_CVAR_CH4_NETMOD", "ofi"),
                ("MPIR_CVAR_NOLOCAL", flag(over_tcp)),
                ("MPIR_CVAR_CH4_CMA_ENABLE", "1"),
                ("MPIR_CVAR_ENABLE_HEAVY_YIELD", flag(crowded)),
                ("UCX_NET_DEVICES", "lo"),
            ]),
            Mpi::Impi => {
                tuning.push(("I_MPI_FABRICS", if over_tcp { "ofi" } else { "shm" }));
                tuning.push(("I_MPI_PIN_PROCESSOR_LIST", "allcores"));
                // Without this, small collectives go through shared memory all the same.
                tuning.extend(over_tcp.then_some(("I_MPI_COLL_INTRANODE", "pt2pt")));
                if crowded {
                    tuning.extend([("I_MPI_THREAD_YIELD", "2"), ("I_MPI_SPIN_COUNT", "1")]);
                }
            }
        }
        tuning
    }
}
