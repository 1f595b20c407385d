//! Catches a transport that raises SIGPIPE. Rust programs ignore it, but it kills most others.

use std::vec;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::flow::Flow;
use super::rig::Rig;
use super::{Checked, Suite, ensure};

/// Runs `check` with the signal blocked, so that it stays pending even where it is ignored.
pub fn without_sigpipe(check: impl FnOnce() -> Checked) -> Checked {
    let signal = SigSet::from(Signal::SIGPIPE);
    let earlier = signal.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let outcome = check();
    let pending = SignalFd::with_flags(&signal, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC);
    let was_raised = pending.is_ok_and(|pending| matches!(pending.read_signal(), Ok(Some(_))));
    let _ = earlier.and_then(|mask| mask.thread_set_mask());
    ensure!(
        !was_raised,
        "the transport raised SIGPIPE, which kills a C program whose peer has gone; send with \
         MSG_NOSIGNAL"
    );
    outcome
}

/// Writes to a peer that has closed, at each stage of a link, before `progress` could notice that.
/// Any error will do: [`without_sigpipe`] is the judge.
pub fn broken_pipe(suite: &Suite) -> Checked {
    for (from, to) in [(0, 1), (1, 0)] {
        for stage in 0..3 {
            let mut rig = Rig::new(suite, 2)?;
            let limit = rig.limit()?;
            match stage {
                0 => {}
                1 => _ = rig.link(from, to, 0)?,
                _ => rig.establish(from, to, 0)?,
            }
            rig.close(to);
            // A TCP socket takes the first write, and raises the signal at a later one.
            let flow = rig.add(Flow::new(from, to, 0, vec![8, 8, 8, limit, limit]));
            let _ = rig.for_a_while(|rig| Ok(rig.push(flow).is_err()));
            let _ = rig.transport(from).progress();
        }
    }
    Ok(())
}
