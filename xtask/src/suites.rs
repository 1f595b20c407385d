//! Every suite of `cargo xtask test`, in the order that they run.

use crate::suite::Suite;
use crate::{
    c_interface, cargo, compatibility, dependents, dist, features, layers, lint, network, outside,
    python,
};

pub const SUITES: &[Suite] = &[
    Suite::new("fmt", "rustfmt", lint::rustfmt),
    Suite::new("layers", "the order of crates and modules, and no import circles", layers::check),
    Suite::new("clippy", "clippy on all code and tests, with warnings denied", lint::clippy)
        .only_compiles(),
    Suite::new("doc", "rustdoc, with warnings denied", lint::rustdoc).only_compiles(),
    Suite::new("python", "ruff and mypy", lint::python),
    Suite::new("rust", "every Rust test that needs nothing special", || cargo::test(&[])),
    Suite::new(
        "containers",
        "shared memory with a tiny or read-only /dev/shm",
        crate::host::containers,
    ),
    Suite::new("huge", "counts above 2^32, in 10 GiB of memory", crate::host::huge).optional(),
    Suite::new("huge-pages", "allocated buffers, on Linux 6.1 or later", crate::host::huge_pages)
        .optional(),
    Suite::new("c", "libnccl.so.2 from C, on host memory", c_interface::on_host),
    Suite::new("emulated", "the GPU tests, on an emulated GPU", crate::gpu::test_emulated),
    Suite::new("gpu", "the GPU tests, on a real GPU", crate::gpu::test).needs_gpu(),
    Suite::new("gpu-pascal", "the same, from the code for Pascal", crate::gpu::test_as_pascal)
        .needs_gpu()
        .optional(),
    Suite::new(
        "c-emulated",
        "libnccl.so.2 from C, on an emulated GPU",
        c_interface::on_emulated_gpu,
    ),
    Suite::new("c-gpu", "libnccl.so.2 from C, on a real GPU", c_interface::on_gpu).needs_gpu(),
    Suite::new(
        "device-api",
        "kernels built with NVIDIA's headers, on ccl",
        c_interface::device_api,
    )
    .needs_gpu()
    .optional(),
    Suite::new("pytorch", "PyTorch on ccl and on NCCL", c_interface::pytorch)
        .needs_gpu()
        .optional(),
    Suite::new("jax", "JAX's collectives on ccl", c_interface::jax).needs_gpu().optional(),
    Suite::new("cupy", "CuPy's collectives on ccl", c_interface::cupy).needs_gpu().optional(),
    Suite::new("bindings", "the Python package, with the newest PyTorch", python::on_host),
    Suite::new("bindings-oldest", "the same with PyTorch 2.11", python::on_oldest_torch).optional(),
    Suite::new("bindings-gpu", "the Python package, on a real GPU", python::on_gpu).needs_gpu(),
    Suite::new("torch-upstream", "PyTorch's own tests of back ends", python::upstream).optional(),
    Suite::new("torch-kills", "DDP training through 100 random kills", python::kills).optional(),
    Suite::new("network", "jobs on hosts that are network namespaces", network::test),
    Suite::new("chaos", "60 random kills, with shrink and grow", crate::chaos::test),
    Suite::new(
        "chaos-network",
        "24 random resets, outages, cuts and freezes",
        crate::chaos::test_network,
    )
    .optional(),
    Suite::new("mpi", "jobs under Open MPI, MPICH and Intel MPI", crate::launchers::mpi),
    Suite::new("slurm", "jobs under a one-node Slurm", crate::launchers::slurm).optional(),
    Suite::new("torchrun", "jobs under torchrun", crate::launchers::torchrun).optional(),
    Suite::new("scale", "256 processes on 16 hosts", network::scale),
    Suite::new(
        "simulator",
        "100,000 simulated jobs, and set-up at 4,096 ranks",
        crate::simulator::test,
    )
    .optional(),
    Suite::new(
        "verbs",
        "the verbs transport, on Soft-RoCE in an emulated guest",
        crate::guest::test,
    ),
    Suite::new("outside", "a transport from outside the workspace", || {
        outside::test("unix-transport")
    }),
    Suite::new("no-std", "an all-reduce without the standard library", outside::no_std),
    Suite::new("tokio", "a service on tokio", || outside::test("tokio-service")),
    Suite::new("candle", "data-parallel training with candle", outside::candle),
    Suite::new("cudarc", "GPU buffers of cudarc's", outside::cudarc).optional().needs_gpu(),
    Suite::new("features", "builds with few features", features::few).only_compiles(),
    Suite::new("feature-sets", "every set of features", features::every_combination).optional(),
    Suite::new("rust-api", "the released Rust API still compiles", compatibility::rust_api)
        .only_compiles(),
    Suite::new("c-abi", "the released C headers and exports still hold", compatibility::c_abi),
    Suite::new("dependents", "cargo package, and a user's crate on its output", dependents::test)
        .only_compiles(),
    Suite::new("packages", "an archive and a wheel of the test build", dist::check::quick),
    Suite::new("dist", "the real packages, cargo install and pip install", dist::check::release)
        .optional(),
];
