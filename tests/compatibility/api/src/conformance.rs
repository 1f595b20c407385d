// Written by generate.py. A change here breaks the release's users.

check!((it: ccl_core::conformance::Outcome) -> impl From<ccl::Error> { it });

item!(use ccl_core::conformance::Outcome as _;);
check!(() -> ccl_core::conformance::Outcome { ccl_core::conformance::Outcome::Passed {  } });
check!((_0: String) -> ccl_core::conformance::Outcome { ccl_core::conformance::Outcome::Skipped { 0: _0 } });
check!((_0: String) -> ccl_core::conformance::Outcome { ccl_core::conformance::Outcome::Failed { 0: _0 } });
check!((it: ccl_core::conformance::Outcome) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq + From<ccl::Error> { it });

item!(use ccl_core::conformance::Report as _;);
item!(fn passed(this: &ccl_core::conformance::Report) -> bool { <ccl_core::conformance::Report>::passed(this) });
item!(fn outcomes<'this>(this: &'this ccl_core::conformance::Report) -> impl Iterator<Item = (&'this str, &'this ccl_core::conformance::Outcome)> { <ccl_core::conformance::Report>::outcomes(this) });
check!((it: ccl_core::conformance::Report) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + std::fmt::Display { it });

item!(use ccl_core::conformance::Suite as _;);
item!(fn new<'a>(open: impl Fn(&ccl::transports::Identity) -> ccl::Result<Box<dyn ccl::transports::Transport>> + 'a) -> ccl_core::conformance::Suite<'a> { <ccl_core::conformance::Suite<'a>>::new(open) });
item!(fn with_patience<'a>(this: ccl_core::conformance::Suite<'a>, patience: std::time::Duration) -> ccl_core::conformance::Suite<'a> { <ccl_core::conformance::Suite<'a>>::with_patience(this, patience) });
item!(unsafe fn with_fork<'a>(this: ccl_core::conformance::Suite<'a>) -> ccl_core::conformance::Suite<'a> { <ccl_core::conformance::Suite<'a>>::with_fork(this) });
item!(fn checks<'a>() -> impl Iterator<Item = &'static str> { <ccl_core::conformance::Suite<'a>>::checks() });
item!(fn run<'a>(this: &ccl_core::conformance::Suite<'a>) -> ccl_core::conformance::Report { <ccl_core::conformance::Suite<'a>>::run(this) });
item!(fn run_where<'a>(this: &ccl_core::conformance::Suite<'a>, wanted: impl Fn(&str) -> bool) -> ccl_core::conformance::Report { <ccl_core::conformance::Suite<'a>>::run_where(this, wanted) });
check!(<'a>(it: ccl_core::conformance::Suite<'a>) -> impl Unpin { it });
