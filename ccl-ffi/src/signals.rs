//! NCCL names a signal by a context and an index, and ccl by one number.

use std::ffi::c_int;

use crate::status::{Failure, Result};

const SIGNALS: c_int = 1 << u8::BITS;
const DEFAULT_CONTEXTS: c_int = 8;

/// How a communicator's signals are divided among its contexts. All ranks must agree on it.
#[derive(Clone, Copy)]
pub struct SignalLayout {
    contexts: c_int,
    per_context: c_int,
}

impl SignalLayout {
    /// From `numRmaCtx` and `numRmaSig`. One that is not positive gets what the other leaves.
    pub fn new(contexts: c_int, per_context: c_int) -> Self {
        let rest = |other: c_int| (SIGNALS / other).max(1);
        match (contexts, per_context) {
            (1.., 1..) => Self { contexts, per_context },
            (1.., _) => Self { contexts, per_context: rest(contexts) },
            (_, 1..) => Self { contexts: rest(per_context), per_context },
            _ => Self::new(DEFAULT_CONTEXTS, 0),
        }
    }

    pub fn flatten(self, context: c_int, index: c_int) -> Result<u8> {
        let limits =
            [("ctx", context, self.contexts, "Ctx"), ("sigIdx", index, self.per_context, "Sig")];
        for (name, value, limit, field) in limits {
            if !(0..limit).contains(&value) {
                return Err(Failure::argument(
                    format_args!("`{name}` is {value}"),
                    format_args!("pass 0 to {}, or raise the config's numRma{field}", limit - 1),
                ));
            }
        }
        let number = i64::from(context) * i64::from(self.per_context) + i64::from(index);
        u8::try_from(number).map_err(|_| {
            Failure::argument(
                format_args!("signal {index} of context {context} is beyond ccl's {SIGNALS}"),
                format_args!("keep numRmaCtx times numRmaSig at {SIGNALS} or less"),
            )
        })
    }
}
