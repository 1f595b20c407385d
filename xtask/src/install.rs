//! Installs tools on first use: Debian's packages for the system, all others into a cache.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, command, which};

const CUDA_WHEELS: &[&str] = &[
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
];

/// The folder `name` in the user's cache, such as `ccl/ruff`.
pub fn cache(name: &str) -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let base = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("there is no home folder; set XDG_CACHE_HOME")?.join(name))
}

/// The cache folder `name`, which `fill` makes unless an earlier run of it reached its end.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = cache(name)?;
    let marker = folder.join("installed");
    if !marker.exists() {
        eprintln!("installing into {}", folder.display());
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fill(&folder).with_context(|| format!("cannot install {name}"))?;
        fs::write(marker, "")?;
    }
    Ok(folder)
}

/// Whether we may change the system.
pub fn is_root() -> bool {
    command("id").arg("-u").read().is_ok_and(|id| id.trim() == "0")
}

/// Installs those of Debian's `packages` that are missing. Other distributions name their
/// packages differently, so there it only says what is assumed.
pub fn apt(packages: &[&str]) -> Result<()> {
    if which("apt-get").is_none() {
        eprintln!("assuming that the equivalents of Debian's {} are installed", packages.join(" "));
        return Ok(());
    }
    let is_installed = |package: &&str| {
        let status = command("dpkg-query").args(["-W", "-f=${db:Status-Status}", package]).output();
        status.is_ok_and(|status| status.stdout.starts_with(b"installed"))
    };
    let missing: Vec<_> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let sudo: &[&str] = if is_root() { &[] } else { &["sudo", "-n"] };
    let apt_get = || {
        let mut apt_get = command("env");
        apt_get.args(sudo).args(["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        apt_get
    };
    let install = ["install", "-y", "--no-install-recommends"];
    (apt_get().arg("update").run())
        .and_then(|()| apt_get().args(install).args(&missing).run())
        .with_context(|| format!("run `sudo apt-get install {}`", missing.join(" ")))
}

/// The first installed program that can make a conda environment.
pub fn conda_client() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(which)
}

/// The cache folder `name`, holding an environment with `packages` from conda-forge.
pub fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(name, |folder| {
        let client = conda_client().context("install micromamba, mamba or conda first")?;
        let options = ["create", "-qy", "--override-channels", "-c", "conda-forge", "-p"];
        command(client).args(options).arg(folder).args(packages).read().map(drop)
    })
}

/// The cache folder `name`, holding a virtual environment made by `pip install ARGUMENTS`.
pub fn pip(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    cached(name, |folder| {
        virtual_environment(folder)?;
        let options = ["install", "--quiet", "--disable-pip-version-check"];
        command(folder.join("bin/pip")).args(options).args(arguments).run()
    })
}

/// The folder with ruff, mypy and wheel.
pub fn python_tools() -> Result<PathBuf> {
    Ok(pip("ccl/python-tools", &["ruff==0.14.*", "mypy==1.18.*", "wheel==0.45.*"])?.join("bin"))
}

/// Makes an empty Python environment.
pub fn virtual_environment(folder: &Path) -> Result<()> {
    if !command("python3").args(["-c", "import ensurepip"]).succeeds() {
        apt(&["python3-venv"])?;
    }
    command("python3").args(["-m", "venv"]).arg(folder).run()
}

/// Where the Python environment in `folder` keeps its packages.
pub fn site_packages(folder: &Path) -> Result<PathBuf> {
    let site = "import sysconfig; print(sysconfig.get_path('purelib'))";
    Ok(command(folder.join("bin/python")).args(["-c", site]).read()?.trim().into())
}

/// The kernel compiler, if there is one.
pub fn installed_nvcc() -> Result<Option<PathBuf>> {
    let homes = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let homes = homes.chain(["/usr/local/cuda".into(), cache("ccl/cuda-12.9")?]);
    let found = env::var_os("NVCC").map(PathBuf::from).or_else(|| which("nvcc"));
    Ok(found.or_else(|| homes.map(|home| home.join("bin/nvcc")).find(|p| p.exists())))
}

/// The kernel compiler: the one that is installed, or else one that we fetch.
pub fn nvcc() -> Result<PathBuf> {
    if let Some(nvcc) = installed_nvcc()? {
        return Ok(nvcc);
    }
    // 12.9 still builds for sm_60 and sm_70, but its PyPI wheels lack nvcc.
    if conda_client().is_some() {
        return Ok(conda("ccl/cuda-12.9", &["cuda-nvcc-impl=12.9"])?.join("bin/nvcc"));
    }
    let nvcc = site_packages(&pip("ccl/cuda-13.0", CUDA_WHEELS)?)?.join("nvidia/cu13/bin/nvcc");
    ensure!(nvcc.exists(), "the CUDA wheels hold no {}", nvcc.display());
    Ok(nvcc)
}
