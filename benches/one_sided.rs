//! Times a put and its answer between two threads, beside a send and its answer.
//!
//! `cargo bench --bench one_sided`. `CCL_TRANSPORT` picks the transport.

use std::thread;
use std::time::Instant;

use ccl::{Builder, Communicator, Result};

const BATCHES: usize = 21;

/// Microseconds for each of `rounds` round trips, of which rank 0 starts each.
fn time(
    comm: &Communicator,
    rounds: usize,
    mut step: impl FnMut(bool) -> Result<()>,
) -> Result<f64> {
    comm.barrier()?;
    let start = Instant::now();
    (0..2 * rounds).try_for_each(|turn| step(turn % 2 == comm.rank()))?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / rounds as f64)
}

fn run(comm: &Communicator) -> Result<()> {
    let peer = 1 - comm.rank();
    for (bytes, rounds) in [(8, 2000), (4 << 10, 1000), (256 << 10, 100), (16 << 20, 2)] {
        let (window, mut buffer) = (comm.window::<u8>(bytes)?, vec![0u8; bytes]);
        let (data, mut times) = (vec![1u8; bytes], [Vec::new(), Vec::new()]);
        for _ in 0..BATCHES {
            times[0].push(time(comm, rounds, |is_mine| match is_mine {
                true => comm.put_signal(&data, peer, &window, 0, 0),
                false => comm.wait_signal(peer, 0, 1),
            })?);
            times[1].push(time(comm, rounds, |is_mine| match is_mine {
                true => comm.send(&data, peer),
                false => comm.receive(&mut buffer, peer),
            })?);
        }
        let [put, send] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            format!("{:.2} us (best {:.2})", times[BATCHES / 2], times[0])
        });
        if comm.rank() == 0 {
            println!("{bytes:>9} bytes: put {put}, send {send}");
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let start = |builder: Builder| thread::spawn(|| run(&builder.build()?));
    let ranks: Vec<_> = Builder::local(2)?.into_iter().map(start).collect();
    ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
}
