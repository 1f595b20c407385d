//! Averages gradients on GPUs.
//!
//! ```text
//! cargo build --features gpu --example gpu
//! cargo run -- run -n 2 -- target/debug/examples/gpu
//! ```

use ccl::gpu::{self, Device, GpuBuffer, Stream};
use ccl::{Builder, Op};

fn main() -> ccl::Result<()> {
    let device = Device::new(Builder::local_rank().unwrap_or(0) % gpu::device_count()?)?;
    let comm = Builder::from_env()?.build_gpu(&device)?;
    let stream = Stream::new(&device)?;

    let gradients = GpuBuffer::from_slice(&device, &vec![comm.rank() as f32; 1000])?;
    // The call returns at once, and holds the buffer until the stream has got past it.
    let pending = comm.all_reduce(gradients, Op::Avg, &stream)?;
    let gradients = pending.wait()?;

    println!("rank {}: the average is {}", comm.rank(), gradients.to_vec()?[0]);
    Ok(())
}
