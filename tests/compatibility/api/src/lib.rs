//! Names every public path of the release, calls every function with its released signature,
//! builds every struct and variant, and implements every trait. It is only ever type-checked.

#![allow(unused, clippy::all, non_local_definitions, unsafe_op_in_unsafe_fn)]

/// Gives an item a scope of its own, so that names may repeat.
macro_rules! item {
    ($($item:tt)*) => { const _: () = { $($item)* }; };
}

/// A function that needs no name.
macro_rules! check {
    ($($function:tt)*) => { item!(fn check $($function)*); };
}

/// A field's value, also if it is not `Copy`.
macro_rules! field {
    ($field:expr) => {
        unsafe { (&raw const $field).read() }
    };
}

/// Implements a trait for `Outside`, a new type of this crate.
macro_rules! implement {
    ($($block:tt)*) => {
        item! {
            #[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(C)]
            struct Outside(u32);
            $($block)*
        }
    };
}

const fn any<T>() -> T {
    panic!()
}

include!("ccl.rs");
include!("ccl_core.rs");

#[cfg(feature = "all")]
mod with_features {
    use super::any;

    include!("conformance.rs");
    include!("simulator.rs");
    include!("cuda.rs");
    include!("ccl_ib.rs");
    include!("ccl_net_nccl.rs");
    include!("ccl_net_tcp.rs");
    include!("ccl_shm.rs");
    include!("ccl_side_channel.rs");

    // `GpuBuffers` is implemented through a private trait, which generate.py cannot name.
    use ccl::gpu::{DeviceMemory, GpuCommunicator, Stream};
    fn gpu_buffers<D: DeviceMemory<f32>>(comm: &GpuCommunicator, stream: &Stream, new: fn() -> D) {
        comm.all_reduce(new(), ccl::Op::Sum, stream);
        comm.all_reduce((new(), new()), ccl::Op::Sum, stream);
    }
}
