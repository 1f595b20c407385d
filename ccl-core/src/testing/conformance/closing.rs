//! Checks on how links end.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::string::ToString;
use std::vec::Vec;
use std::{format, fs, io, vec};

use nix::sys::signal::{Signal, raise};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};

use super::delivery::{fill, mixed_sizes};
use super::flow::Flow;
use super::rig::{Rig, fresh_secret, names_peer};
use super::{Checked, Outcome, Suite, ensure, fail};

/// Sends and flushes `flow` with as few calls by its receiver as the transport allows.
fn flush_early(rig: &mut Rig, flow: usize) -> Checked {
    let flushed = |rig: &mut Rig| Ok(rig.push(flow).map(|_| rig.flows[flow].flushed)?);
    if rig.for_a_while(flushed)? {
        return Ok(());
    }
    rig.until("flush never says yes, though the peer receives", |rig| {
        if !rig.flows[flow].all_received() {
            rig.receive(flow)??;
        }
        flushed(rig)
    })
}

/// Expects no more messages on `flow`, and an error that names its sender and stays.
fn expect_end(rig: &mut Rig, flow: usize, event: &str) -> Checked {
    let sender = rig.flows[flow].from;
    rig.until(&format!("receive gives no error after the peer has {event}"), |rig| {
        rig.receive(flow)?
            .err()
            .map_or(Ok(false), |error| names_peer(&error, sender).map(|()| true))
    })?;
    ensure!(rig.receive(flow)?.is_err(), "a link's error must be final, but it went away");
    Ok(())
}

/// What was flushed arrives with no more calls from its sender.
pub fn flush(suite: &Suite) -> Checked {
    for (from, to, zero_copy) in [(0, 1, false), (1, 0, false), (0, 1, true)] {
        let mut rig = Rig::new(suite, 2)?;
        let limit = rig.limit()?;
        for sizes in [vec![8], vec![limit; (12 << 20) / limit + 4]] {
            rig.flows = vec![Flow::new(from, to, 0, sizes).zero_copy(zero_copy)];
            flush_early(&mut rig, 0)?;
            rig.frozen.push(from);
            rig.finish()?;
            rig.frozen.clear();
        }
    }
    Ok(())
}

/// What was flushed outlives its sender, even one that left messages unread. Then both directions
/// fail, and links to other peers go on.
pub fn close(suite: &Suite) -> Checked {
    for (from, to) in [(0, 1), (1, 0)] {
        for unread in [false, true] {
            let mut rig = Rig::new(suite, 3)?;
            let limit = rig.limit()?;
            let mut sizes = vec![8, 0];
            if unread {
                rig.establish(from, to, 0)?;
                let ignored = rig.add(Flow::new(to, from, 0, vec![8]));
                rig.until("an open link has no room", |rig| Ok(rig.send(ignored)?))?;
                rig.flows.clear();
                sizes.extend(vec![limit; (2 << 20) / limit]);
            }
            let flow = rig.add(Flow::new(from, to, 0, sizes));
            flush_early(&mut rig, flow)?;
            rig.close(from);
            rig.finish()?;
            expect_end(&mut rig, flow, "closed")?;

            rig.flows = vec![Flow::new(to, from, 0, vec![limit; (256 << 20) / limit])];
            rig.until("sending to a peer that has closed never fails", |rig| match rig.push(0) {
                Ok(_) => Ok(false),
                Err(error) => names_peer(&error, from).map(|()| true),
            })?;
            rig.flows.clear();
            rig.establish(to, 2, 0)?;
        }
    }
    Ok(())
}

/// The same for a process that is killed, and so drops nothing.
pub fn peer_death(suite: &Suite) -> Checked {
    if !suite.may_fork {
        return Err(Outcome::Skipped("it needs `Suite::with_fork`".to_string()));
    }
    // No other thread may be filling the payloads' table when this one forks.
    Flow::new(0, 1, 0, vec![1]).payload(0);
    for (victim, survivor) in [(0, 1), (1, 0)] {
        let secret = fresh_secret();
        let join = |rank: usize, pipe: UnixStream| -> Checked<Rig> {
            let mut rig = Rig::closed(suite, 2);
            rig.open(suite, rank, secret)?;
            rig.addresses[1 - rank] = swap(pipe, &rig.addresses[rank], suite).map_err(no_peer)?;
            rig.add(Flow::new(victim, survivor, 0, mixed_sizes(12, rig.limit()?)));
            rig.finish()?;
            Ok(rig)
        };
        let (near, far) = UnixStream::pair().map_err(no_peer)?;
        // SAFETY: the caller of `with_fork` vouches for the transport, and the child never returns.
        match unsafe { fork() }.map_err(|errno| no_peer(errno.into()))? {
            ForkResult::Child => {
                let _undropped = catch_unwind(AssertUnwindSafe(|| join(victim, far)));
                loop {
                    let _ = raise(Signal::SIGKILL);
                }
            }
            ForkResult::Parent { child } => {
                drop(far);
                let seen = join(survivor, near).and_then(|mut rig| expect_end(&mut rig, 0, "died"));
                let _ = waitpid(child, None);
                seen?;
            }
        }
    }
    Ok(())
}

