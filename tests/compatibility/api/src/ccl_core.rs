// Written by generate.py. A change here breaks the release's users.

item!(use ccl_core::Call as _;);
check!((it: ccl_core::Call) -> ccl::raw::Call { it });

item!(use ccl_core::CallRecord as _;);
check!((it: ccl_core::CallRecord) -> ccl::CallRecord { it });

item!(use ccl_core::Collective as _;);
check!((it: ccl_core::Collective) -> ccl::raw::Collective { it });

item!(use ccl_core::Counts as _;);
check!((it: ccl_core::Counts) -> ccl::raw::Counts { it });

item!(use ccl_core::CustomOp as _;);
check!((it: ccl_core::CustomOp) -> ccl::raw::CustomOp { it });

item!(use ccl_core::DataType as _;);
check!((it: ccl_core::DataType) -> ccl::DataType { it });

item!(use ccl_core::Element as _;);

item!(use ccl_core::Error as _;);
check!((it: ccl_core::Error) -> ccl::Error { it });

item!(use ccl_core::ErrorKind as _;);
check!((it: ccl_core::ErrorKind) -> ccl::ErrorKind { it });

item!(use ccl_core::Exchange as _;);
item!(fn rank<This: ccl_core::Exchange>(this: &This) -> usize { <This as ccl_core::Exchange>::rank(this) });
item!(fn size<This: ccl_core::Exchange>(this: &This) -> usize { <This as ccl_core::Exchange>::size(this) });
item!(fn all_gather<This: ccl_core::Exchange>(this: &mut This, mine: &[u8]) -> ccl::Result<Vec<Vec<u8>>> { <This as ccl_core::Exchange>::all_gather(this, mine) });
check!((_: &dyn ccl_core::Exchange) -> () {  });
implement!(impl ccl_core::Exchange for Outside {
        fn rank(self: &Self) -> usize { panic!() }
        fn size(self: &Self) -> usize { panic!() }
        fn all_gather(self: &mut Self, mine: &[u8]) -> ccl::Result<Vec<Vec<u8>>> { panic!() }
    });

item!(use ccl_core::F8E4M3 as _;);
check!((it: ccl_core::F8E4M3) -> ccl::F8E4M3 { it });

item!(use ccl_core::F8E5M2 as _;);
check!((it: ccl_core::F8E5M2) -> ccl::F8E5M2 { it });

