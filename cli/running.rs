//! The running communicators that `ccl status` and `ccl trace` look at.

use std::thread;

use ccl::{Error, ErrorKind};

/// Each may wait for a frozen rank, so several are asked at once.
const MAX_THREADS: usize = 64;

pub fn none_running(process: Option<u32>) -> Error {
    let place = process.map_or("on this host".into(), |id| format!("in process {id}"));
    Error::new(
        ErrorKind::Unavailable,
        format_args!("no rank of yours is running {place}"),
        "run this as the job's user, on the host and in the container of one of its ranks",
    )
}

/// Runs `work` on all `items` side by side.
pub fn each<T: Send, R: Send>(items: &mut [T], work: impl Fn(&mut T) -> R + Sync) -> Vec<R> {
    let (share, work) = (items.len().div_ceil(MAX_THREADS).max(1), &work);
    thread::scope(|scope| {
        let start = |part: &mut [T]| part.iter_mut().map(work).collect::<Vec<_>>();
        let threads: Vec<_> =
            items.chunks_mut(share).map(|part| scope.spawn(move || start(part))).collect();
        threads.into_iter().flat_map(|it| it.join().expect("asking does not panic")).collect()
    })
}

/// The host and the process in a rank's label.
pub fn place(label: &str) -> Option<(&str, u32)> {
    let (host, pid) = label.rsplit_once(", pid ")?;
    Some((host, pid.parse().ok()?))
}

/// As in `communicator 8ad961c4 "data parallel"`.
pub fn title(id: u32, name: &str) -> String {
    let name = if name.is_empty() { String::new() } else { format!(" \"{name}\"") };
    format!("communicator {id:08x}{name}")
}

/// Parses a number of seconds, for a flag.
pub fn seconds(text: &str) -> Result<f64, String> {
    let seconds = text.trim().parse().ok().filter(|it| (0.1..=3600.0).contains(it));
    seconds.ok_or_else(|| "pass a number of seconds from 0.1 to 3600".into())
}
