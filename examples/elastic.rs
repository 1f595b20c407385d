//! A training loop that loses a rank, goes on, and admits its replacement.
//!
//!     cargo build --release --example elastic
//!     ccl run -n 4 --restart 1 -- target/release/examples/elastic
//!
//! Rank 0 crashes at step 20, and `ccl run` starts it again, as a cluster's scheduler would.

use std::time::Duration;

use ccl::{Builder, Communicator, Op, Result};
use nix::sys::signal::{Signal, raise};

const STEPS: u32 = 100;
const CRASH_AT: u32 = 20;
const SAMPLES: usize = 120;
/// Stands for the work of a real model.
const STEP_TIME: Duration = Duration::from_millis(20);

/// Fits a line to points on `y = 3x + 1`.
#[derive(Default)]
struct Model {
    step: u32,
    weights: [f64; 2],
}

impl Model {
    /// Takes one step, and returns whether some rank knows of a process that waits to join.
    ///
    /// A failed call leaves its buffers in any state, so the weights change only after it.
    fn train(&mut self, comm: &Communicator) -> Result<bool> {
        std::thread::sleep(STEP_TIME);
        let mut sums = [0.0, 0.0, comm.waiting_ranks() as f64];
        for sample in (comm.rank()..SAMPLES).step_by(comm.size()) {
            let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
            let error = self.weights[0] * x + self.weights[1] - (3.0 * x + 1.0);
            sums[0] += error * x;
            sums[1] += error;
        }
        comm.all_reduce(&mut sums, Op::Sum)?;
        self.weights = [0, 1].map(|at| self.weights[at] - sums[at] / SAMPLES as f64);
        self.step += 1;
        Ok(sums[2] > 0.0)
    }

    /// The call that failed may have succeeded on some ranks, and a newcomer knows nothing. So all
    /// take over the state of a rank that has got furthest.
    fn catch_up(&mut self, comm: &Communicator) -> Result<()> {
        let mut steps = vec![0; comm.size()];
        comm.all_gather((&[self.step], &mut steps))?;
        let leader = (0..comm.size()).max_by_key(|rank| steps[*rank]).unwrap_or(0);
        let mut weights = self.weights;
        comm.broadcast(&mut weights, leader)?;
        *self = Self { step: steps[leader], weights };
        Ok(())
    }
}

fn main() -> Result<()> {
    // The first ranks and a replacement do the same.
    let mut comm = Builder::new().elastic().build()?;
    let (mut model, is_doomed) = (Model::default(), comm.rank() == 0);
    loop {
        comm = match train(&comm, &mut model, is_doomed) {
            Ok(Some(larger)) => larger,
            Ok(None) => break,
            Err(error) => {
                eprintln!("{error}");
                comm.shrink()?
            }
        };
    }
    if comm.rank() == 0 {
        println!("y = {:.3} x + {:.3}", model.weights[0], model.weights[1]);
    }
    Ok(())
}

/// Trains to the end, or until it has admitted a replacement to a new communicator.
fn train(comm: &Communicator, model: &mut Model, is_doomed: bool) -> Result<Option<Communicator>> {
    model.catch_up(comm)?;
    if comm.rank() == 0 {
        println!("{} ranks from step {}", comm.size(), model.step);
    }
    while model.step < STEPS {
        if is_doomed && model.step == CRASH_AT {
            _ = raise(Signal::SIGKILL);
        }
        if model.train(comm)? {
            return comm.admit().map(Some);
        }
    }
    Ok(None)
}
