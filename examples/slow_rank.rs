//! A training loop in which rank 5 is 2 ms late in each step of 20 ms. Find it with `ccl status`.
//!
//!     ccl run -n 16 -- target/release/examples/slow_rank

use std::thread::sleep;
use std::time::Duration;

use ccl::{Communicator, Op};

fn main() -> ccl::Result<()> {
    let comm = Communicator::from_env()?;
    comm.set_name("gradients");
    let mut gradients = vec![1.0_f32; 1024];
    for _ in 0..3000 {
        sleep(Duration::from_millis(if comm.rank() == 5 { 20 } else { 18 }));
        comm.all_reduce(&mut gradients, Op::Avg)?;
    }
    let statistics = comm.statistics();
    println!(
        "rank {} waited for {:.1?} of {:.1?}",
        comm.rank(),
        statistics.waited(),
        statistics.age()
    );
    Ok(())
}
