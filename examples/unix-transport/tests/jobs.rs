//! The transport passes the suite and carries a job, added in code and loaded as a plugin.

use std::{env, thread};

use ccl::transports::{Open, Setup};
use ccl::{Builder, Op};
use ccl_core::conformance::Suite;
use ccl_unix_transport::UnixTransport;

fn sum_over_unix(bring: impl Fn(Builder) -> Builder) {
    thread::scope(|scope| {
        for builder in Builder::local(3).unwrap() {
            let builder = bring(builder).transports(&["unix"]);
            scope.spawn(|| {
                let comm = builder.build().unwrap();
                assert_eq!(comm.transport_to((comm.rank() + 1) % 3), Some("unix"));
                let mut data: Vec<_> = (0..100_000).map(|at| at + comm.rank() as u32).collect();
                comm.all_reduce(&mut data, Op::Sum).unwrap();
                assert!(data.into_iter().eq((0..100_000).map(|at| 3 * at + 3)));
            });
        }
    });
}

#[test]
fn passes_the_conformance_suite() {
    let suite = Suite::new(|identity| {
        Ok(Box::new(UnixTransport::open(&Setup::new(identity.clone(), []))?))
    });
    let report = suite.run();
    assert!(report.passed(), "{report}");
}

#[test]
fn is_picked_by_name() {
    sum_over_unix(Builder::add_transport::<UnixTransport>);
}

#[test]
fn is_picked_by_name_as_a_plugin() {
    let plugin = env::current_exe().unwrap().with_file_name("libccl_unix_transport.so");
    sum_over_unix(|builder| builder.configure(|settings| settings.plugins.push(plugin.clone())));
}
