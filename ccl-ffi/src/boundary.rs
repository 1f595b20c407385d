//! The C boundary: exported names, NVTX ranges, and turning errors and panics into result codes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use crate::status::{Code, Failure, Result};

/// Exports functions that return a [`Result`] as ones that return its code. Those under `twice`
/// also get NCCL's profiling name, `pncclX`.
macro_rules! export {
    (twice $($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {$(
        $crate::boundary::export_twice! {
            fn $name($($argument: $kind),*) -> $crate::status::Code {
                $crate::boundary::enter(stringify!($name), || $body)
            }
        }
    )*};
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> $crate::status::Code {
            $crate::boundary::enter(stringify!($name), || $body)
        }
    )*};
}

/// Exports functions that cannot panic as `ncclX` and `pncclX`. Neither name calls the other, as a
/// profiler may have replaced it.
macro_rules! export_twice {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty $body:block)*) => {$(
        const _: () = {
            #[allow(clippy::too_many_arguments)]
            fn body($($argument: $kind),*) -> $output $body

            #[unsafe(export_name = stringify!($name))]
            extern "C" fn first($($argument: $kind),*) -> $output {
                body($($argument),*)
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            extern "C" fn second($($argument: $kind),*) -> $output {
                body($($argument),*)
            }
        };
    )*};
}

pub(crate) use {export, export_twice};

/// Starts the log, and says whether a profiler is attached: NVTX finds one by this variable.
static IS_PROFILED: LazyLock<bool> = LazyLock::new(|| {
    crate::logger::configure();
    std::env::var_os("NVTX_INJECTION64_PATH").is_some()
});

/// Runs the call `name`.
#[inline]
pub fn enter(name: &'static str, call: impl FnOnce() -> Result<()>) -> Code {
    let result = without_panic(|| {
        let _range = IS_PROFILED.then(|| Range::open(name));
        call()
    });
    result.map_or_else(|failure| failure.report(name), |()| Code::Success)
}

/// Turns a panic into an internal error.
#[inline]
pub fn without_panic(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let text = format_args!("ccl panicked ({text}); abort the communicator and report this");
        Err(Failure::new(Code::InternalError, text))
    })
}

struct Range;

impl Range {
    #[cold]
    fn open(name: &str) -> Self {
        nvtx::range_push!("{name}");
        Self
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}