item!(use ccl_core::Health as _;);
item!(fn check(this: &ccl_core::Health) -> ccl::Result<()> { <ccl_core::Health>::check(this) });
item!(fn fail(this: &ccl_core::Health, error: ccl::Error) -> ccl::Error { <ccl_core::Health>::fail(this, error) });
item!(fn on_failure(this: &ccl_core::Health, watcher: impl FnOnce(&ccl::Error) + Send + 'static) { <ccl_core::Health>::on_failure(this, watcher) });
check!((it: ccl_core::Health) -> impl Send + Sync + Unpin + Default + std::fmt::Debug { it });

item!(use ccl_core::Journal as _;);
item!(fn new(ranks: usize) -> ccl_core::Journal { <ccl_core::Journal>::new(ranks) });
item!(fn set_caller(this: &ccl_core::Journal, thread: u64) { <ccl_core::Journal>::set_caller(this, thread) });
item!(fn post(this: &ccl_core::Journal, call: &ccl::raw::Call, signature: ccl::transports::Signature) -> u64 { <ccl_core::Journal>::post(this, call, signature) });
item!(fn finish(this: &ccl_core::Journal, number: u64) { <ccl_core::Journal>::finish(this, number) });
item!(fn follow(this: &ccl_core::Journal, progress: impl Fn() -> u64 + Send + Sync + 'static) { <ccl_core::Journal>::follow(this, progress) });
item!(fn post_launch(this: &ccl_core::Journal, call: &ccl::raw::Call, stream: u64, launch: u64) -> u64 { <ccl_core::Journal>::post_launch(this, call, stream, launch) });
item!(fn recent(this: &ccl_core::Journal) -> Vec<ccl::CallRecord> { <ccl_core::Journal>::recent(this) });
check!((it: ccl_core::Journal) -> impl Send + Sync + Unpin + std::fmt::Debug { it });

item!(use ccl_core::Link as _;);
check!((it: ccl_core::Link) -> ccl::transports::LinkId { field!(it.id) });
check!((it: ccl_core::Link) -> u32 { field!(it.peer) });
check!((it: ccl_core::Link) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl_core::MAX_RANKS as _;);

item!(use ccl_core::Op as _;);
check!((it: ccl_core::Op) -> ccl::Op { it });

item!(use ccl_core::Proximity as _;);
check!((it: ccl_core::Proximity) -> ccl::machine::Proximity { it });

item!(use ccl_core::RawBuffers as _;);
check!((it: ccl_core::RawBuffers) -> ccl::raw::RawBuffers { it });

item!(use ccl_core::Reduction as _;);

item!(use ccl_core::Result as _;);

item!(use ccl_core::Router as _;);
item!(fn connect(transports: Vec<Box<dyn ccl::transports::Transport>>, identity: &ccl::transports::Identity, exchange: &mut dyn ccl_core::Exchange) -> ccl::Result<(ccl_core::Router, ccl::planning::Topology)> { <ccl_core::Router>::connect(transports, identity, exchange) });
item!(fn link(this: &mut ccl_core::Router, peer: usize, channel: u8) -> ccl::Result<ccl_core::Link> { <ccl_core::Router>::link(this, peer, channel) });
item!(fn transport<'this>(this: &'this mut ccl_core::Router, link: ccl_core::Link) -> &'this mut dyn ccl::transports::Transport { <ccl_core::Router>::transport(this, link) });
item!(fn transport_name<'this>(this: &'this ccl_core::Router, peer: usize) -> Option<&'this str> { <ccl_core::Router>::transport_name(this, peer) });
item!(fn cost(this: &ccl_core::Router, peer: usize) -> Option<ccl::transports::LinkCost> { <ccl_core::Router>::cost(this, peer) });
item!(unsafe fn register(this: &mut ccl_core::Router, peer: usize, region: ccl::transports::Region) -> ccl::Result<Option<ccl::transports::Registration>> { <ccl_core::Router>::register(this, peer, region) });
item!(fn progress(this: &mut ccl_core::Router) -> ccl::Result<()> { <ccl_core::Router>::progress(this) });
item!(fn arm(this: &mut ccl_core::Router, descriptors: &mut Vec<i32>) -> ccl::Result<bool> { <ccl_core::Router>::arm(this, descriptors) });
item!(fn cancel(this: &mut ccl_core::Router) { <ccl_core::Router>::cancel(this) });
check!((it: ccl_core::Router) -> impl Send + Unpin { it });

item!(use ccl_core::Scalar as _;);
check!((it: ccl_core::Scalar) -> ccl::Scalar { it });

item!(use ccl_core::Side as _;);
check!((it: ccl_core::Side) -> ccl::raw::Side { it });

item!(use ccl_core::Signature as _;);
check!((it: ccl_core::Signature) -> ccl::transports::Signature { it });

item!(use ccl_core::Topology as _;);
check!((it: ccl_core::Topology) -> ccl::planning::Topology { it });

item!(use ccl_core::algorithm::Across as _;);
check!((it: ccl_core::algorithm::Across) -> ccl::planning::Across { it });

item!(use ccl_core::algorithm::Algorithm as _;);
check!((it: ccl_core::algorithm::Algorithm) -> ccl::planning::Algorithm { it });

item!(use ccl_core::algorithm::Within as _;);
check!((it: ccl_core::algorithm::Within) -> ccl::planning::Within { it });

item!(use ccl_core::bf16 as _;);

item!(use ccl_core::executor::Communicator as _;);
item!(fn new(rank: usize, router: ccl_core::Router, planner: ccl::planning::Planner, health: std::sync::Arc<ccl_core::Health>) -> ccl_core::executor::Communicator { <ccl_core::executor::Communicator>::new(rank, router, planner, health) });
item!(fn with_journal(this: ccl_core::executor::Communicator, journal: std::sync::Arc<ccl_core::Journal>) -> ccl_core::executor::Communicator { <ccl_core::executor::Communicator>::with_journal(this, journal) });
item!(fn journal<'this>(this: &'this ccl_core::executor::Communicator) -> &'this ccl_core::Journal { <ccl_core::executor::Communicator>::journal(this) });
item!(unsafe fn submit(this: &mut ccl_core::executor::Communicator, calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)]) -> ccl::Result<ccl_core::executor::Submission> { <ccl_core::executor::Communicator>::submit(this, calls) });
item!(unsafe fn submit_and_poll(this: &mut ccl_core::executor::Communicator, calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)], polls: u32) -> ccl::Result<ccl_core::executor::Submission> { <ccl_core::executor::Communicator>::submit_and_poll(this, calls, polls) });
item!(fn poll(this: &mut ccl_core::executor::Communicator) -> ccl::Result<bool> { <ccl_core::executor::Communicator>::poll(this) });
item!(fn is_done(this: &ccl_core::executor::Communicator, submission: ccl_core::executor::Submission) -> bool { <ccl_core::executor::Communicator>::is_done(this, submission) });
item!(fn watch(this: &mut ccl_core::executor::Communicator, submission: ccl_core::executor::Submission) { <ccl_core::executor::Communicator>::watch(this, submission) });
item!(fn take_done(this: &mut ccl_core::executor::Communicator) -> Option<ccl_core::executor::Submission> { <ccl_core::executor::Communicator>::take_done(this) });
item!(fn waiting_call(this: &ccl_core::executor::Communicator, submission: ccl_core::executor::Submission) -> Option<ccl::transports::Signature> { <ccl_core::executor::Communicator>::waiting_call(this, submission) });
item!(fn arm(this: &mut ccl_core::executor::Communicator, descriptors: &mut Vec<i32>) -> ccl::Result<bool> { <ccl_core::executor::Communicator>::arm(this, descriptors) });
item!(fn cancel(this: &mut ccl_core::executor::Communicator) { <ccl_core::executor::Communicator>::cancel(this) });
item!(fn is_cancelled(this: &ccl_core::executor::Communicator) -> bool { <ccl_core::executor::Communicator>::is_cancelled(this) });
item!(fn stop(this: &mut ccl_core::executor::Communicator, error: ccl::Error) -> ccl::Error { <ccl_core::executor::Communicator>::stop(this, error) });
check!((it: ccl_core::executor::Communicator) -> impl Unpin + Send { it });

