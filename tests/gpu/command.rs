//! `ccl bench --device cuda`.

use std::path::Path;
use std::process::Command;

use crate::fixture::{GpuJob, sized};
use crate::support::Process;

/// On another machine, the command is on the PATH.
pub fn ccl() -> &'static str {
    Some(env!("CARGO_BIN_EXE_ccl")).filter(|path| Path::new(path).exists()).unwrap_or("ccl")
}

#[test]
#[ignore = "needs a GPU"]
fn the_benchmark_checks_every_collective() {
    let _card = GpuJob::alone(0);
    for (flags, ranks, is_tcp) in
        [("--ranks 3 --memory ccl", "3", false), ("--ranks 1 -g 2 --transport tcp", "2", true)]
    {
        let size = sized("3000000", "70000");
        let mut bench = Command::new(ccl());
        bench.args("bench all --device cuda --format csv -n 1 --in-place no".split(' '));
        let csv =
            Process::run(bench.args(flags.split(' ')).args(["-b", size, "-e", size])).success();
        let rows: Vec<Vec<_>> = csv.lines().skip(1).map(|row| row.split(',').collect()).collect();
        assert_eq!(rows.len(), 13, "{csv}");
        for row in rows {
            assert_eq!([row[1], row[3], row[11]], ["cuda", ranks, "0"], "{csv}");
            assert_eq!(row[2] == "tcp", is_tcp, "{csv}");
        }
    }
}
