//! A transformer of one block, which predicts a text's next byte.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::ops::softmax;
use candle_nn::{Embedding, Linear, VarBuilder, embedding, linear, linear_no_bias, loss};

pub const CONTEXT: usize = 16;
const SYMBOLS: usize = 128;
const WIDTH: usize = 16;

pub struct Model {
    symbols: Embedding,
    positions: Embedding,
    attention: [Linear; 3],
    widen: Linear,
    narrow: Linear,
    head: Linear,
}

impl Model {
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        let square = |name| linear_no_bias(WIDTH, WIDTH, weights.pp(name));
        Ok(Self {
            symbols: embedding(SYMBOLS, WIDTH, weights.pp("symbols"))?,
            positions: embedding(CONTEXT, WIDTH, weights.pp("positions"))?,
            attention: [square("query")?, square("key")?, square("value")?],
            widen: linear(WIDTH, 2 * WIDTH, weights.pp("widen"))?,
            narrow: linear(2 * WIDTH, WIDTH, weights.pp("narrow"))?,
            head: linear(WIDTH, SYMBOLS, weights.pp("head"))?,
        })
    }

    /// The mean loss over `windows` of ASCII text, each of `CONTEXT + 1` bytes.
    pub fn loss(&self, windows: &[&[u8]]) -> Result<Tensor> {
        let bytes = windows.iter().flat_map(|window| window.iter().map(|&byte| u32::from(byte)));
        let bytes =
            Tensor::from_iter(bytes, &Device::Cpu)?.reshape((windows.len(), CONTEXT + 1))?;
        let (inputs, targets) = (bytes.narrow(1, 0, CONTEXT)?, bytes.narrow(1, 1, CONTEXT)?);

        let state = self.symbols.forward(&inputs)?.broadcast_add(self.positions.embeddings())?;
        let state = (&state + self.attend(&normalize(&state)?)?)?;
        let wide = self.widen.forward(&normalize(&state)?)?.gelu()?;
        let state = (&state + self.narrow.forward(&wide)?)?;
        let logits = self.head.forward(&normalize(&state)?)?;
        loss::cross_entropy(&logits.flatten_to(1)?, &targets.flatten_all()?)
    }

    fn attend(&self, state: &Tensor) -> Result<Tensor> {
        let [query, key, value] = self.attention.each_ref().map(|layer| layer.forward(state));
        let scores = (query?.matmul(&key?.t()?)? / (WIDTH as f64).sqrt())?;
        let hide_future = Tensor::tril2(CONTEXT, DType::F32, &Device::Cpu)?.log()?;
        softmax(&scores.broadcast_add(&hide_future)?, 2)?.matmul(&value?)
    }
}

fn normalize(state: &Tensor) -> Result<Tensor> {
    state.broadcast_div(&(state.sqr()?.mean_keepdim(2)? + 1e-5)?.sqrt()?)
}
