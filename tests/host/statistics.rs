//! Counts of calls, and of waits for peers.

use std::thread::sleep;
use std::time::{Duration, Instant};

use ccl::raw::Collective;
use ccl::{Op, Request};

use crate::SEVERAL_CHUNKS;
use crate::support::host::{placed, threads, threads_with};

const LATE: Duration = Duration::from_millis(300);

#[test]
fn every_call_is_counted_with_its_longer_buffer() {
    threads(3, |comm| {
        let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        // More than lie between two calls that are timed.
        (0..1100).for_each(|_| comm.all_reduce(&mut [1_u32, 2], Op::Sum).unwrap());
        let queued = [0; 3].map(|_| comm.start_all_reduce(vec![1_u8; SEVERAL_CHUNKS], Op::Max));
        queued.into_iter().for_each(|pending| drop(pending.wait().unwrap()));
        comm.all_gather((&[0_u16; 5], &mut [0_u16; 15])).unwrap();
        comm.all_gather((&[0_u16; 5], &mut [0_u16; 14])).unwrap_err();
        comm.group([Request::receive(&mut [0_u8; 7], previous), Request::send(&[0_u8; 7], next)])
            .unwrap();

        let statistics = comm.statistics();
        let counts = statistics.collectives().map(|(kind, it)| (kind.name(), it.calls, it.bytes));
        let sums = ("all_reduce", 1103, 1100 * 8 + 3 * SEVERAL_CHUNKS as u64);
        let expected = [sums, ("all_gather", 1, 30), ("send", 1, 7), ("receive", 1, 7)];
        assert_eq!(counts.collect::<Vec<_>>(), expected);
        assert!(statistics.collectives().all(|(_, totals)| !totals.time.is_zero()));
        assert_eq!(statistics.waits().map(|(_, it)| it).sum::<Duration>(), statistics.waited());
    });
}

#[test]
fn counts_outlast_the_cache_of_plans() {
    threads(1, |comm| {
        (1..=2000).for_each(|len| comm.all_reduce(&mut vec![0_u8; len], Op::Sum).unwrap());
        let totals = comm.statistics().of(Collective::AllReduce);
        assert_eq!((totals.calls, totals.bytes), (2000, 1000 * 2001));
    });
}

#[test]
fn a_wait_is_put_down_to_the_peer_that_is_late() {
    let hosts = if cfg!(feature = "tcp") { &["000", "012"][..] } else { &["000"] };
    for (hosts, count) in hosts.iter().zip([1, SEVERAL_CHUNKS]) {
        threads_with(3, placed(hosts, None), |comm| {
            let mut data = vec![0_u8; count];
            let mut pass_on = || match comm.rank() {
                0 => comm.send(&data, 1).unwrap(),
                1 => comm.receive(&mut data, 0).and_then(|()| comm.send(&data, 2)).unwrap(),
                _ => comm.receive(&mut data, 1).unwrap(),
            };
            // A short call has now been timed, so the next one is timed only because it waits.
            (0..5).for_each(|_| pass_on());
            comm.barrier().unwrap();
            let (start, before) = (Instant::now(), comm.statistics());
            if comm.rank() == 0 {
                sleep(LATE);
            }
            pass_on();
            let (after, passed) = (comm.statistics(), start.elapsed());
            assert!(after.waited() - before.waited() <= passed, "{after:?}");
            if let Some(peer) = comm.rank().checked_sub(1) {
                let time = |it: &ccl::Statistics| it.of(Collective::Receive).time;
                assert!(after.waited_for(peer) - before.waited_for(peer) > LATE / 4, "{after:?}");
                assert!(time(&after) - time(&before) > LATE / 4, "{after:?}");
            }
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn a_wait_counts_while_it_lasts_and_not_while_the_program_computes() {
    threads(2, |comm| {
        if comm.rank() == 1 {
            comm.receive(&mut [0_u8], 0).unwrap();
            return comm.barrier().unwrap();
        }
        let pending = comm.start((), |_| Request::barrier());
        sleep(Duration::from_millis(20));
        assert_eq!(comm.statistics().waited(), Duration::ZERO);
        std::thread::scope(|scope| {
            scope.spawn(|| pending.wait().unwrap());
            while comm.statistics().waited_for(1) < Duration::from_millis(20) {
                comm.check().unwrap();
                sleep(Duration::from_millis(5));
            }
            comm.send(&[0_u8], 1).unwrap();
        });
    });
}
