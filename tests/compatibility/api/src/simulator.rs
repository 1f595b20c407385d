// Written by generate.py. A change here breaks the release's users.

item!(use ccl_core::simulator::Run as _;);
check!((it: ccl_core::simulator::Run) -> Option<String> { field!(it.violation) });
check!((it: ccl_core::simulator::Run) -> u64 { field!(it.digest) });
check!((it: ccl_core::simulator::Run) -> usize { field!(it.calls) });
check!((it: ccl_core::simulator::Run) -> usize { field!(it.faults) });
check!((it: ccl_core::simulator::Run) -> usize { field!(it.shrinks) });
check!((it: ccl_core::simulator::Run) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl_core::simulator::SetUpCost as _;);
check!((it: ccl_core::simulator::SetUpCost) -> usize { field!(it.check_ins) });
check!((it: ccl_core::simulator::SetUpCost) -> usize { field!(it.rounds) });
check!((it: ccl_core::simulator::SetUpCost) -> usize { field!(it.messages) });
check!((it: ccl_core::simulator::SetUpCost) -> usize { field!(it.bytes) });
check!((it: ccl_core::simulator::SetUpCost) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl_core::simulator::run as _;);
item!(fn run(seed: u64) -> ccl_core::simulator::Run { ccl_core::simulator::run(seed) });

item!(use ccl_core::simulator::set_up as _;);
item!(fn set_up(ranks: usize, roots: usize) -> ccl_core::simulator::SetUpCost { ccl_core::simulator::set_up(ranks, roots) });

item!(use ccl_core::simulator::trace as _;);
item!(fn trace(seed: u64) -> String { ccl_core::simulator::trace(seed) });
