//! NCCL's calls for GIN and for fabric endpoints, which ccl lacks. They are exported so that every
//! client loads.
//!
//! None reads its arguments, and the C calling convention lets a function leave them undeclared.

use crate::boundary::export;
use crate::status::Failure;

macro_rules! unsupported {
    ($($name:ident)*) => {
        export! {
            twice
            $(fn $name() {
                let remedy = "turn off the feature that needs it, or use NVIDIA's NCCL";
                Err(Failure::usage("ccl does not have this call", remedy))
            })*
        }
    };
}

unsupported! {
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGinOutboxCreateRequirement ncclGinInboxA2ACreateRequirement
}
