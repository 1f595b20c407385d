//! A training loop that loses a rank, goes on, and takes a replacement.
//!
//!     cargo build --release --example elastic
//!     ccl run -n 4 --keep-going -- target/release/examples/elastic
//!
//! The last rank crashes at step 20. Rank 0 starts the replacement here, where a cluster's
//! scheduler normally would.

use std::process::{Child, Command};

use ccl::{Communicator, Op, Result};
use nix::sys::signal::{Signal, raise};

const STEPS: u32 = 60;
const CRASH_AT: u32 = 20;
const REPLACE_AT: u32 = 40;
const SAMPLES: usize = 120;

/// Fits a line to points on `y = 3x + 1`.
#[derive(Default)]
struct Model {
    step: u32,
    weights: [f64; 2],
}

impl Model {
    /// A failed call leaves its buffers in any state, so the weights change only after it.
    fn train(&mut self, comm: &Communicator) -> Result<()> {
        let mut gradient = [0.0; 2];
        for sample in (comm.rank()..SAMPLES).step_by(comm.size()) {
            let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
            let error = self.weights[0] * x + self.weights[1] - (3.0 * x + 1.0);
            gradient = [gradient[0] + error * x, gradient[1] + error];
        }
        comm.all_reduce(&mut gradient, Op::Sum)?;
        self.weights = [0, 1].map(|at| self.weights[at] - gradient[at] / SAMPLES as f64);
        self.step += 1;
        Ok(())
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
    let mut comm = Communicator::from_env()?;
    let (mut model, full_size, mut replacements) = (Model::default(), comm.size(), Vec::new());
    loop {
        match train(&comm, &mut model, full_size) {
            Ok(()) if model.step == STEPS => break,
            Ok(()) => {
                // The replacement joins at the job's original rendezvous, as the last rank.
                replacements.extend((comm.rank() == 0).then(|| start_newcomer(comm.size())));
                comm = comm.grow(comm.size() + 1, None).or_else(|_| comm.shrink())?;
            }
            Err(error) => {
                eprintln!("{error}");
                comm = comm.shrink()?;
            }
        }
    }
    if comm.rank() == 0 {
        println!("y = {:.3} x + {:.3}", model.weights[0], model.weights[1]);
    }
    replacements.iter_mut().for_each(|replacement| _ = replacement.wait());
    Ok(())
}

/// Trains to the end, or until it is time to grow.
fn train(comm: &Communicator, model: &mut Model, full_size: usize) -> Result<()> {
    model.catch_up(comm)?;
    if comm.rank() == 0 {
        println!("{} ranks from step {}", comm.size(), model.step);
    }
    while model.step < if comm.size() < full_size { REPLACE_AT } else { STEPS } {
        if model.step == CRASH_AT && comm.rank() + 1 == full_size {
            _ = raise(Signal::SIGKILL);
        }
        model.train(comm)?;
    }
    Ok(())
}

fn start_newcomer(rank: usize) -> Child {
    let mut command = Command::new(std::env::current_exe().expect("this program has a path"));
    command.env("CCL_RANK", rank.to_string()).env("CCL_WORLD_SIZE", (rank + 1).to_string());
    command.spawn().expect("the replacement starts")
}
