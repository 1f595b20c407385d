//! An all-reduce on a context, a stream and buffers that cudarc owns, ordered among cudarc's own
//! work with no wait on the host.
//!
//! ```text
//! ccl run -n 2 -- ccl-cudarc-buffers
//! ```

use ccl::gpu::Device;
use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{Builder, DataType, Op};
use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let devices = CudaContext::device_count()?.max(1) as usize;
    let context = CudaContext::new(Builder::local_rank().unwrap_or(0) % devices)?;
    let stream = context.new_stream()?;
    // SAFETY: `context` outlives the communicator, which is declared after it.
    let device = unsafe { Device::from_context(context.cu_ctx().cast())? };
    let comm = Builder::new().build_gpu(&device)?;
    let (rank, size) = (comm.rank(), comm.size());

    for count in [1, 1000, (1 << 20) + 1] {
        let times = |factor| (0..count).map(move |index| ((index % 1000 + 1) * factor) as f32);
        let input = stream.clone_htod(&times(rank + 1).collect::<Vec<_>>())?;
        let mut output = stream.alloc_zeros::<f32>(count)?;
        {
            // When these guards drop, cudarc notes that the stream has used the buffers.
            let (from, _read) = input.device_ptr(&stream);
            let (to, _written) = output.device_ptr_mut(&stream);
            let call = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(count));
            let buffers = RawBuffers { input: from as _, output: to as _ };
            // SAFETY: both buffers hold `count` floats, and cudarc frees them in stream order.
            unsafe {
                comm.enqueue_raw(&[(call.with_op(Op::Sum), buffers)], stream.cu_stream().cast())?
            };
        }
        let sums = stream.clone_dtoh(&output)?;
        stream.synchronize()?;
        comm.check()?;
        assert!(sums.into_iter().eq(times(size * (size + 1) / 2)), "wrong sums of {count} floats");
    }
    println!("rank {rank}: all sums are right");
    Ok(())
}
