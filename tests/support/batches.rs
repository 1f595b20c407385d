//! Reduces one row at every position in batches of many sizes, and compares the bits.

use ccl::{Communicator, Settings};
use ccl_core::{Call, Collective, Counts, DataType, Op, RawBuffers, Scalar, Side};

use super::values::Random;

pub type Variables = &'static [(&'static str, &'static str)];

/// What vLLM sets for batch invariance. torchtitan follows it.
pub const VLLM: Variables = &[
    ("NCCL_ALGO", "ring,tree;allreduce:tree"),
    ("NCCL_PROTO", "Simple"),
    ("NCCL_MIN_NCHANNELS", "1"),
    ("NCCL_MAX_NCHANNELS", "1"),
    ("NCCL_NTHREADS", "1"),
    ("NCCL_SOCKET_NTHREADS", "1"),
    ("NCCL_COLLNET_ENABLE", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_P2P_NET_DISABLE", "1"),
];
/// What SGLang sets. It may also fix the channels, at any number.
pub const SGLANG: Variables = &[("NCCL_ALGO", "allreduce:tree")];

pub const REDUCTIONS: [Collective; 3] =
    [Collective::AllReduce, Collective::Reduce, Collective::ReduceScatter];
pub const FLOATS: [DataType; 6] = {
    use DataType::*;
    [F32, BF16, F16, F64, F8E4M3, F8E5M2]
};

/// Rows of an odd length start at every alignment.
const ROW: usize = 67;

/// Takes the settings that choose algorithms from `variables`.
pub fn choose(variables: Variables, settings: &mut Settings) {
    let lookup = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
    let chosen = Settings::from_lookup(lookup).unwrap();
    (settings.algorithms, settings.protocols) = (chosen.algorithms, chosen.protocols);
    settings.max_ctas = chosen.max_ctas.or(settings.max_ctas);
}

/// A sum, an average, and a sum that is pre-multiplied by a scalar with an odd mantissa.
pub fn sums(data_type: DataType) -> [Op; 3] {
    let bytes = &[0x3D; 8][..data_type.size()];
    let bytes = if data_type == DataType::F64 { &0.3_f64.to_le_bytes() } else { bytes };
    [Op::Sum, Op::Avg, Op::PreMulSum(Scalar::from_bytes(data_type, bytes).unwrap())]
}

/// One rank's calls, with all their buffers in one piece of memory.
pub struct Batches {
    pub words: Vec<u64>,
    /// Each with the offsets of its input and its output.
    calls: Vec<(Call, usize, usize)>,
    rank: usize,
    ranks: usize,
}

impl Batches {
    /// A call for each of `sizes`, which are bytes in a segment. Every other one is in place.
    pub fn new(
        (rank, ranks): (usize, usize),
        (collective, data_type, op): (Collective, DataType, Op),
        sizes: &[usize],
    ) -> Self {
        let (row, mut bytes, mut calls) = (row(rank, data_type), Vec::new(), Vec::new());
        for (index, size) in sizes.iter().enumerate() {
            let rows = size.div_ceil(row.len());
            let call = Call::new(collective, data_type, Counts::Even(rows * ROW)).with_op(op);
            let call = if collective.is_rooted() { call.with_root(ranks / 2) } else { call };
            let (input, segments) = (bytes.len(), call.len(Side::Input, rank, ranks) / ROW / rows);
            bytes.extend(row.repeat(rows * segments));
            let output = match index % 2 {
                0 => bytes.len(),
                _ if segments > 1 => input + rank * rows * row.len(),
                _ => input,
            };
            bytes.resize(bytes.len().max(output + rows * row.len()).next_multiple_of(16), 0);
            calls.push((call, input, output));
        }
        Self {
            words: bytes.chunks_exact(8).map(bytemuck::pod_read_unaligned).collect(),
            calls,
            rank,
            ranks,
        }
    }

    /// The calls, for a copy of `words` at `base`.
    pub fn calls(&self, base: *mut u8) -> Vec<(Call, RawBuffers)> {
        let at = |offset: &usize| base.wrapping_add(*offset);
        let buffers = |input, output| RawBuffers { input: at(input), output: at(output) };
        self.calls.iter().map(|(call, from, to)| (call.clone(), buffers(from, to))).collect()
    }

    /// The different results that the row has in `memory`. A rank without an output has none.
    pub fn results(&self, memory: &[u8]) -> Vec<Vec<u8>> {
        let mut results: Vec<Vec<u8>> = Vec::new();
        for (call, _, output) in &self.calls {
            let size = call.data_type.size();
            let bytes = call.len(Side::Output, self.rank, self.ranks) * size;
            for row in memory[*output..][..bytes].chunks(ROW * size) {
                if !results.iter().any(|known| known == row) {
                    assert!(row.iter().any(|byte| *byte != 0), "{call:?} left a row unwritten");
                    results.push(row.to_vec());
                }
            }
        }
        results
    }
}

/// Finite values whose sums round, so that their order shows.
fn row(rank: usize, data_type: DataType) -> Vec<u8> {
    let mut random = Random::new(&[rank as u64]);
    // The sign, and all below the exponent's high bits.
    let (free, fixed) = match data_type {
        DataType::F64 => (0x803F_FFFF_FFFF_FFFF, 0x3FC0_0000_0000_0000),
        DataType::F32 => (0x81FF_FFFF, 0x3E00_0000),
        DataType::BF16 => (0x81FF, 0x3E00),
        DataType::F16 => (0x8FFF, 0x3000),
        _ => (0x8F, 0x30),
    };
    let value = |_| (random.bits() & free | fixed).to_le_bytes()[..data_type.size()].to_vec();
    (0..ROW).flat_map(value).collect()
}

/// How many different results the row has on host memory, in lone calls and in a group.
pub fn results_on_host(comm: &Communicator, kind: (Collective, DataType, Op)) -> usize {
    const SIZES: [usize; 4] = [1, 5000, 40_000, 150_000];
    let batches = Batches::new((comm.rank(), comm.size()), kind, &SIZES);
    let mut results = Vec::new();
    for group in [1, SIZES.len()] {
        let mut words = batches.words.clone();
        for calls in batches.calls(words.as_mut_ptr().cast()).chunks(group) {
            // SAFETY: all buffers lie in `words`, which outlives the call.
            unsafe { comm.run_raw(calls) }.unwrap();
        }
        results.extend(batches.results(bytemuck::cast_slice(&words)));
    }
    results.sort();
    results.dedup();
    results.len()
}

/// Asserts that sums of each of `data_types` have one result.
#[track_caller]
pub fn assert_invariant(comm: &Communicator, collectives: &[Collective], data_types: &[DataType]) {
    for &collective in collectives {
        for (index, &data_type) in data_types.iter().enumerate() {
            // Each operator meets a wide type and a narrow one.
            let kind = (collective, data_type, sums(data_type)[(index + collective as usize) % 3]);
            let results = results_on_host(comm, kind);
            assert!(results <= 1, "{kind:?} has {results} results on {} ranks", comm.size());
        }
    }
}
