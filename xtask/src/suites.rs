//! Every suite of `cargo xtask test`, in the order that they run.

use crate::test::Suite;
use crate::{c_interface, cargo, lint, network};

pub const SUITES: &[Suite] = &[
    Suite::new("fmt", "rustfmt", lint::rustfmt),
    Suite::new("clippy", "clippy on all code and tests, with warnings denied", lint::clippy),
    Suite::new("doc", "rustdoc, with warnings denied", lint::rustdoc),
    Suite::new("python", "ruff and mypy", lint::python),
    Suite::new("rust", "every Rust test that needs nothing special", || cargo::test(&[])),
    Suite::new(
        "containers",
        "shared memory with a tiny or read-only /dev/shm",
        crate::host::containers,
    ),
    Suite::new("huge", "counts above 2^32, in 10 GiB of memory", crate::host::huge).optional(),
    Suite::new("c", "libnccl.so.2 from C, on host memory", c_interface::on_host),
    Suite::new("emulated", "the GPU tests, on an emulated GPU", crate::gpu::test_emulated),
    Suite::new("gpu", "the GPU tests, on a real GPU", crate::gpu::test).needs_gpu(),
    Suite::new(
        "c-emulated",
        "libnccl.so.2 from C, on an emulated GPU",
        c_interface::on_emulated_gpu,
    ),
    Suite::new("c-gpu", "libnccl.so.2 from C, on a real GPU", c_interface::on_gpu).needs_gpu(),
    Suite::new("pytorch", "PyTorch on ccl and on NCCL", c_interface::pytorch)
        .needs_gpu()
        .optional(),
    Suite::new("network", "jobs on hosts that are network namespaces", network::test),
    Suite::new("scale", "256 processes on 16 hosts", network::scale),
    Suite::new("outside", "a transport from outside the workspace", network::outside_transport),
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
];
