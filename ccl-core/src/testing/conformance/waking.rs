//! Checks on `arm`: a rank that sleeps is woken when it could go on, and only then.

use std::os::fd::{BorrowedFd, RawFd};
use std::string::ToString;
use std::time::{Duration, Instant};
use std::vec;
use std::vec::Vec;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::delivery::mixed_sizes;
use super::flow::Flow;
use super::rig::Rig;
use super::{Checked, Outcome, Suite, ensure, fail};

fn arm(rig: &mut Rig, rank: usize) -> Checked<RawFd> {
    let none = || Outcome::Skipped("arm gives no descriptor, so waiting ranks poll".to_string());
    rig.transport(rank).arm()?.ok_or_else(none)
}

/// Waits until some of `descriptors` are readable, and says which.
fn readable(descriptors: &[RawFd], limit: Duration) -> Checked<Vec<bool>> {
    // SAFETY: the descriptors are those of transports that outlive this call.
    let watch = |&fd| PollFd::new(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::POLLIN);
    let mut watched: Vec<_> = descriptors.iter().map(watch).collect();
    loop {
        match poll(&mut watched, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)) {
            Ok(_) => return Ok(watched.iter().map(|fd| fd.any() == Some(true)).collect()),
            Err(Errno::EINTR) => {}
            Err(error) => fail!("cannot poll the descriptor from arm: {error}"),
        }
    }
}

/// Finishes all flows as executors would: a rank that is stuck arms, retries, and then makes no
/// call until its descriptor is readable. One that is done makes no more calls at all.
fn finish_asleep(rig: &mut Rig, order: &[usize]) -> Checked {
    let descriptors = order.iter().map(|&rank| arm(rig, rank)).collect::<Checked<Vec<_>>>()?;
    let mut sleepers: Vec<_> = order.iter().copied().zip(descriptors).collect();
    let mut awake = vec![true; sleepers.len()];
    let mut deadline = Instant::now() + rig.timeout;
    loop {
        for (&(rank, descriptor), _) in sleepers.iter().zip(&awake).filter(|(_, awake)| **awake) {
            loop {
                let moved = rig.work(rank)?;
                ensure!(arm(rig, rank)? == descriptor, "arm gave another descriptor than before");
                let retry_moved = rig.work(rank)?;
                if moved || retry_moved {
                    deadline = Instant::now() + rig.timeout;
                }
                if !retry_moved {
                    break;
                }
            }
        }
        sleepers.retain(|&(rank, _)| rig.awaited(rank).is_some());
        if sleepers.is_empty() {
            return Ok(());
        }
        let descriptors: Vec<_> = sleepers.iter().map(|&(_, descriptor)| descriptor).collect();
        awake = readable(&descriptors, rig.timeout)?;
        ensure!(awake.contains(&true), "no descriptor became readable: {}", rig.all_awaited());
        ensure!(Instant::now() < deadline, "ranks wake, but nothing moves: {}", rig.all_awaited());
    }
}

pub fn wake_ups(suite: &Suite) -> Checked {
    for (from, to) in [(0, 1), (1, 0)] {
        for (order, zero_copy) in [([from, to], false), ([to, from], false), ([from, to], true)] {
            let mut rig = Rig::new(suite, 2)?;
            let limit = rig.limit()?;
            // On a new link, on an open one, and with enough data to run out of room.
            let flood = vec![limit; (12 << 20) / limit + 4];
            for sizes in [vec![8], vec![0], mixed_sizes(50, limit), flood] {
                rig.flows = vec![Flow::new(from, to, 0, sizes).zero_copy(zero_copy)];
                finish_asleep(&mut rig, &order)?;
            }
            let flow = rig.add(Flow::new(from, to, 0, vec![8]));
            let descriptor = arm(&mut rig, to)?;
            rig.work(to)?;
            rig.close(from);
            ensure!(
                readable(&[descriptor], rig.timeout)?[0],
                "a rank that waits for a message is not woken when its peer closes"
            );
            rig.until("receive gives no error after the peer has closed", |rig| {
                Ok(rig.receive(flow)?.is_err())
            })?;
        }
    }
    Ok(())
}

/// A rank that waits for a silent peer can sleep.
pub fn idle_sleep(suite: &Suite) -> Checked {
    let mut rig = Rig::new(suite, 2)?;
    arm(&mut rig, 0)?;
    rig.establish(0, 1, 0)?;
    rig.add(Flow::new(1, 0, 0, vec![8]));
    rig.until("the descriptor stays readable with nothing to do; arm must clear it", |rig| {
        let descriptor = arm(rig, 0)?;
        rig.work(0)?;
        Ok(!readable(&[descriptor], Duration::from_millis(5))?[0])
    })
}
