//! `cargo xtask compare`: times ccl and its peers side by side.

mod gpu;
mod host;
mod mpi;
mod nccl_timer;
mod plot;
mod results;
mod shapes;
mod timer;
mod wire;

use anyhow::Result;
pub use mpi::Mpi;

#[derive(clap::Subcommand)]
pub enum Comparison {
    /// Host buffers, against Open MPI, MPICH and Intel MPI
    Host(host::Args),
    /// PyTorch's CPU tensors, against Gloo
    Gloo(crate::python::Args),
    /// GPU buffers, against NCCL
    Gpu(gpu::Args),
    /// GPU buffers, against NCCL, for many ranks, groups, every operator and forced settings
    Shapes(shapes::Args),
    /// GPU buffers across hosts, against NCCL, on a stand-in for RDMA cards
    Wire(wire::Args),
}

pub fn run(comparison: &Comparison) -> Result<()> {
    match comparison {
        Comparison::Host(args) => host::run(args),
        Comparison::Gloo(args) => crate::python::compare(args),
        Comparison::Gpu(args) => gpu::run(args),
        Comparison::Shapes(args) => shapes::run(args),
        Comparison::Wire(args) => wire::run(args),
    }
}
