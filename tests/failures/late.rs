//! Ranks that are alive but late, and `ccl status`.

use std::process::Command;

use ccl::ErrorKind::Timeout;
use nix::sys::signal::Signal;

use crate::support::{Job, Process, Ranks};
use crate::{copies, eventually, expect, freeze, hang, join, side_by_side, succeed, sum};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

#[test]
fn a_limit_below_the_usual_pause_between_scans_is_followed() {
    let body = |rank| {
        let comm = join();
        for _ in 0..100 {
            std::thread::sleep(std::time::Duration::from_millis(300 * rank as u64));
            comm.barrier().unwrap();
        }
    };
    Ranks::new(2)
        .env("CCL_LATE_WARNING", "0.1")
        .supervise(body, |job| job[0].wait_for("has waited for 0.1 s"));
}

#[test]
fn a_late_rank_gets_one_warning_and_no_error() {
    let folder = tempfile::tempdir().unwrap();
    let go = std::env::var_os("GO").map_or(folder.path().join("go"), Into::into);
    let body = |rank| {
        side_by_side(copies(&join()), |comm| {
            sum(&comm, 3).unwrap();
            if rank % 2 == 1 {
                eventually(|| go.exists().then_some(()));
            }
            comm.barrier().unwrap();
        });
    };
    let ranks = Ranks::new(4).env("CCL_LATE_WARNING", "0.3").env("GO", &go);
    ranks.supervise(body, |job| {
        let warning = "barrier #2 has waited for 0.3 s; ranks 1, 3 have not arrived: \
                       rank 1 last called all_reduce #1 (3 x uint32, sum)";
        let count = |job: &Job| job.to_string().matches(warning).count();
        eventually(|| (count(job) == 2).then_some(()));
        // The watchdog's next check must not repeat it.
        std::thread::sleep(std::time::Duration::from_millis(600));
        std::fs::write(&go, "").unwrap();
        job.expect_success();
        assert_eq!(count(job), 2, "{job}");
    });
}

#[test]
fn a_timeout_names_the_late_rank_and_shrink_leaves_it_out() {
    let body = |rank| {
        let world = join();
        let comms = copies(&world).map(|comm| {
            let limit = Some(std::time::Duration::from_millis(1500));
            comm.child().configure(|it| it.timeout = limit).split(Some(0), 0).unwrap().unwrap()
        });
        if rank == 2 {
            hang();
        }
        side_by_side(comms, |comm| {
            let words = ["rank 2 has not arrived", "has made no call", "CCL_TIMEOUT"];
            assert_eq!(expect(sum(&comm, 1), Timeout, &words).peer(), Some(2));
            assert_eq!(comm.shrink().unwrap().parent_ranks(), [0, 1, 3]);
        });
    };
    Ranks::new(4).supervise(body, |job| drop(succeed(job, [0, 1, 3])));
}

#[test]
fn status_shows_who_holds_up_whom() {
    let body = |rank| {
        let comm = join();
        sum(&comm, 2).unwrap();
        let calls: Vec<_> = comm.recent_calls().iter().map(ToString::to_string).collect();
        assert_eq!(calls, ["split #1", "all_reduce #1 (2 x uint32, sum)"]);
        println!("ready");
        match rank {
            1 => hang(),
            2 => freeze(),
            _ => comm.barrier().unwrap(),
        }
    };
    Ranks::new(5).supervise(body, |job| {
        (0..5).for_each(|rank| job[rank].wait_for("ready"));
        let id = job[3].id().to_string();
        let text = eventually(|| {
            let text = Process::run(Command::new(CCL).args(["status", &id])).success();
            text.contains("ranks 1, 2 hold up ranks 0, 3, 4 in barrier #2").then_some(text)
        });
        let waiting = format!("pid {id}) is in barrier #2, after all_reduce #1 (2 x uint32, sum)");
        for words in ["5 ranks", &waiting, "last called all_reduce #1"] {
            assert!(text.contains(words), "{text}");
        }
        job[2].signal(Signal::SIGKILL);
    });
}

#[test]
#[ignore = "needs root"]
fn status_is_for_the_jobs_own_user() {
    use std::io::Read;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};

    const NOBODY: u32 = 65534;
    let body = |rank| {
        if rank == 1 {
            // Asks for the socket of this test's own rank 0, as another user.
            let id = eventually(|| std::fs::read_to_string(std::env::var("ID").unwrap()).ok());
            let name = eventually(|| {
                // Another program's socket may have any bytes in its name.
                let sockets = std::fs::read("/proc/net/unix").unwrap();
                let sockets = String::from_utf8_lossy(&sockets);
                let mut names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
                names
                    .find(|it| it.starts_with("ccl-status/") && it.ends_with(&id))
                    .map(String::from)
            });
            let query = || {
                let address = SocketAddr::from_abstract_name(&name).unwrap();
                UnixStream::connect_addr(&address).unwrap().read_to_end(&mut Vec::new()).unwrap()
            };
            assert!(query() > 0);
            nix::unistd::setuid(NOBODY.into()).unwrap();
            return assert_eq!(query(), 0);
        }
        let _comm = ccl::Builder::local(1).unwrap().remove(0).build().unwrap();
        println!("ready");
        hang();
    };
    let folder = tempfile::tempdir().unwrap();
    let [draft, file] = ["draft", "id"].map(|name| folder.path().join(name));
    Ranks::new(2).env("ID", &file).supervise(body, |job| {
        job[0].wait_for("ready");
        std::fs::write(&draft, format!("/0/{}", job[0].id())).unwrap();
        std::fs::rename(&draft, &file).unwrap();
        succeed(job, [1]);
    });
}
