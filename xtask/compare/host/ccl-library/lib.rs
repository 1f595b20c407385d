//! The calls of `library.h`, for ccl.

use std::ffi::c_int;
use std::slice;
use std::sync::OnceLock;

use ccl::{Communicator, Op, Request, Result};

static COMM: OnceLock<Communicator> = OnceLock::new();

fn or_exit<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("timer: {error}");
        std::process::exit(1)
    })
}

fn comm() -> &'static Communicator {
    COMM.get_or_init(|| or_exit(Communicator::from_env()))
}

#[unsafe(no_mangle)]
extern "C" fn library_start(rank: &mut c_int, ranks: &mut c_int) {
    (*rank, *ranks) = (comm().rank() as c_int, comm().size() as c_int);
}

#[unsafe(no_mangle)]
extern "C" fn library_finish() {
    library_barrier();
}

#[unsafe(no_mangle)]
extern "C" fn library_allocate(floats: usize) -> *mut f32 {
    Box::leak(Box::new(or_exit(comm().allocate::<f32>(floats)))).as_mut_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn library_barrier() {
    or_exit(comm().barrier());
}

/// Exports calls, each with whether its input and its output have a block for every rank.
macro_rules! calls {
    ($($name:ident($in_per_rank:literal, $out_per_rank:literal) $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(input: *mut f32, output: *mut f32, n: usize) {
            let comm = comm();
            let len = |is_per_rank| if is_per_rank { n * comm.size() } else { n };
            // SAFETY: the timer passes two separate buffers, each as long as the call needs.
            let (input, output) = unsafe {
                (
                    slice::from_raw_parts_mut(input, len($in_per_rank)),
                    slice::from_raw_parts_mut(output, len($out_per_rank)),
                )
            };
            let call: fn(&Communicator, &mut [f32], &mut [f32]) -> Result<()> = $call;
            or_exit(call(comm, input, output));
        }
    )*};
}

calls! {
    library_all_reduce(false, false) |comm, from, to| comm.all_reduce((&*from, to), Op::Sum);
    library_all_gather(false, true) |comm, from, to| comm.all_gather((&*from, to));
    library_reduce_scatter(true, false) |comm, from, to| comm.reduce_scatter((&*from, to), Op::Sum);
    library_alltoall(true, true) |comm, from, to| comm.all_to_all((&*from, to));
    library_broadcast(false, false) |comm, from, to| {
        comm.broadcast(if comm.rank() == 0 { from } else { to }, 0)
    };
    library_sendrecv(false, false) |comm, from, to| {
        let next = if comm.rank() + 1 == comm.size() { 0 } else { comm.rank() + 1 };
        let before = comm.rank().checked_sub(1).unwrap_or(comm.size() - 1);
        comm.group([Request::send(from, next), Request::receive(to, before)])
    };
}
