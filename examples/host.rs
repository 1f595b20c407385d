//! Averages gradients in host memory.
//!
//! ```text
//! cargo build --example host
//! cargo run -- run -n 4 -- target/debug/examples/host
//! ```

use ccl::{Communicator, Op};

fn main() -> ccl::Result<()> {
    let comm = Communicator::from_env()?;

    // In place: one buffer.
    let mut gradients = vec![comm.rank() as f32; 1000];
    comm.all_reduce(&mut gradients, Op::Avg)?;

    // Out of place: an input and an output.
    let mut ranks = vec![0; comm.size()];
    comm.all_gather((&[comm.rank() as u32], &mut ranks))?;

    println!("rank {} of {ranks:?}: the average is {}", comm.rank(), gradients[0]);
    Ok(())
}