item!(use ccl_core::executor::MAX_GROUP_CALLS as _;);

item!(use ccl_core::executor::Submission as _;);
check!((it: ccl_core::executor::Submission) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + PartialOrd + Ord { it });

item!(use ccl_core::executor::check_group as _;);
item!(fn check_group(calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)], rank: usize, ranks: usize) -> ccl::Result<()> { ccl_core::executor::check_group(calls, rank, ranks) });

item!(use ccl_core::export_transport as _;);

item!(use ccl_core::f16 as _;);

item!(use ccl_core::plan::Candidate as _;);
check!((it: ccl_core::plan::Candidate) -> ccl::planning::Candidate { it });

item!(use ccl_core::plan::LinkSpeed as _;);
check!((it: ccl_core::plan::LinkSpeed) -> ccl::planning::LinkSpeed { it });

item!(use ccl_core::plan::Plan as _;);
check!((it: ccl_core::plan::Plan) -> ccl::planning::Plan { it });

item!(use ccl_core::plan::Planner as _;);
check!((it: ccl_core::plan::Planner) -> ccl::planning::Planner { it });

item!(use ccl_core::plan::Rule as _;);
check!((it: ccl_core::plan::Rule) -> ccl::planning::Rule { it });

item!(use ccl_core::plan::Tuning as _;);
check!((it: ccl_core::plan::Tuning) -> ccl::planning::Tuning { it });

item!(use ccl_core::plugin::ENTRY_SYMBOL as _;);
const _: &std::ffi::CStr = ccl_core::plugin::ENTRY_SYMBOL;

item!(use ccl_core::plugin::Entry as _;);
check!((it: ccl_core::plugin::Entry) -> unsafe extern "C" fn(u32) -> *const ccl_core::plugin::Table { it });

item!(use ccl_core::plugin::Open as _;);

item!(use ccl_core::plugin::Plugin as _;);
item!(unsafe fn new(entry: ccl_core::plugin::Entry, origin: impl std::fmt::Display) -> ccl::Result<ccl_core::plugin::Plugin> { <ccl_core::plugin::Plugin>::new(entry, origin) });
item!(fn name<'this>(this: &'this ccl_core::plugin::Plugin) -> &'this str { <ccl_core::plugin::Plugin>::name(this) });
item!(fn open(this: &ccl_core::plugin::Plugin, setup: &ccl::transports::Setup) -> ccl::Result<Box<dyn ccl::transports::Transport>> { <ccl_core::plugin::Plugin>::open(this, setup) });
check!((it: ccl_core::plugin::Plugin) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug { it });

item!(use ccl_core::plugin::Setup as _;);
check!((it: ccl_core::plugin::Setup) -> ccl::transports::Setup { it });

item!(use ccl_core::plugin::Table as _;);
check!((it: ccl_core::plugin::Table) -> impl Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + Send + Sync { it });

item!(use ccl_core::plugin::VERSION as _;);
const _: u32 = ccl_core::plugin::VERSION;

item!(use ccl_core::transport::Arrival as _;);
check!((it: ccl_core::transport::Arrival) -> ccl::transports::Arrival { it });

item!(use ccl_core::transport::Borrow as _;);
check!((it: ccl_core::transport::Borrow) -> ccl::transports::Borrow { it });

item!(use ccl_core::transport::Identity as _;);
check!((it: ccl_core::transport::Identity) -> ccl::transports::Identity { it });

item!(use ccl_core::transport::LinkClass as _;);
check!((it: ccl_core::transport::LinkClass) -> ccl::transports::LinkClass { it });

item!(use ccl_core::transport::LinkCost as _;);
check!((it: ccl_core::transport::LinkCost) -> ccl::transports::LinkCost { it });

item!(use ccl_core::transport::LinkId as _;);

item!(use ccl_core::transport::MIN_LINK_DEPTH as _;);

item!(use ccl_core::transport::MIN_MESSAGE_LIMIT as _;);

item!(use ccl_core::transport::Region as _;);
check!((it: ccl_core::transport::Region) -> ccl::transports::Region { it });

item!(use ccl_core::transport::Registration as _;);

item!(use ccl_core::transport::Ticket as _;);
check!((it: ccl_core::transport::Ticket) -> ccl::transports::Ticket { it });

item!(use ccl_core::transport::Transport as _;);
