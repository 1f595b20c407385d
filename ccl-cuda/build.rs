//! Compiles the kernels into a fatbin.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Built unless `CCL_CUDA_ARCHS` says otherwise. The driver compiles its PTX for newer GPUs.
const DEFAULT_ARCHITECTURE: u32 = 90;
/// What `CCL_CUDA_ARCHS=all` builds, as far as the compiler can. Each also serves the later GPUs
/// with the same major number.
const ALL_ARCHITECTURES: &[u32] = &[60, 61, 70, 75, 80, 90, 100, 120];

const NVCC_MISSING: &str = "ccl's GPU kernels need nvcc: put it on the PATH, or set NVCC or CUDA_HOME. \
                            In a checkout, `cargo xtask test` fetches one";

fn main() {
    println!("cargo:rerun-if-changed=kernels");
    println!("cargo:rustc-check-cfg=cfg(without_nvcc)");
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let fatbin = output.join("kernels.fatbin");
    // Enough for `cargo check` and rustdoc, which `NVCC=true` spares the compilation.
    fs::write(&fatbin, []).expect("OUT_DIR is writable");
    let architectures = match find_nvcc() {
        Some(nvcc) => compile(&nvcc, &fatbin),
        None => {
            // src/kernel/module.rs stops a real build.
            println!("cargo:rustc-cfg=without_nvcc");
            println!("cargo:rustc-env=CCL_NVCC_MISSING={NVCC_MISSING}");
            // A path that never exists makes cargo run this again, and so find a new nvcc.
            println!("cargo:rerun-if-changed={}", output.join("missing").display());
            Vec::new()
        }
    };
    let names: Vec<_> = architectures.iter().map(|sm| format!("sm_{sm}")).collect();
    println!("cargo:rustc-env=CCL_BUILT_ARCHITECTURES={}", names.join(", "));
}

/// Returns the architectures that it compiled for.
fn compile(nvcc: &Path, fatbin: &Path) -> Vec<u32> {
    let architectures = architectures(nvcc);
    let mut command = Command::new(nvcc);
    // Fused multiply-add would round differently from the host.
    command.args(["-std=c++17", "-fatbin", "-fmad=false", "-Wno-deprecated-gpu-targets"]);
    command.args(["-Xfatbin=-compress-all", "--threads=0"]);
    command.args(architectures.iter().map(|sm| format!("-gencode=arch=compute_{sm},code=sm_{sm}")));
    let newest = architectures.iter().max().expect("there is an architecture");
    command.arg(format!("-gencode=arch=compute_{newest},code=compute_{newest}"));
    command.arg("-o").arg(fatbin).arg("kernels/kernels.cu");
    let status = command.status();
    assert!(status.is_ok_and(|it| it.success()), "{} cannot compile the kernels", nvcc.display());
    architectures
}

fn variable(name: &str) -> Option<String> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn find_nvcc() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let homes = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).map(PathBuf::from);
    let homes = homes.chain(["/usr/local/cuda".into()]);
    let homes = homes.chain(cache.map(|cache| cache.join("ccl/cuda-12.9")));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(homes.map(|home| home.join("bin")));
    let found = || folders.map(|folder| folder.join("nvcc")).find(|nvcc| nvcc.exists());
    variable("NVCC").map(PathBuf::from).or_else(found)
}

fn architectures(nvcc: &Path) -> Vec<u32> {
    let Some(list) = variable("CCL_CUDA_ARCHS") else {
        return vec![local_architecture().unwrap_or(DEFAULT_ARCHITECTURE)];
    };
    if list.trim().eq_ignore_ascii_case("all") {
        let known = Command::new(nvcc).arg("--list-gpu-code").output().expect("nvcc runs");
        let known = String::from_utf8_lossy(&known.stdout);
        let is_known = |sm: &u32| known.lines().any(|line| line == format!("sm_{sm}"));
        return ALL_ARCHITECTURES.iter().copied().filter(is_known).collect();
    }
    let parse = |item: &str| {
        parse_architecture(item).unwrap_or_else(|| {
            panic!("CCL_CUDA_ARCHS has {item:?}; set it to `all`, or to numbers such as `80,90`")
        })
    };
    list.split(',').map(parse).collect()
}

/// That of the first GPU in this machine.
fn local_architecture() -> Option<u32> {
    let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
    let output = Command::new("nvidia-smi").args(query).output().ok()?;
    parse_architecture(String::from_utf8_lossy(&output.stdout).lines().next()?)
}

/// Takes `90`, `9.0` and `sm_90`.
fn parse_architecture(text: &str) -> Option<u32> {
    text.trim().to_lowercase().trim_start_matches("sm_").replace('.', "").parse().ok()
}
