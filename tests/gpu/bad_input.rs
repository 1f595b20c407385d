//! A refused call writes nothing, and leaves the communicator usable.

use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{DataType, ErrorKind};

use crate::driver::Kind;
use crate::fixture::{Batch, GpuJob};

#[test]
#[ignore = "needs a GPU"]
fn bad_calls_are_refused_and_lose_nothing() {
    GpuJob::new(2).run(|rank| {
        let batch = Batch::new(&[rank.all_reduce(1, 4096)], rank.rank, Kind::Plain);
        let (good, buffers) = batch.groups()[0][0].clone();
        let RawBuffers { input, output } = buffers;
        let floats = |collective, count| Call::new(collective, DataType::F32, Counts::Even(count));
        let mut pageable = vec![0_f32; 1024];
        let bad = [
            (floats(Collective::Broadcast, 8).with_root(2), buffers, "root"),
            (floats(Collective::Send, 8).with_root(2), buffers, "2"),
            (floats(Collective::AllReduce, usize::MAX / 2), buffers, ""),
            (floats(Collective::AllReduce, 1 << 28), RawBuffers { input: output, output }, ""),
            (good.clone(), RawBuffers { input: output.wrapping_add(4), output }, "overlap"),
            (good.clone(), RawBuffers { input: input.wrapping_add(1), output }, "aligned"),
            (good.clone(), RawBuffers { input: std::ptr::null(), output }, "null"),
            (good.clone(), RawBuffers { input, output: pageable.as_mut_ptr().cast() }, "output"),
        ];
        // One rank alone makes the mistakes, so a call that took a number would show.
        for (call, bad_buffers, word) in bad.into_iter().filter(|_| rank.rank == 0) {
            let error =
                rank.enqueue(&[(good.clone(), buffers), (call.clone(), bad_buffers)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{call:?}: {error}");
            assert!(error.to_string().contains(word), "{error}");
        }
        rank.finish().unwrap();
        assert!(batch.is_untouched());
        batch.run(&rank);
    });
}
