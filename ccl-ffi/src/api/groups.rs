//! The calls that open and close groups.

use crate::boundary::export;
use crate::group;
use crate::pointers::{SelfSized, Versioned};
use crate::status::Failure;

const SIMULATION_MAGIC: u32 = 0x7468_5283;

/// `ncclSimInfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Simulation {
    size: usize,
    magic: u32,
    version: u32,
    microseconds: f32,
    /// Later versions may put a field here, which must come back as it was.
    padding: u32,
}

// SAFETY: the size comes first, and the fields are numbers.
unsafe impl SelfSized for Simulation {}

export! {
    twice

    fn ncclGroupStart() {
        group::start();
        Ok(())
    }

    fn ncclGroupEnd() {
        group::end()
    }

    fn ncclGroupSimulateEnd(info: Versioned<Simulation>) {
        let time = group::simulate()?;
        let given = info.read_over(Simulation::default());
        let Some(given) = given.filter(|given| given.magic == SIMULATION_MAGIC) else {
            let problem = "`simInfo` is NULL or has not been initialised";
            return Err(Failure::argument(problem, "start from NCCL_SIM_INFO_INITIALIZER"));
        };
        if let Some(time) = time {
            info.write(Simulation { microseconds: time.as_secs_f32() * 1e6, ..given });
        }
        Ok(())
    }
}
