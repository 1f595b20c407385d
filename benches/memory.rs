//! Measures resident shared memory while one job of processes runs every collective in turn.
//!
//! `cargo bench --bench memory -- [RANKS [BYTES:CALLS...]]`. `BYTES` is what a rank has for each
//! other rank. Memory is read after each series, and includes what earlier ones have left.

use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, fs};

use ccl::{Communicator, Op, Request, Result};

/// For the mean over ranks. The root of a gather also maps what all others have in flight.
const LIMIT_MIB: f64 = 16.0;

type Call = fn(&Communicator, &[u8], &mut [u8], usize) -> Result<()>;

/// Each takes buffers with a block for every rank, and the length of a block.
const CALLS: [(&str, Call); 9] = [
    ("all_reduce", |comm, from, to, _| comm.all_reduce((from, to), Op::Sum)),
    ("all_to_all", |comm, from, to, _| comm.all_to_all((from, to))),
    ("all_gather", |comm, from, to, len| comm.all_gather((&from[..len], to))),
    ("reduce_scatter", |comm, from, to, len| comm.reduce_scatter((from, &mut to[..len]), Op::Sum)),
    ("broadcast", |comm, _, to, _| comm.broadcast(to, 0)),
    ("reduce", |comm, from, to, _| comm.reduce((from, to), Op::Sum, 0)),
    ("gather", |comm, from, to, len| comm.gather((&from[..len], to), 0)),
    ("scatter", |comm, from, to, len| comm.scatter((from, &mut to[..len]), 0)),
    ("send to all", |comm, from, to, len| {
        let sends = from.chunks(len).enumerate().map(|(peer, it)| Request::send(it, peer));
        let receives = to.chunks_mut(len).enumerate().map(|(peer, it)| Request::receive(it, peer));
        comm.group(sends.chain(receives))
    }),
];

/// This process's share of the shared pages that it maps. The shares add up to the job's total.
fn shared_mib() -> f64 {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").expect("/proc is mounted");
    let line = rollup.lines().find_map(|line| line.strip_prefix("Pss_Shmem:"));
    let kib = line.and_then(|it| it.trim_end_matches("kB").trim().parse::<f64>().ok());
    kib.expect("Linux reports Pss_Shmem from 5.3") / 1024.0
}

/// Returns whether the job has stayed within the limit.
fn run(series: &[(usize, u32)]) -> Result<bool> {
    let comm = Communicator::from_env()?;
    let (ranks, mut is_within) = (comm.size(), true);
    if comm.rank() == 0 {
        println!("call               bytes  calls   ms a call   total MiB   MiB a rank   at most");
    }
    for &(bytes, calls) in series {
        let (from, mut to) = (vec![1; bytes * ranks], vec![2; bytes * ranks]);
        for (name, call) in CALLS {
            call(&comm, &from, &mut to, bytes)?;
            comm.barrier()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| call(&comm, &from, &mut to, bytes))?;
            comm.barrier()?;
            let millis = start.elapsed().as_secs_f64() * 1e3 / f64::from(calls);
            let [mut total, mut most] = [[shared_mib()]; 2];
            comm.all_reduce(&mut total[..], Op::Sum)?;
            comm.all_reduce(&mut most[..], Op::Max)?;
            let ([total], [most]) = (total, most);
            let mean = total / ranks as f64;
            is_within &= mean < LIMIT_MIB;
            if comm.rank() == 0 {
                println!(
                    "{name:<15}{bytes:>9}{calls:>7}{millis:>12.3}{total:>12.1}{mean:>13.2}{most:>10.2}"
                );
            }
        }
    }
    Ok(is_within || comm.rank() != 0)
}

fn main() -> Result<ExitCode> {
    let mut words: Vec<_> = env::args().skip(1).filter(|word| word != "--bench").collect();
    let defaults = ["64", "4096:250", "262144:3"].map(String::from);
    if words.len() < 2 {
        words.extend_from_slice(&defaults[words.len()..]);
    }
    let parse = |word: &String| {
        let (bytes, calls) = word.split_once(':')?;
        Some((bytes.parse().ok()?, calls.parse().ok()?)).filter(|it| it.0 > 0 && it.1 > 0)
    };
    let Some(series) = words[1..].iter().map(parse).collect::<Option<Vec<_>>>() else {
        eprintln!("give the ranks and then BYTES:CALLS, as in `64 4096:250`");
        return Ok(ExitCode::FAILURE);
    };
    let succeeded = if env::var_os("CCL_RANK").is_some() {
        let is_within = run(&series)?;
        if !is_within {
            eprintln!("the job has had {LIMIT_MIB} MiB a rank or more");
        }
        is_within
    } else {
        let mut launch = Command::new(env!("CARGO_BIN_EXE_ccl"));
        launch.args(["run", "-n", &words[0]]).arg(env::current_exe().expect("/proc is mounted"));
        launch.args(&words).status().expect("the launcher starts").success()
    };
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