fn no_peer(error: io::Error) -> Outcome {
    Outcome::Failed(format!("cannot start a peer in another process: {error}"))
}

fn swap(mut pipe: UnixStream, mine: &[u8], suite: &Suite) -> io::Result<Vec<u8>> {
    pipe.set_read_timeout(Some(suite.timeout))?;
    pipe.write_all(mine)?;
    pipe.shutdown(std::net::Shutdown::Write)?;
    let mut theirs = Vec::new();
    pipe.read_to_end(&mut theirs)?;
    Ok(theirs)
}

/// After `cancel`, nothing writes to a target, and no peer accepts revoked memory as a message.
pub fn cancel(suite: &Suite) -> Checked {
    for cancelling in [0, 1] {
        let mut rig = Rig::new(suite, 2)?;
        let limit = rig.limit()?;
        rig.establish(0, 1, 0)?;
        let flow = rig.add(Flow::new(0, 1, 0, vec![limit; (32 << 20) / limit]).zero_copy(true));
        if cancelling == 0 {
            fill(&mut rig, flow)?;
            rig.transport(0).cancel();
            rig.frozen.push(0);
            rig.flows[flow].reclaim();
            let mut failed = false;
            while !failed
                && rig.for_a_while(|rig| {
                    let tried = rig.receive(flow)?;
                    failed = tried.is_err();
                    Ok(tried.unwrap_or(true))
                })?
            {}
        } else {
            rig.for_a_while(|rig| Ok(rig.receive(flow)??))?;
            rig.transport(1).cancel();
            rig.frozen.push(1);
            let before = rig.flows[flow].target().to_vec();
            rig.for_a_while(|rig| Ok(rig.send(flow).is_err()))?;
            rig.close(1);
            ensure!(rig.flows[flow].target() == before, "a target was written after cancel");
        }
    }
    Ok(())
}

/// Counts this process's resources that a transport could leak.
fn resource_counts() -> Checked<[(&'static str, usize); 3]> {
    let entries = |folder| fs::read_dir(folder).map(Iterator::count);
    let count = || -> io::Result<_> {
        Ok([
            ("descriptors", entries("/proc/self/fd")?),
            ("threads", entries("/proc/self/task")?),
            ("mappings", fs::read("/proc/self/maps")?.split(|byte| *byte == b'\n').count()),
        ])
    };
    count().map_err(|error| Outcome::Skipped(format!("cannot read /proc/self: {error}")))
}

pub fn leaks(suite: &Suite) -> Checked {
    leaves_nothing(|| {
        let mut rig = Rig::new(suite, 2)?;
        rig.link(0, 1, 1)?;
        rig.link(1, 0, 2)?;
        rig.establish(0, 1, 0)?;
        rig.transport(0).arm()?;
        Ok(())
    })
}

/// Repeats `round`, which uses a pair of transports and drops them.
pub fn leaves_nothing(round: impl Fn() -> Checked) -> Checked {
    const ROUNDS: usize = 16;
    let mut leak = ("", 0);
    // Other threads allocate these too, so only growth in every attempt counts.
    for _ in 0..4 {
        let before = resource_counts()?;
        (0..ROUNDS).try_for_each(|_| round())?;
        let both = before.into_iter().zip(resource_counts()?);
        let mut growth = both.map(|((what, old), (_, new))| (what, new.saturating_sub(old)));
        match growth.find(|(_, count)| *count >= ROUNDS) {
            Some(found) => leak = found,
            None => return Ok(()),
        }
    }
    let (what, count) = leak;
    fail!("{ROUNDS} pairs of transports left {count} {what} behind when they were dropped")
}
