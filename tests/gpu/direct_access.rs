//! Which buffers peers read and write directly. Results alone would not show it: staging gives the
//! same.

use ccl::raw::Collective;

use crate::driver::Kind;
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::support::reference::Case;

/// How many collectives read and wrote directly, and how many receives read directly.
fn count_direct(rank: &Rank, batch: &Batch) -> [u32; 3] {
    let before = rank.comm.direct_access().unwrap();
    batch.load();
    batch.run(rank);
    let after = rank.comm.direct_access().unwrap();
    [after.reads - before.reads, after.writes - before.writes, after.receives - before.receives]
}

/// A large all-reduce, and a large message from each rank to the next.
fn calls(rank: &Rank, kind: Kind) -> Batch {
    let sum = rank.all_reduce(1, sized(16 << 20, 1 << 20));
    let message = Case { collective: Collective::Send, root: 1, ..sum.clone() };
    Batch::new(&[sum, message], rank.rank, kind)
}

#[test]
#[ignore = "needs a GPU"]
fn each_kind_of_memory_gets_the_access_that_the_manual_promises() {
    GpuJob::new(3).on_one_gpu().run(|rank| {
        for (kind, expected) in [
            (Kind::Shareable, [1, 1, 1]),
            (Kind::Expandable, [1, 0, 1]),
            (Kind::Plain, [0; 3]),
            (Kind::Unshareable, [0; 3]),
            (Kind::Pinned, [0; 3]),
        ] {
            let batch = calls(&rank, kind);
            // Peers map a buffer in the background, after the first call that uses it.
            rank.repeat_until(&format!("{kind:?} never got {expected:?}"), || {
                count_direct(&rank, &batch) == expected
            });
            assert_eq!(count_direct(&rank, &batch), expected, "{kind:?}");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn registered_memory_is_accessed_directly_until_one_rank_deregisters() {
    GpuJob::new(3).on_one_gpu().run(|rank| {
        let batch = calls(&rank, Kind::Plain);
        let registration = unsafe { rank.comm.register(batch.memory.start, batch.memory.bytes) };
        let mut registration = Some(registration.unwrap());
        rank.repeat_until("registering had no effect", || count_direct(&rank, &batch) == [1; 3]);
        registration.take_if(|_| rank.rank == 0);
        // Rank 0 sends to rank 1.
        assert_eq!(count_direct(&rank, &batch), [0, 0, u32::from(rank.rank != 1)]);
        drop(registration);
        rank.barrier();
    });
}
