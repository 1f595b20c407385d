//! In reproducible mode, the GPU gives the host's bits.

use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{Communicator, DataType, Op};

use crate::driver::{Kind, Memory};
use crate::fixture::{GpuJob, Rank, host_communicator, sized};
use crate::support::values::Random;

/// Any bits at all, so with NaNs, infinities, subnormals and much rounding.
fn compare(rank: &Rank, host: &Communicator, call: &Call) {
    let bytes = call.len(ccl::raw::Side::Input, rank.rank, rank.size) * call.data_type.size();
    let mut random = Random::new(&[rank.rank as u64]);
    // Every other word has exponents that are close together, whatever the type.
    let word = |index: usize| match random.bits() {
        bits if index.is_multiple_of(2) => bits,
        bits => bits & 0x8387_8387_8387_8387 | 0x3C38_3C38_3C38_3C38,
    };
    let period: Vec<u64> = (0..1009).map(word).collect();
    let mut words = period.repeat(bytes.div_ceil(8 * period.len()));
    let data = &mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[..bytes];

    let memory = Memory::new(Kind::Plain, bytes);
    memory.write(0, data);
    let in_place = |start| [(call.clone(), RawBuffers::in_place(start, call, rank.rank))];
    rank.run(&in_place(memory.start)).unwrap();
    unsafe { host.run_raw(&in_place(data.as_mut_ptr())) }.unwrap();
    let found = memory.read(0, bytes);
    if found != data {
        let size = call.data_type.size();
        let mut pairs = found.chunks(size).zip(data.chunks(size)).enumerate();
        panic!(
            "{call:?}: (element, (GPU, host)) = {:02x?}",
            pairs.find(|(_, (gpu, host))| gpu != host)
        );
    }
}

/// Tries `calls` shapes for each type and operator.
fn compare_each(rank: &Rank, data_types: &[DataType], ops: &[Op], calls: usize) {
    let host = host_communicator();
    let collectives = [Collective::AllReduce, Collective::Reduce, Collective::ReduceScatter];
    let counts = [7, 5003, sized(600_011, 40_009), 333];
    let mut shapes = counts.into_iter().cycle().zip(collectives.into_iter().cycle());
    for &data_type in data_types {
        for &op in ops {
            for (count, collective) in shapes.by_ref().take(calls) {
                let call = Call::new(collective, data_type, Counts::Even(count)).with_op(op);
                compare(rank, &host, &call);
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_and_host_give_the_same_bits() {
    use DataType::*;
    for hosts in [&[0, 0, 0, 0, 0][..], &[0, 1, 0]] {
        GpuJob::new(hosts.len()).hosts(hosts).env("CCL_REPRODUCIBLE", "1").run(|rank| {
            let ops = [Op::Sum, Op::Avg, Op::Prod, Op::Max, Op::Min];
            compare_each(&rank, &[F16, BF16, F32, F64, F8E4M3, F8E5M2], &ops, sized(12, 1));
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn any_placement_over_a_plugin_gives_the_bits_of_one_host() {
    for shape in [&[2, 2][..], &[1; 4], &[3, 1]] {
        GpuJob::on_hosts(shape).over_plugin("").env("CCL_REPRODUCIBLE", "1").run(|rank| {
            compare_each(&rank, &[DataType::F32], &[Op::Sum, Op::Avg], 12);
            compare_each(&rank, &[DataType::BF16], &[Op::Avg], 12);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn more_ranks_than_a_thread_loads_at_once_give_the_same_bits() {
    use DataType::*;
    // Three sets of sources, and more peers than a warp has threads.
    let job = GpuJob::new(sized(19, 35)).env("CCL_REPRODUCIBLE", "1").env("NCCL_MAX_CTAS", "1");
    job.run(|rank| {
        let host = host_communicator();
        let kinds =
            [(BF16, Op::Avg), (F8E4M3, Op::Sum), (F64, Op::Prod), (I8, Op::Avg), (F16, Op::Min)];
        for (data_type, op) in kinds {
            for bytes in [104, 40_008] {
                let counts = Counts::Even(bytes / data_type.size());
                compare(
                    &rank,
                    &host,
                    &Call::new(Collective::AllReduce, data_type, counts).with_op(op),
                );
            }
        }
    });
}
