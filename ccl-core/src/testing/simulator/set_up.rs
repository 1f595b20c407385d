//! Counts the messages and rounds of a rendezvous.

use core::future::pending;
use core::time::Duration;

use super::connections::Node;
use super::invariants::Stage;
use super::job::Job;
use super::simulate;
use super::world::World;

/// What it took until every rank had the directory and had finished one all-gather.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetUpCost {
    /// The most check-ins that one root answered.
    pub check_ins: usize,
    /// The time from start to end, in one-way trips through the network.
    pub rounds: usize,
    /// The most messages that one rank sent to other ranks.
    pub messages: usize,
    /// The most bytes that one rank received, with four bytes of peer info for each rank.
    pub bytes: usize,
}

/// Lets `ranks` ranks start at once and meet at `roots` roots, on a network without faults.
///
/// # Panics
///
/// Unless there are from one to `ranks` roots.
pub fn set_up(ranks: usize, roots: usize) -> SetUpCost {
    const TRIP: Duration = Duration::from_millis(1);
    assert!((1..=ranks).contains(&roots), "{ranks} ranks cannot meet at {roots} roots");
    let mut world = World::new(0, ranks, roots);
    world.latency = TRIP;
    let world = simulate(world, |world, process| async move {
        let mut job = Job::rendezvous(&world, process).await.expect("nothing goes wrong");
        job.form().await.expect("nothing goes wrong");
        world.with(|world| {
            world.reach(process, Stage::Finished);
            world.is_over = world.record.stages.len() == ranks;
        });
        // Goodbyes are no part of set-up.
        pending().await
    });
    assert_eq!(world.record.stages.len(), ranks, "set-up hangs");
    let most = |count: fn(&Node) -> usize| world.nodes.iter().map(count).max().unwrap_or(0);
    SetUpCost {
        check_ins: world.record.check_ins.values().copied().max().unwrap_or(0),
        rounds: (world.now.as_nanos() / TRIP.as_nanos()) as usize,
        messages: most(|node| node.frames_sent),
        bytes: most(|node| node.bytes_received),
    }
}
