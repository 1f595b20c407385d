//! A rank that is late in every step, as `ccl status` and `ccl trace` show it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Job, Process, Ranks};
use crate::{eventually, join, sum};

const NAME: &str = "a \"name\" \\ with\n</script>\u{1b}[2J é";
const LATE_RANK: usize = 3;

fn train(rank: usize) {
    let comm = join();
    comm.set_name(NAME);
    sum(&comm, 64).unwrap();
    println!("ready");
    loop {
        sleep(Duration::from_millis(if rank == LATE_RANK { 60 } else { 10 }));
        sum(&comm, 64).unwrap();
    }
}

/// `ccl` with the given words, for the communicator of `job`.
fn ccl(job: &mut Job, words: &str) -> Command {
    job[0].wait_for("ready");
    let mut command = Command::new(env!("CARGO_BIN_EXE_ccl"));
    command.args(words.split(' ')).arg(job[0].id().to_string());
    command
}

#[test]
fn status_names_the_late_rank_and_not_its_neighbours() {
    for (algorithm, transport) in [("ring", "shm"), ("tree", "tcp")] {
        let ranks = Ranks::new(7).env("CCL_ALGO", algorithm).env("CCL_TRANSPORT", transport);
        ranks.supervise(train, |job| {
            let mut watch = Process::start(&mut ccl(job, "status --watch --format json"));
            // The first report may cover the ranks' start.
            let line = eventually(|| {
                watch
                    .stdout()
                    .split_inclusive('\n')
                    .nth(1)
                    .filter(|it| it.ends_with('\n'))
                    .map(String::from)
            });
            watch.signal(Signal::SIGKILL);
            let communicator = &line.parse::<Value>().unwrap()["communicators"][0];
            assert_eq!(communicator["name"], NAME);
            assert_eq!(communicator["slowest"]["rank"], LATE_RANK, "{line}");
            let share = communicator["slowest"]["share_lost"].as_f64().unwrap();
            assert!(share > 0.1 && share <= 1.0, "{line}");
            let rank = &communicator["ranks"][5];
            assert_eq!(rank["pid"], job[5].id());
            assert!(rank["statistics"]["collectives"]["all_reduce"]["calls"].as_u64() > Some(1));
        });
    }
}

#[test]
fn reports_keep_a_name_as_text_and_replace_their_file() {
    Ranks::new(4).supervise(train, |job| {
        let text = Process::run(&mut ccl(job, "status")).success();
        let slowest = format!("pid {}) is the slowest: the others lost", job[LATE_RANK].id());
        assert!(
            text.contains(&slowest) && text.contains("with?</script>?[2J é\", 4 ranks"),
            "{text}"
        );

        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("ccl.prom");
        let mut export = ccl(job, "status --format prometheus --interval 0.1");
        Process::run(export.arg("--output").arg(&file)).success();
        let (metrics, first) = (fs::read_to_string(&file).unwrap(), fs::File::open(&file).unwrap());
        for part in [
            r#"name="a \"name\" \\ with\n</script>?[2J é"} 1"#,
            "# TYPE ccl_calls_total counter\nccl_calls_total{communicator=\"",
            "rank=\"2\",collective=\"all_reduce\"} ",
            "peer=\"3\"} ",
        ] {
            assert!(metrics.contains(part), "{part}: {metrics}");
        }
        // A job that has ended leaves no figures behind.
        job[0].signal(Signal::SIGKILL);
        job[0].wait();
        Process::run(&mut export).success();
        assert_eq!(fs::read_to_string(&file).unwrap(), "");
        assert_ne!(fs::metadata(&file).unwrap().ino(), first.metadata().unwrap().ino());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    });
}

/// Traces `job` for a second, and returns the events and what the command printed as warnings.
fn trace(job: &mut Job, flags: &str) -> (Vec<Value>, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = ccl(job, &format!("trace --seconds 1{flags}"));
    let exit = Process::run(command.arg("--output").arg(file.path()));
    assert!(exit.status.success(), "{}", exit.stderr);
    let trace: Value = fs::read_to_string(file.path()).unwrap().parse().unwrap();
    (trace["traceEvents"].as_array().unwrap().clone(), exit.stderr)
}

fn named<'a>(events: &'a [Value], name: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["name"] == name)
}

/// No rank can end an all-reduce before all have started it.
fn assert_aligned(events: &[Value], slack_microseconds: f64) {
    let mut calls = BTreeMap::<_, Vec<_>>::new();
    for call in named(events, "all_reduce") {
        let [start, length] = ["ts", "dur"].map(|field| call[field].as_f64().unwrap());
        calls.entry(call["args"]["number"].as_u64()).or_default().push((start, start + length));
    }
    // The first call may have started before some ranks recorded.
    let whole: Vec<_> = calls.values().skip(1).filter(|ranks| ranks.len() == 4).collect();
    assert!(whole.len() > 1, "{calls:?}");
    for ranks in &whole[..whole.len() - 1] {
        let last_start = ranks.iter().map(|(start, _)| *start).fold(0.0, f64::max);
        assert!(ranks.iter().all(|(_, end)| end + slack_microseconds >= last_start), "{ranks:?}");
    }
}

#[test]
fn a_trace_has_a_track_for_each_rank_and_says_what_it_lacks() {
    Ranks::new(4).supervise(train, |job| {
        let (events, warnings) = trace(job, "");
        assert_eq!(warnings, "");
        assert_aligned(&events, 0.0);
        let names = |what| named(&events, what).map(|it| it["args"]["name"].as_str().unwrap());
        assert!(names("process_name").next().unwrap().contains(NAME));
        let tracks: Vec<_> = names("thread_name").map(|name| &name[..6]).collect();
        assert_eq!(tracks, ["rank 0", "rank 1", "rank 2", "rank 3"]);
        assert!(named(&events, "wait for rank 3").count() > 1);

        let (events, warnings) = trace(job, " --max-events 2");
        assert!(warnings.contains("rank 0 and 3 more made more calls than fit"), "{warnings}");
        assert_eq!(events.iter().filter(|event| event["ph"] == "X").count(), 8);

        job[LATE_RANK].signal(Signal::SIGSTOP);
        let (events, warnings) = trace(job, "");
        assert!(warnings.contains("rank 3 ended, did not answer"), "{warnings}");
        assert!(named(&events, "wait for rank 3").any(|it| it["dur"].as_f64() > Some(5e5)));
    });
}

#[test]
#[ignore = "needs root"]
fn a_trace_aligns_clocks_that_differ() {
    let ahead = |seconds| ["unshare", "--time", "--monotonic", seconds];
    Ranks::new(4).wrap(1, ahead("1000")).wrap(3, ahead("77")).supervise(train, |job| {
        assert_aligned(&trace(job, "").0, 20_000.0);
    });
}
