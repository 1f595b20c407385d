//! Trains a small language model on several ranks. Each takes its share of every batch, and an
//! all-reduce averages the gradients. Rank 0 then repeats the training alone, and compares.
//!
//! ```text
//! ccl run -n 4 -- ccl-candle-training
//! ```

mod model;

use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use ccl::{Communicator, Op};
use model::{CONTEXT, Model};

const TEXT: &[u8] = include_bytes!("../../../LICENSE-APACHE");
const BATCH: usize = 12;
const STEPS: usize = 60;
const LEARNING_RATE: f32 = 0.2;
/// Only the order of the sums differs between the two runs.
const TOLERANCE: f32 = 1e-3;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Trainer {
    model: Model,
    /// In the order of their names, which is the same on all ranks.
    variables: Vec<Var>,
}

impl Trainer {
    fn new() -> Result<Self> {
        let map = VarMap::new();
        let model = Model::new(&VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
        let mut named = Vec::from_iter(map.data().lock().unwrap().clone());
        named.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Self { model, variables: named.into_iter().map(|(_, variable)| variable).collect() })
    }

    fn weights(&self) -> Result<Vec<f32>> {
        flatten(self.variables.iter().map(Var::as_tensor))
    }

    fn set_weights(&self, mut weights: &[f32]) -> Result<()> {
        for variable in &self.variables {
            let own = weights.split_off(..variable.elem_count()).ok_or("too few weights")?;
            variable.set(&Tensor::from_slice(own, variable.shape(), &Device::Cpu)?)?;
        }
        Ok(())
    }

    /// Trains on share `rank` of `size` of each batch, and gives each step's loss.
    fn train(
        &self,
        (rank, size): (usize, usize),
        average: impl Fn(&mut [f32]) -> ccl::Result<()>,
    ) -> Result<Vec<f32>> {
        let window = |index: usize| &TEXT[index * 7919 % (TEXT.len() - CONTEXT)..][..=CONTEXT];
        let step = |step: usize| {
            let share = (step * BATCH..(step + 1) * BATCH).skip(rank).step_by(size);
            let loss = self.model.loss(&share.map(window).collect::<Vec<_>>())?;
            let store = loss.backward()?;

            // One call carries all gradients, and the loss behind them.
            let gradients = self.variables.iter().filter_map(|variable| store.get(variable));
            let mut values = flatten(gradients.chain([&loss]))?;
            average(&mut values)?;

            let mut weights = self.weights()?;
            weights.iter_mut().zip(&values).for_each(|(it, slope)| *it -= LEARNING_RATE * slope);
            self.set_weights(&weights)?;
            Ok(values[weights.len()])
        };
        (0..STEPS).map(step).collect()
    }
}

fn flatten<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Result<Vec<f32>> {
    let parts = tensors.map(|tensor| tensor.flatten_all()?.to_vec1::<f32>());
    Ok(parts.collect::<candle_core::Result<Vec<_>>>()?.concat())
}

fn largest_gap(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

fn main() -> Result<()> {
    let comm = Communicator::from_env()?;
    if !BATCH.is_multiple_of(comm.size()) {
        return Err(format!("use a number of ranks that divides {BATCH}").into());
    }
    // Each rank draws other random weights, and all start from rank 0's.
    let trainer = Trainer::new()?;
    let mut start = trainer.weights()?;
    comm.broadcast(&mut start, 0)?;
    trainer.set_weights(&start)?;
    let losses = trainer.train((comm.rank(), comm.size()), |it| comm.all_reduce(it, Op::Avg))?;

    let weights = trainer.weights()?;
    let mut first = weights.clone();
    comm.broadcast(&mut first, 0)?;
    assert!(first == weights, "the ranks' models have drifted apart");
    if comm.rank() == 0 {
        trainer.set_weights(&start)?;
        let alone = trainer.train((0, 1), |_| Ok(()))?;
        let gaps = [largest_gap(&losses, &alone), largest_gap(&weights, &trainer.weights()?)];
        println!("the loss fell from {:.3} to {:.3}", losses[0], losses[STEPS - 1]);
        println!("one process differs by {:.1e} in loss and {:.1e} in weights", gaps[0], gaps[1]);
        assert!(losses[STEPS - 1] < 0.8 * losses[0], "the model has not learnt");
        assert!(gaps.iter().all(|gap| *gap < TOLERANCE), "the two runs differ");
    }
    Ok(())
}
