// Written by generate.py. A change here breaks the release's users.

item!(use ccl::Buffers as _;);
check!(<'a, T: ccl::HostElement, This: ccl::Buffers<'a, T>>(it: This) -> impl Sized + 'a { it });
check!(<'a, T: ccl::HostElement>(_: &dyn ccl::Buffers<'a, T>) -> () {  });
check!(<'a, T: ccl::HostElement, D: AsMut<[T]> + ?Sized>(it: &'a mut D) -> impl ccl::Buffers<'a, T> { it });
check!(<'a, T: ccl::HostElement, I, O>(it: (&'a I, &'a mut O)) -> impl ccl::Buffers<'a, T> where I: AsRef<[T]> + ?Sized, O: AsMut<[T]> + ?Sized { it });

item!(use ccl::Builder as _;);
item!(fn build(this: ccl::Builder) -> ccl::Result<ccl::Communicator> { <ccl::Builder>::build(this) });
item!(fn start(this: ccl::Builder) -> ccl::Connecting<ccl::Communicator> { <ccl::Builder>::start(this) });
item!(fn new() -> ccl::Builder { <ccl::Builder>::new() });
item!(fn from_env() -> ccl::Result<ccl::Builder> { <ccl::Builder>::from_env() });
item!(fn local(size: usize) -> ccl::Result<Vec<ccl::Builder>> { <ccl::Builder>::local(size) });
item!(fn local_with(size: usize, settings: ccl::Settings) -> ccl::Result<Vec<ccl::Builder>> { <ccl::Builder>::local_with(size, settings) });
item!(fn is_launched() -> bool { <ccl::Builder>::is_launched() });
item!(fn local_rank() -> Option<usize> { <ccl::Builder>::local_rank() });
item!(fn divide(this: ccl::Builder, count: usize) -> ccl::Result<Vec<ccl::Builder>> { <ccl::Builder>::divide(this, count) });
item!(fn rank(this: ccl::Builder, rank: usize, size: usize) -> ccl::Builder { <ccl::Builder>::rank(this, rank, size) });
item!(fn unique_id(this: ccl::Builder, id: ccl::UniqueId) -> ccl::Builder { <ccl::Builder>::unique_id(this, id) });
item!(fn unique_ids(this: ccl::Builder, ids: &[ccl::UniqueId]) -> ccl::Builder { <ccl::Builder>::unique_ids(this, ids) });
item!(fn address(this: ccl::Builder, address: impl Into<String>) -> ccl::Builder { <ccl::Builder>::address(this, address) });
item!(fn file(this: ccl::Builder, path: impl Into<std::path::PathBuf>) -> ccl::Builder { <ccl::Builder>::file(this, path) });
item!(fn exchange(this: ccl::Builder, rank: usize, size: usize, all_gather: impl FnOnce(&[u8]) -> ccl::Result<Vec<Vec<u8>>> + Send + 'static) -> ccl::Builder { <ccl::Builder>::exchange(this, rank, size, all_gather) });
item!(fn settings(this: ccl::Builder, settings: ccl::Settings) -> ccl::Builder { <ccl::Builder>::settings(this, settings) });
item!(fn configure(this: ccl::Builder, change: impl FnOnce(&mut ccl::Settings)) -> ccl::Builder { <ccl::Builder>::configure(this, change) });
item!(fn canceller(this: &ccl::Builder) -> ccl::Canceller { <ccl::Builder>::canceller(this) });
item!(fn add_transport<T: ccl::transports::Open + 'static>(this: ccl::Builder) -> ccl::Builder { <ccl::Builder>::add_transport::<T>(this) });
item!(fn transports(this: ccl::Builder, names: &[&str]) -> ccl::Builder { <ccl::Builder>::transports(this, names) });
check!((it: ccl::Builder) -> impl Send + Sync + Unpin + Default + std::fmt::Debug { it });

item!(use ccl::CallFilter as _;);
item!(fn allows(this: &ccl::CallFilter, collective: ccl::raw::Collective, word: &str) -> bool { <ccl::CallFilter>::allows(this, collective, word) });
check!((it: ccl::CallFilter) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + Default + PartialEq + Eq + std::fmt::Display { it });

item!(use ccl::CallRecord as _;);
item!(fn is_finished(this: &ccl::CallRecord) -> bool { <ccl::CallRecord>::is_finished(this) });
check!((it: ccl::CallRecord) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::fmt::Display { it });

item!(use ccl::Canceller as _;);
item!(fn cancel(this: &ccl::Canceller) { <ccl::Canceller>::cancel(this) });
check!((it: ccl::Canceller) -> impl Send + Sync + Unpin + Clone + std::fmt::Debug + Default { it });

item!(use ccl::Child as _;);
item!(fn grow<C>(this: ccl::Child<'_, C>, size: usize, id: Option<ccl::UniqueId>) -> ccl::Result<C> { <ccl::Child<'_, C>>::grow(this, size, id) });
item!(fn shrink<C>(this: ccl::Child<'_, C>) -> ccl::Result<C> { <ccl::Child<'_, C>>::shrink(this) });
item!(fn configure<C>(this: ccl::Child<'_, C>, change: impl FnOnce(&mut ccl::Settings)) -> ccl::Child<'_, C> { <ccl::Child<'_, C>>::configure(this, change) });
item!(fn split<C>(this: ccl::Child<'_, C>, color: Option<u32>, key: i64) -> ccl::Result<Option<C>> { <ccl::Child<'_, C>>::split(this, color, key) });
item!(fn shrink_excluding<C>(this: ccl::Child<'_, C>, excluded: &[usize]) -> ccl::Result<C> { <ccl::Child<'_, C>>::shrink_excluding(this, excluded) });
check!(<'a, C>(it: ccl::Child<'a, C>) -> impl Unpin { it });
check!(<C>(it: ccl::Child<'_, C>) -> impl std::fmt::Debug { it });

item!(use ccl::Communicator as _;);
item!(fn all_reduce<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, op: ccl::Op) -> ccl::Result<()> { <ccl::Communicator>::all_reduce::<T>(this, buffers, op) });
item!(fn reduce<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, op: ccl::Op, root: usize) -> ccl::Result<()> { <ccl::Communicator>::reduce::<T>(this, buffers, op, root) });
item!(fn broadcast<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, root: usize) -> ccl::Result<()> { <ccl::Communicator>::broadcast::<T>(this, buffers, root) });
item!(fn all_gather<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>) -> ccl::Result<()> { <ccl::Communicator>::all_gather::<T>(this, buffers) });
item!(fn reduce_scatter<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, op: ccl::Op) -> ccl::Result<()> { <ccl::Communicator>::reduce_scatter::<T>(this, buffers, op) });
item!(fn gather<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, root: usize) -> ccl::Result<()> { <ccl::Communicator>::gather::<T>(this, buffers, root) });
item!(fn scatter<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, root: usize) -> ccl::Result<()> { <ccl::Communicator>::scatter::<T>(this, buffers, root) });
item!(fn all_to_all<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>) -> ccl::Result<()> { <ccl::Communicator>::all_to_all::<T>(this, buffers) });
item!(fn all_gather_v<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, counts: &[usize]) -> ccl::Result<()> { <ccl::Communicator>::all_gather_v::<T>(this, buffers, counts) });
item!(fn reduce_scatter_v<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, counts: &[usize], op: ccl::Op) -> ccl::Result<()> { <ccl::Communicator>::reduce_scatter_v::<T>(this, buffers, counts, op) });
item!(fn all_to_all_v<'a, T: ccl::HostElement>(this: &ccl::Communicator, buffers: impl ccl::Buffers<'a, T>, send_counts: &[usize], receive_counts: &[usize]) -> ccl::Result<()> { <ccl::Communicator>::all_to_all_v::<T>(this, buffers, send_counts, receive_counts) });
item!(fn send<T: ccl::HostElement>(this: &ccl::Communicator, data: &[T], peer: usize) -> ccl::Result<()> { <ccl::Communicator>::send::<T>(this, data, peer) });
item!(fn receive<T: ccl::HostElement>(this: &ccl::Communicator, data: &mut [T], peer: usize) -> ccl::Result<()> { <ccl::Communicator>::receive::<T>(this, data, peer) });
item!(fn barrier(this: &ccl::Communicator) -> ccl::Result<()> { <ccl::Communicator>::barrier(this) });
item!(fn group<'a>(this: &ccl::Communicator, requests: impl IntoIterator<Item = ccl::Request<'a>>) -> ccl::Result<()> { <ccl::Communicator>::group(this, requests) });
item!(fn start_all_reduce<'this, T: ccl::HostElement, B>(this: &'this ccl::Communicator, data: B, op: ccl::Op) -> ccl::Pending<'this, B> where B: AsMut<[T]> + Send + 'static { <ccl::Communicator>::start_all_reduce::<T, B>(this, data, op) });
item!(fn start<'this, B: Send + 'static>(this: &'this ccl::Communicator, buffers: B, request: impl for<'b> FnOnce(&'b mut B) -> ccl::Request<'b>) -> ccl::Pending<'this, B> { <ccl::Communicator>::start::<B>(this, buffers, request) });
item!(fn start_group<'this, B: Send + 'static>(this: &'this ccl::Communicator, buffers: B, requests: impl for<'b> FnOnce(&'b mut B) -> Vec<ccl::Request<'b>>) -> ccl::Pending<'this, B> { <ccl::Communicator>::start_group::<B>(this, buffers, requests) });
item!(unsafe fn start_raw<'this, B: Send + 'static>(this: &'this ccl::Communicator, calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)], owner: B) -> ccl::Pending<'this, B> { <ccl::Communicator>::start_raw::<B>(this, calls, owner) });
item!(fn progress(this: &ccl::Communicator) -> ccl::Result<bool> { <ccl::Communicator>::progress(this) });
item!(fn descriptors(this: &ccl::Communicator) -> ccl::Result<Option<Vec<std::os::fd::RawFd>>> { <ccl::Communicator>::descriptors(this) });
item!(fn revoke(this: &ccl::Communicator) { <ccl::Communicator>::revoke(this) });
item!(fn shrink(this: &ccl::Communicator) -> ccl::Result<ccl::Communicator> { <ccl::Communicator>::shrink(this) });
item!(fn shrink_excluding(this: &ccl::Communicator, excluded: &[usize]) -> ccl::Result<ccl::Communicator> { <ccl::Communicator>::shrink_excluding(this, excluded) });
item!(fn grow(this: &ccl::Communicator, size: usize, id: Option<ccl::UniqueId>) -> ccl::Result<ccl::Communicator> { <ccl::Communicator>::grow(this, size, id) });
item!(fn child<'this>(this: &'this ccl::Communicator) -> ccl::Child<'this, ccl::Communicator> { <ccl::Communicator>::child(this) });
item!(fn parent_ranks<'this>(this: &'this ccl::Communicator) -> &'this [usize] { <ccl::Communicator>::parent_ranks(this) });
item!(fn recent_calls(this: &ccl::Communicator) -> Vec<ccl::CallRecord> { <ccl::Communicator>::recent_calls(this) });
item!(fn from_env() -> ccl::Result<ccl::Communicator> { <ccl::Communicator>::from_env() });
item!(fn builder() -> ccl::Builder { <ccl::Communicator>::builder() });
item!(fn rank(this: &ccl::Communicator) -> usize { <ccl::Communicator>::rank(this) });
item!(fn size(this: &ccl::Communicator) -> usize { <ccl::Communicator>::size(this) });
item!(fn transport_to<'this>(this: &'this ccl::Communicator, peer: usize) -> Option<&'this str> { <ccl::Communicator>::transport_to(this, peer) });
item!(fn planner<'this>(this: &'this ccl::Communicator) -> &'this ccl::planning::Planner { <ccl::Communicator>::planner(this) });
item!(fn allocate<T: ccl::Element>(this: &ccl::Communicator, len: usize) -> ccl::Result<ccl::HostBuffer<T>> { <ccl::Communicator>::allocate::<T>(this, len) });
item!(fn split(this: &ccl::Communicator, color: Option<u32>, key: i64) -> ccl::Result<Option<ccl::Communicator>> { <ccl::Communicator>::split(this, color, key) });
item!(unsafe fn run_raw(this: &ccl::Communicator, calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)]) -> ccl::Result<()> { <ccl::Communicator>::run_raw(this, calls) });
item!(fn abort(this: &ccl::Communicator) { <ccl::Communicator>::abort(this) });
item!(fn check(this: &ccl::Communicator) -> ccl::Result<()> { <ccl::Communicator>::check(this) });
check!((it: ccl::Communicator) -> impl Send + Sync + Unpin + std::fmt::Debug { it });

item!(use ccl::Connecting as _;);
check!(<C>(it: ccl::Connecting<C>) -> impl Send + Sync where C: Send { it });
check!(<C>(it: ccl::Connecting<C>) -> impl Unpin + Future<Output = std::result::Result<C, ccl::Error>> + std::fmt::Debug { it });

item!(use ccl::DataType as _;);
check!(() -> ccl::DataType { ccl::DataType::I8 {  } });
check!(() -> ccl::DataType { ccl::DataType::U8 {  } });
check!(() -> ccl::DataType { ccl::DataType::I32 {  } });
check!(() -> ccl::DataType { ccl::DataType::U32 {  } });
check!(() -> ccl::DataType { ccl::DataType::I64 {  } });
check!(() -> ccl::DataType { ccl::DataType::U64 {  } });
check!(() -> ccl::DataType { ccl::DataType::F16 {  } });
check!(() -> ccl::DataType { ccl::DataType::F32 {  } });
check!(() -> ccl::DataType { ccl::DataType::F64 {  } });
check!(() -> ccl::DataType { ccl::DataType::BF16 {  } });
check!(() -> ccl::DataType { ccl::DataType::F8E4M3 {  } });
check!(() -> ccl::DataType { ccl::DataType::F8E5M2 {  } });
check!(() -> ccl::DataType { ccl::DataType::I16 {  } });
check!(() -> ccl::DataType { ccl::DataType::U16 {  } });
check!(() -> &'static [ccl::DataType] { <ccl::DataType>::ALL });
item!(const fn size(this: ccl::DataType) -> usize { <ccl::DataType>::size(this) });
item!(const fn name(this: ccl::DataType) -> &'static str { <ccl::DataType>::name(this) });
check!((it: ccl::DataType) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash + PartialOrd + Ord + std::fmt::Display { it });

item!(use ccl::Element as _;);
check!(<This: ccl::Element>() -> ccl::DataType { <This as ccl::Element>::DATA_TYPE });
check!(<This: ccl::Element>(it: This) -> impl Sized + bytemuck::Pod + Send + Sync { it });
check!((it: i8) -> impl ccl::Element { it });
check!((it: u8) -> impl ccl::Element { it });
check!((it: i16) -> impl ccl::Element { it });
check!((it: u16) -> impl ccl::Element { it });
check!((it: i32) -> impl ccl::Element { it });
check!((it: u32) -> impl ccl::Element { it });
check!((it: i64) -> impl ccl::Element { it });
check!((it: u64) -> impl ccl::Element { it });
check!((it: ccl::f16) -> impl ccl::Element { it });
check!((it: ccl::bf16) -> impl ccl::Element { it });
check!((it: f32) -> impl ccl::Element { it });
check!((it: f64) -> impl ccl::Element { it });
check!((it: ccl::F8E4M3) -> impl ccl::Element { it });
check!((it: ccl::F8E5M2) -> impl ccl::Element { it });

item!(use ccl::Error as _;);
item!(fn new(kind: ccl::ErrorKind, problem: impl std::fmt::Display, remedy: impl std::fmt::Display) -> ccl::Error { <ccl::Error>::new(kind, problem, remedy) });
item!(fn invalid(problem: impl std::fmt::Display, remedy: impl std::fmt::Display) -> ccl::Error { <ccl::Error>::invalid(problem, remedy) });
item!(fn garbled(peer: usize, expected: impl std::fmt::Display) -> ccl::Error { <ccl::Error>::garbled(peer, expected) });
item!(fn on_rank(this: ccl::Error, rank: usize) -> ccl::Error { <ccl::Error>::on_rank(this, rank) });
item!(fn in_call(this: ccl::Error, call: impl std::fmt::Display) -> ccl::Error { <ccl::Error>::in_call(this, call) });
item!(fn with_peer(this: ccl::Error, peer: usize) -> ccl::Error { <ccl::Error>::with_peer(this, peer) });
item!(fn kind(this: &ccl::Error) -> ccl::ErrorKind { <ccl::Error>::kind(this) });
item!(fn problem<'this>(this: &'this ccl::Error) -> &'this str { <ccl::Error>::problem(this) });
item!(fn remedy<'this>(this: &'this ccl::Error) -> &'this str { <ccl::Error>::remedy(this) });
item!(fn peer(this: &ccl::Error) -> Option<usize> { <ccl::Error>::peer(this) });
check!((it: ccl::Error) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq + std::fmt::Display + std::error::Error { it });

item!(use ccl::ErrorKind as _;);
check!(() -> ccl::ErrorKind { ccl::ErrorKind::InvalidArgument {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::InvalidSetting {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::Unavailable {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::System {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::Device {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::Mismatch {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::PeerLost {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::Protocol {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::Timeout {  } });
check!(() -> ccl::ErrorKind { ccl::ErrorKind::Aborted {  } });
check!((it: ccl::ErrorKind) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::F8E4M3 as _;);
check!(() -> ccl::F8E4M3 { <ccl::F8E4M3>::MAX });
item!(const fn from_bits(bits: u8) -> ccl::F8E4M3 { <ccl::F8E4M3>::from_bits(bits) });
item!(const fn to_bits(this: ccl::F8E4M3) -> u8 { <ccl::F8E4M3>::to_bits(this) });
item!(const fn from_f32(value: f32) -> ccl::F8E4M3 { <ccl::F8E4M3>::from_f32(value) });
item!(const fn to_f32(this: ccl::F8E4M3) -> f32 { <ccl::F8E4M3>::to_f32(this) });
check!((it: ccl::F8E4M3) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + ccl::Element + Clone + Copy + Default + bytemuck::Pod + bytemuck::Zeroable + PartialEq + PartialOrd + std::fmt::Debug + std::fmt::Display { it });
check!((it: f32) -> impl From<ccl::F8E4M3> { it });

item!(use ccl::F8E5M2 as _;);
check!(() -> ccl::F8E5M2 { <ccl::F8E5M2>::MAX });
item!(const fn from_bits(bits: u8) -> ccl::F8E5M2 { <ccl::F8E5M2>::from_bits(bits) });
item!(const fn to_bits(this: ccl::F8E5M2) -> u8 { <ccl::F8E5M2>::to_bits(this) });
item!(const fn from_f32(value: f32) -> ccl::F8E5M2 { <ccl::F8E5M2>::from_f32(value) });
item!(const fn to_f32(this: ccl::F8E5M2) -> f32 { <ccl::F8E5M2>::to_f32(this) });
check!((it: ccl::F8E5M2) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + ccl::Element + Clone + Copy + Default + bytemuck::Pod + bytemuck::Zeroable + PartialEq + PartialOrd + std::fmt::Debug + std::fmt::Display { it });
check!((it: f32) -> impl From<ccl::F8E5M2> { it });

item!(use ccl::HostBuffer as _;);
check!(<T>(it: ccl::HostBuffer<T>) -> impl Send where T: Send { it });
check!(<T>(it: ccl::HostBuffer<T>) -> impl Sync where T: Sync { it });
check!(<T>(it: ccl::HostBuffer<T>) -> impl Unpin where T: Unpin { it });
check!(<T>(it: ccl::HostBuffer<T>) -> impl std::panic::UnwindSafe where T: std::panic::UnwindSafe { it });
check!(<T>(it: ccl::HostBuffer<T>) -> impl std::panic::RefUnwindSafe where T: std::panic::RefUnwindSafe { it });
check!(<T: ccl::Element>(it: ccl::HostBuffer<T>) -> impl std::ops::Deref<Target = [T]> + std::ops::DerefMut + AsRef<[T]> + AsMut<[T]> + std::fmt::Debug { it });

item!(use ccl::HostElement as _;);
check!(<This: ccl::HostElement>(it: This) -> impl Sized + bytemuck::Pod + Send + Sync { it });
implement!(impl ccl::HostElement for Outside {
    });
check!(<T: ccl::Element>(it: T) -> impl ccl::HostElement { it });

item!(use ccl::IpFamily as _;);
check!(() -> ccl::IpFamily { ccl::IpFamily::V4 {  } });
check!(() -> ccl::IpFamily { ccl::IpFamily::V6 {  } });
check!((it: ccl::IpFamily) -> () { let (ccl::IpFamily::V4 { .. } | ccl::IpFamily::V6 { .. }) = it; });
check!((it: ccl::IpFamily) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::NameFilter as _;);
item!(fn matches(this: &ccl::NameFilter, name: &str) -> bool { <ccl::NameFilter>::matches(this, name) });
check!((it: ccl::NameFilter) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq + std::str::FromStr<Err = ccl::Error> + std::fmt::Display { it });

item!(use ccl::Op as _;);
check!(() -> ccl::Op { ccl::Op::Sum {  } });
check!(() -> ccl::Op { ccl::Op::Prod {  } });
check!(() -> ccl::Op { ccl::Op::Max {  } });
check!(() -> ccl::Op { ccl::Op::Min {  } });
check!(() -> ccl::Op { ccl::Op::Avg {  } });
check!((_0: ccl::Scalar) -> ccl::Op { ccl::Op::PreMulSum { 0: _0 } });
check!((_0: ccl::raw::CustomOp) -> ccl::Op { ccl::Op::Custom { 0: _0 } });
item!(const fn custom<R: ccl::Reduction>() -> ccl::Op { <ccl::Op>::custom::<R>() });
item!(const fn code(this: ccl::Op) -> u8 { <ccl::Op>::code(this) });
item!(const fn name(this: ccl::Op) -> &'static str { <ccl::Op>::name(this) });
check!((it: ccl::Op) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::Pending as _;);
item!(fn is_done<B: Send + 'static>(this: &ccl::Pending<'_, B>) -> bool { <ccl::Pending<'_, B>>::is_done(this) });
item!(fn wait<B: Send + 'static>(this: ccl::Pending<'_, B>) -> ccl::Result<B> { <ccl::Pending<'_, B>>::wait(this) });
item!(fn finish<B: Send + 'static>(this: ccl::Pending<'_, B>) -> (B, ccl::Result<()>) { <ccl::Pending<'_, B>>::finish(this) });
check!(<'a, B: Send + 'static>(it: ccl::Pending<'a, B>) -> impl Send { it });
check!(<B: Send + 'static>(it: ccl::Pending<'_, B>) -> impl Unpin + Future<Output = std::result::Result<B, ccl::Error>> + std::fmt::Debug { it });

item!(use ccl::Reduction as _;);
check!(<This: ccl::Reduction>() -> &'static str { <This as ccl::Reduction>::NAME });
item!(fn combine<This: ccl::Reduction>(left: <This as ccl::Reduction>::Element, right: <This as ccl::Reduction>::Element) -> <This as ccl::Reduction>::Element { <This as ccl::Reduction>::combine(left, right) });
check!(<This: ccl::Reduction>(it: This) -> impl Sized + 'static { it });
implement!(impl ccl::Reduction for Outside {
        type Element = u32;
        const NAME: &'static str = any();
        fn combine(left: <Self as ccl::Reduction>::Element, right: <Self as ccl::Reduction>::Element) -> <Self as ccl::Reduction>::Element { panic!() }
    });

item!(use ccl::Request as _;);
item!(fn all_reduce<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, op: ccl::Op) -> ccl::Request<'a> { <ccl::Request<'a>>::all_reduce::<T>(buffers, op) });
item!(fn reduce<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, op: ccl::Op, root: usize) -> ccl::Request<'a> { <ccl::Request<'a>>::reduce::<T>(buffers, op, root) });
item!(fn broadcast<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, root: usize) -> ccl::Request<'a> { <ccl::Request<'a>>::broadcast::<T>(buffers, root) });
item!(fn all_gather<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>) -> ccl::Request<'a> { <ccl::Request<'a>>::all_gather::<T>(buffers) });
item!(fn reduce_scatter<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, op: ccl::Op) -> ccl::Request<'a> { <ccl::Request<'a>>::reduce_scatter::<T>(buffers, op) });
item!(fn gather<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, root: usize) -> ccl::Request<'a> { <ccl::Request<'a>>::gather::<T>(buffers, root) });
item!(fn scatter<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, root: usize) -> ccl::Request<'a> { <ccl::Request<'a>>::scatter::<T>(buffers, root) });
item!(fn all_to_all<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>) -> ccl::Request<'a> { <ccl::Request<'a>>::all_to_all::<T>(buffers) });
item!(fn all_gather_v<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, counts: &[usize]) -> ccl::Request<'a> { <ccl::Request<'a>>::all_gather_v::<T>(buffers, counts) });
item!(fn reduce_scatter_v<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, counts: &[usize], op: ccl::Op) -> ccl::Request<'a> { <ccl::Request<'a>>::reduce_scatter_v::<T>(buffers, counts, op) });
item!(fn all_to_all_v<'a, T: ccl::HostElement>(buffers: impl ccl::Buffers<'a, T>, send_counts: &[usize], receive_counts: &[usize]) -> ccl::Request<'a> { <ccl::Request<'a>>::all_to_all_v::<T>(buffers, send_counts, receive_counts) });
item!(fn send<'a, T: ccl::HostElement>(data: &'a [T], peer: usize) -> ccl::Request<'a> { <ccl::Request<'a>>::send::<T>(data, peer) });
item!(fn receive<'a, T: ccl::HostElement>(data: &'a mut [T], peer: usize) -> ccl::Request<'a> { <ccl::Request<'a>>::receive::<T>(data, peer) });
item!(fn barrier<'a>() -> ccl::Request<'a> { <ccl::Request<'a>>::barrier() });
check!(<'a>(it: ccl::Request<'a>) -> impl Unpin + std::panic::RefUnwindSafe + std::fmt::Debug { it });

item!(use ccl::Result as _;);
check!(<T, E>(it: ccl::Result<T, E>) -> std::result::Result<T, E> { it });

item!(use ccl::Scalar as _;);
item!(fn from_bytes(data_type: ccl::DataType, bytes: &[u8]) -> Option<ccl::Scalar> { <ccl::Scalar>::from_bytes(data_type, bytes) });
item!(fn data_type(this: &ccl::Scalar) -> ccl::DataType { <ccl::Scalar>::data_type(this) });
item!(fn to_bytes(this: ccl::Scalar) -> [u8; 8] { <ccl::Scalar>::to_bytes(this) });
check!((it: ccl::Scalar) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash { it });
check!(<T: ccl::Element>(it: ccl::Scalar) -> impl From<T> { it });

item!(use ccl::Secret as _;);
item!(fn new(bytes: impl Into<Vec<u8>>) -> ccl::Secret { <ccl::Secret>::new(bytes) });
check!((it: ccl::Secret) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + PartialEq + Eq + std::fmt::Debug { it });

item!(use ccl::Settings as _;);
check!((it: ccl::Settings) -> Option<Vec<String>> { field!(it.transports) });
check!((it: ccl::Settings) -> Vec<std::path::PathBuf> { field!(it.plugins) });
check!((it: ccl::Settings) -> Option<std::time::Duration> { field!(it.timeout) });
check!((it: ccl::Settings) -> std::time::Duration { field!(it.peer_timeout) });
check!((it: ccl::Settings) -> std::time::Duration { field!(it.late_warning) });
check!((it: ccl::Settings) -> bool { field!(it.exit_on_failure) });
check!((it: ccl::Settings) -> bool { field!(it.reproducible) });
check!((it: ccl::Settings) -> bool { field!(it.host_device) });
check!((it: ccl::Settings) -> bool { field!(it.share_cuda_malloc) });
check!((it: ccl::Settings) -> Option<ccl::Secret> { field!(it.secret) });
check!((it: ccl::Settings) -> Option<String> { field!(it.comm_id) });
check!((it: ccl::Settings) -> bool { field!(it.p2p_disable) });
check!((it: ccl::Settings) -> bool { field!(it.shm_disable) });
check!((it: ccl::Settings) -> bool { field!(it.ib_disable) });
check!((it: ccl::Settings) -> Option<String> { field!(it.network) });
check!((it: ccl::Settings) -> Option<String> { field!(it.host_id) });
check!((it: ccl::Settings) -> Option<ccl::NameFilter> { field!(it.interfaces) });
check!((it: ccl::Settings) -> Option<ccl::IpFamily> { field!(it.family) });
check!((it: ccl::Settings) -> Option<String> { field!(it.ib_hca) });
check!((it: ccl::Settings) -> Option<u32> { field!(it.ib_gid_index) });
check!((it: ccl::Settings) -> Option<u32> { field!(it.min_ctas) });
check!((it: ccl::Settings) -> Option<u32> { field!(it.max_ctas) });
check!((it: ccl::Settings) -> Option<u32> { field!(it.socket_threads) });
check!((it: ccl::Settings) -> ccl::machine::Proximity { field!(it.gpudirect_level) });
check!((it: ccl::Settings) -> Option<u32> { field!(it.sockets) });
check!((it: ccl::Settings) -> ccl::CallFilter { field!(it.protocols) });
check!((it: ccl::Settings) -> ccl::CallFilter { field!(it.algorithms) });
check!((it: ccl::Settings) -> ccl::planning::Tuning { field!(it.tuning) });
check!((it: ccl::Settings) -> std::collections::BTreeMap<String, String> { field!(it.transport_variables) });
item!(fn from_env() -> ccl::Result<ccl::Settings> { <ccl::Settings>::from_env() });
item!(fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> ccl::Result<ccl::Settings> { <ccl::Settings>::from_lookup(lookup) });
item!(fn variables() -> ccl::Result<Vec<ccl::Variable>> { <ccl::Settings>::variables() });
item!(fn variable(name: &str) -> Option<String> { <ccl::Settings>::variable(name) });
item!(fn allows(this: &ccl::Settings, name: &str) -> bool { <ccl::Settings>::allows(this, name) });
item!(fn add_transport(this: &mut ccl::Settings, name: &str, open: impl Fn(&ccl::transports::Setup) -> ccl::Result<Box<dyn ccl::transports::Transport>> + Send + Sync + 'static) { <ccl::Settings>::add_transport(this, name, open) });
check!((it: ccl::Settings) -> impl Send + Sync + Unpin + Clone + std::fmt::Debug + PartialEq + Default { it });

item!(use ccl::UniqueId as _;);
check!(() -> usize { <ccl::UniqueId>::BYTES });
item!(fn new() -> ccl::Result<ccl::UniqueId> { <ccl::UniqueId>::new() });
item!(fn with_settings(settings: &ccl::Settings) -> ccl::Result<ccl::UniqueId> { <ccl::UniqueId>::with_settings(settings) });
item!(fn from_bytes(bytes: [u8; 128]) -> ccl::UniqueId { <ccl::UniqueId>::from_bytes(bytes) });
item!(fn to_bytes(this: ccl::UniqueId) -> [u8; 128] { <ccl::UniqueId>::to_bytes(this) });
check!((it: ccl::UniqueId) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + PartialEq + Eq + std::hash::Hash + std::fmt::Debug { it });

item!(use ccl::Variable as _;);
check!((it: ccl::Variable) -> String { field!(it.name) });
check!((it: ccl::Variable) -> String { field!(it.value) });
check!((it: ccl::Variable) -> String { field!(it.origin) });
check!((it: ccl::Variable) -> bool { field!(it.is_known) });
check!((it: ccl::Variable) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::bf16 as _;);

item!(use ccl::f16 as _;);

item!(use ccl::machine::Device as _;);
item!(fn name<'this>(this: &'this ccl::machine::Device) -> &'this str { <ccl::machine::Device>::name(this) });
item!(fn bus_id<'this>(this: &'this ccl::machine::Device) -> &'this str { <ccl::machine::Device>::bus_id(this) });
item!(fn numa_node(this: &ccl::machine::Device) -> Option<u32> { <ccl::machine::Device>::numa_node(this) });
item!(fn path_to(this: &ccl::machine::Device, other: &ccl::machine::Device) -> ccl::machine::Proximity { <ccl::machine::Device>::path_to(this, other) });
check!((it: ccl::machine::Device) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::machine::Machine as _;);
item!(fn discover() -> ccl::machine::Machine { <ccl::machine::Machine>::discover() });
item!(fn gpus<'this>(this: &'this ccl::machine::Machine) -> &'this [ccl::machine::Device] { <ccl::machine::Machine>::gpus(this) });
item!(fn nics<'this>(this: &'this ccl::machine::Machine) -> &'this [ccl::machine::Device] { <ccl::machine::Machine>::nics(this) });
check!((it: ccl::machine::Machine) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + std::fmt::Display { it });

item!(use ccl::machine::Proximity as _;);
check!(() -> ccl::machine::Proximity { ccl::machine::Proximity::SameCard {  } });
check!((_0: u8) -> ccl::machine::Proximity { ccl::machine::Proximity::NvLink { 0: _0 } });
check!(() -> ccl::machine::Proximity { ccl::machine::Proximity::PcieSwitch {  } });
check!(() -> ccl::machine::Proximity { ccl::machine::Proximity::HostBridge {  } });
check!(() -> ccl::machine::Proximity { ccl::machine::Proximity::NumaNode {  } });
check!(() -> ccl::machine::Proximity { ccl::machine::Proximity::OtherNode {  } });
check!((it: ccl::machine::Proximity) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash + PartialOrd + Ord { it });

item!(use ccl::planning::Across as _;);
check!(() -> ccl::planning::Across { ccl::planning::Across::Doubling {  } });
check!(() -> ccl::planning::Across { ccl::planning::Across::Binomial {  } });
check!(() -> ccl::planning::Across { ccl::planning::Across::Halving {  } });
check!(() -> ccl::planning::Across { ccl::planning::Across::Ring {  } });
check!(() -> ccl::planning::Across { ccl::planning::Across::Tree {  } });
check!((it: ccl::planning::Across) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash + PartialOrd + Ord { it });

item!(use ccl::planning::Algorithm as _;);
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::OneShot {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::TwoShot {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Star {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Ring {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Tree {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Binomial {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Doubling {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Halving {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Bruck {  } });
check!(() -> ccl::planning::Algorithm { ccl::planning::Algorithm::Pairwise {  } });
check!((_0: ccl::planning::Within, _1: ccl::planning::Across) -> ccl::planning::Algorithm { ccl::planning::Algorithm::TwoLevel { 0: _0, 1: _1 } });
item!(fn all() -> impl Iterator<Item = ccl::planning::Algorithm> + Clone { <ccl::planning::Algorithm>::all() });
item!(fn name(this: ccl::planning::Algorithm) -> &'static str { <ccl::planning::Algorithm>::name(this) });
item!(fn applies(this: ccl::planning::Algorithm, collective: ccl::raw::Collective, topology: &ccl::planning::Topology) -> bool { <ccl::planning::Algorithm>::applies(this, collective, topology) });
item!(fn reduces_in_rank_order(this: ccl::planning::Algorithm) -> bool { <ccl::planning::Algorithm>::reduces_in_rank_order(this) });
item!(fn schedule(this: ccl::planning::Algorithm, collective: ccl::raw::Collective, root: usize, topology: &ccl::planning::Topology, rank: usize) { _ = <ccl::planning::Algorithm>::schedule(this, collective, root, topology, rank); });
check!((it: ccl::planning::Algorithm) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash + PartialOrd + Ord + std::fmt::Display + std::str::FromStr<Err = ccl::Error> { it });

item!(use ccl::planning::Candidate as _;);
check!((it: ccl::planning::Candidate) -> ccl::planning::Plan { field!(it.plan) });
check!((it: ccl::planning::Candidate) -> std::time::Duration { field!(it.time) });
check!((it: ccl::planning::Candidate) -> bool { field!(it.has_many_peers) });
check!((it: ccl::planning::Candidate) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::planning::LinkSpeed as _;);
check!((it: ccl::planning::LinkSpeed) -> Option<u32> { field!(it.latency_ns) });
check!((it: ccl::planning::LinkSpeed) -> Option<u32> { field!(it.overhead_ns) });
check!((it: ccl::planning::LinkSpeed) -> Option<u32> { field!(it.bytes_per_us) });
item!(fn applied_to(this: ccl::planning::LinkSpeed, cost: ccl::transports::LinkCost) -> ccl::transports::LinkCost { <ccl::planning::LinkSpeed>::applied_to(this, cost) });
check!((it: ccl::planning::LinkSpeed) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + Default + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::planning::Plan as _;);
check!((it: ccl::planning::Plan) -> ccl::planning::Algorithm { field!(it.algorithm) });
check!((it: ccl::planning::Plan) -> usize { field!(it.chunk_bytes) });
check!((it: ccl::planning::Plan) -> u8 { field!(it.stripes) });
check!((it: ccl::planning::Plan) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::planning::Planner as _;);
item!(fn new(topology: std::sync::Arc<ccl::planning::Topology>) -> ccl::planning::Planner { <ccl::planning::Planner>::new(topology) });
item!(fn reproducible(this: ccl::planning::Planner) -> ccl::planning::Planner { <ccl::planning::Planner>::reproducible(this) });
item!(fn is_reproducible(this: &ccl::planning::Planner) -> bool { <ccl::planning::Planner>::is_reproducible(this) });
item!(fn with_rules(this: ccl::planning::Planner, rules: &[ccl::planning::Rule]) -> ccl::planning::Planner { <ccl::planning::Planner>::with_rules(this, rules) });
item!(fn restricted(this: ccl::planning::Planner, allowed: impl Fn(ccl::raw::Collective, ccl::planning::Algorithm) -> bool) -> ccl::planning::Planner { <ccl::planning::Planner>::restricted(this, allowed) });
item!(fn with_algorithm(this: ccl::planning::Planner, algorithm: ccl::planning::Algorithm) -> ccl::planning::Planner { <ccl::planning::Planner>::with_algorithm(this, algorithm) });
item!(fn topology<'this>(this: &'this ccl::planning::Planner) -> &'this std::sync::Arc<ccl::planning::Topology> { <ccl::planning::Planner>::topology(this) });
item!(fn plan(this: &ccl::planning::Planner, call: &ccl::raw::Call) -> ccl::planning::Plan { <ccl::planning::Planner>::plan(this, call) });
item!(fn candidates(this: &ccl::planning::Planner, call: &ccl::raw::Call) -> Vec<ccl::planning::Candidate> { <ccl::planning::Planner>::candidates(this, call) });
item!(fn predict(this: &ccl::planning::Planner, call: &ccl::raw::Call) -> std::time::Duration { <ccl::planning::Planner>::predict(this, call) });
check!((it: ccl::planning::Planner) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug { it });

item!(use ccl::planning::Rule as _;);
check!((it: ccl::planning::Rule) -> ccl::raw::Collective { field!(it.collective) });
check!((it: ccl::planning::Rule) -> usize { field!(it.ranks) });
check!((it: ccl::planning::Rule) -> usize { field!(it.hosts) });
check!((it: ccl::planning::Rule) -> usize { field!(it.max_bytes) });
check!((it: ccl::planning::Rule) -> ccl::planning::Algorithm { field!(it.algorithm) });
item!(fn new(collective: ccl::raw::Collective, ranks: usize, hosts: usize, algorithm: ccl::planning::Algorithm) -> ccl::planning::Rule { <ccl::planning::Rule>::new(collective, ranks, hosts, algorithm) });
check!((it: ccl::planning::Rule) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::planning::Topology as _;);
item!(fn new(hosts: &[[u8; 16]], within: ccl::transports::LinkCost, across: ccl::transports::LinkCost) -> ccl::planning::Topology { <ccl::planning::Topology>::new(hosts, within, across) });
item!(fn with_proximity(this: ccl::planning::Topology, path: impl Fn(usize, usize) -> ccl::machine::Proximity) -> ccl::planning::Topology { <ccl::planning::Topology>::with_proximity(this, path) });
item!(fn with_speeds(this: ccl::planning::Topology, within: ccl::planning::LinkSpeed, across: ccl::planning::LinkSpeed) -> ccl::planning::Topology { <ccl::planning::Topology>::with_speeds(this, within, across) });
item!(fn with_nics_per_host(this: ccl::planning::Topology, nics: usize) -> ccl::planning::Topology { <ccl::planning::Topology>::with_nics_per_host(this, nics) });
item!(fn with_ranks_per_core(this: ccl::planning::Topology, ranks: usize) -> ccl::planning::Topology { <ccl::planning::Topology>::with_ranks_per_core(this, ranks) });
item!(fn ranks(this: &ccl::planning::Topology) -> usize { <ccl::planning::Topology>::ranks(this) });
item!(fn hosts(this: &ccl::planning::Topology) -> usize { <ccl::planning::Topology>::hosts(this) });
item!(fn host_of(this: &ccl::planning::Topology, rank: usize) -> usize { <ccl::planning::Topology>::host_of(this, rank) });
item!(fn within(this: &ccl::planning::Topology) -> ccl::transports::LinkCost { <ccl::planning::Topology>::within(this) });
item!(fn across(this: &ccl::planning::Topology) -> ccl::transports::LinkCost { <ccl::planning::Topology>::across(this) });
item!(fn cost(this: &ccl::planning::Topology, a: usize, b: usize) -> ccl::transports::LinkCost { <ccl::planning::Topology>::cost(this, a, b) });
item!(fn ranks_per_core(this: &ccl::planning::Topology) -> usize { <ccl::planning::Topology>::ranks_per_core(this) });
item!(fn nics_per_host(this: &ccl::planning::Topology) -> usize { <ccl::planning::Topology>::nics_per_host(this) });
check!((it: ccl::planning::Topology) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::planning::Tuning as _;);
check!((it: ccl::planning::Tuning) -> ccl::planning::LinkSpeed { field!(it.within) });
check!((it: ccl::planning::Tuning) -> ccl::planning::LinkSpeed { field!(it.across) });
check!((it: ccl::planning::Tuning) -> Vec<ccl::planning::Rule> { field!(it.rules) });
check!((it: ccl::planning::Tuning) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + Default + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::planning::Within as _;);
check!(() -> ccl::planning::Within { ccl::planning::Within::Star {  } });
check!(() -> ccl::planning::Within { ccl::planning::Within::Direct {  } });
check!(() -> ccl::planning::Within { ccl::planning::Within::Ring {  } });
check!((it: ccl::planning::Within) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash + PartialOrd + Ord { it });

item!(use ccl::planning::gpu_planner as _;);
item!(fn gpu_planner(topology: ccl::planning::Topology, settings: &ccl::Settings) -> ccl::planning::Planner { ccl::planning::gpu_planner(topology, settings) });

item!(use ccl::planning::host_planner as _;);
item!(fn host_planner(topology: ccl::planning::Topology, settings: &ccl::Settings) -> ccl::planning::Planner { ccl::planning::host_planner(topology, settings) });

item!(use ccl::raw::Call as _;);
check!((it: ccl::raw::Call) -> ccl::raw::Collective { field!(it.collective) });
check!((it: ccl::raw::Call) -> ccl::DataType { field!(it.data_type) });
check!((it: ccl::raw::Call) -> ccl::raw::Counts { field!(it.counts) });
check!((it: ccl::raw::Call) -> ccl::Op { field!(it.op) });
check!((it: ccl::raw::Call) -> usize { field!(it.root) });
item!(fn new(collective: ccl::raw::Collective, data_type: ccl::DataType, counts: ccl::raw::Counts) -> ccl::raw::Call { <ccl::raw::Call>::new(collective, data_type, counts) });
item!(fn barrier() -> ccl::raw::Call { <ccl::raw::Call>::barrier() });
item!(fn with_op(this: ccl::raw::Call, op: ccl::Op) -> ccl::raw::Call { <ccl::raw::Call>::with_op(this, op) });
item!(fn with_root(this: ccl::raw::Call, root: usize) -> ccl::raw::Call { <ccl::raw::Call>::with_root(this, root) });
item!(fn uses(this: &ccl::raw::Call, side: ccl::raw::Side, rank: usize) -> bool { <ccl::raw::Call>::uses(this, side, rank) });
item!(fn len(this: &ccl::raw::Call, side: ccl::raw::Side, rank: usize, ranks: usize) -> usize { <ccl::raw::Call>::len(this, side, rank, ranks) });
item!(fn check(this: &ccl::raw::Call, rank: usize, ranks: usize) -> ccl::Result<()> { <ccl::raw::Call>::check(this, rank, ranks) });
check!((it: ccl::raw::Call) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::raw::Collective as _;);
check!(() -> ccl::raw::Collective { ccl::raw::Collective::AllReduce {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::Reduce {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::Broadcast {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::AllGather {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::ReduceScatter {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::Gather {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::Scatter {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::AllToAll {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::Barrier {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::Send {  } });
check!(() -> ccl::raw::Collective { ccl::raw::Collective::Receive {  } });
check!(() -> &'static [ccl::raw::Collective] { <ccl::raw::Collective>::ALL });
item!(const fn name(this: ccl::raw::Collective) -> &'static str { <ccl::raw::Collective>::name(this) });
item!(const fn reduces(this: ccl::raw::Collective) -> bool { <ccl::raw::Collective>::reduces(this) });
item!(const fn is_rooted(this: ccl::raw::Collective) -> bool { <ccl::raw::Collective>::is_rooted(this) });
item!(const fn is_point_to_point(this: ccl::raw::Collective) -> bool { <ccl::raw::Collective>::is_point_to_point(this) });
item!(const fn is_per_rank(this: ccl::raw::Collective, side: ccl::raw::Side) -> bool { <ccl::raw::Collective>::is_per_rank(this, side) });
check!((it: ccl::raw::Collective) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash + PartialOrd + Ord + std::fmt::Display + std::str::FromStr<Err = ccl::Error> { it });

item!(use ccl::raw::Counts as _;);
check!((_0: usize) -> ccl::raw::Counts { ccl::raw::Counts::Even { 0: _0 } });
check!((_0: std::sync::Arc<[usize]>) -> ccl::raw::Counts { ccl::raw::Counts::PerRank { 0: _0 } });
check!((_send: std::sync::Arc<[usize]>, _receive: std::sync::Arc<[usize]>) -> ccl::raw::Counts { ccl::raw::Counts::PerPair { send: _send, receive: _receive } });
item!(fn per_rank(counts: &[usize]) -> ccl::raw::Counts { <ccl::raw::Counts>::per_rank(counts) });
item!(fn per_pair(send: &[usize], receive: &[usize]) -> ccl::raw::Counts { <ccl::raw::Counts>::per_pair(send, receive) });
item!(fn segment(this: &ccl::raw::Counts, side: ccl::raw::Side, index: usize) -> std::ops::Range<usize> { <ccl::raw::Counts>::segment(this, side, index) });
item!(fn longest(this: &ccl::raw::Counts) -> usize { <ccl::raw::Counts>::longest(this) });
check!((it: ccl::raw::Counts) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::raw::CustomOp as _;);
item!(const fn name(this: ccl::raw::CustomOp) -> &'static str { <ccl::raw::CustomOp>::name(this) });
item!(fn element(this: ccl::raw::CustomOp) -> std::any::TypeId { <ccl::raw::CustomOp>::element(this) });
check!((it: ccl::raw::CustomOp) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + PartialEq + Eq + std::hash::Hash + std::fmt::Debug { it });

item!(use ccl::raw::MAX_GROUP_CALLS as _;);
const _: usize = ccl::raw::MAX_GROUP_CALLS;

item!(use ccl::raw::MAX_RANKS as _;);
const _: usize = ccl::raw::MAX_RANKS;

item!(use ccl::raw::RawBuffers as _;);
check!((_input: *const u8, _output: *mut u8) -> ccl::raw::RawBuffers { ccl::raw::RawBuffers { input: _input, output: _output } });
check!(() -> ccl::raw::RawBuffers { <ccl::raw::RawBuffers>::NONE });
item!(fn in_place(data: *mut u8, call: &ccl::raw::Call, rank: usize) -> ccl::raw::RawBuffers { <ccl::raw::RawBuffers>::in_place(data, call, rank) });
item!(fn check(this: &ccl::raw::RawBuffers, call: &ccl::raw::Call, rank: usize, ranks: usize) -> ccl::Result<bool> { <ccl::raw::RawBuffers>::check(this, call, rank, ranks) });
check!((it: ccl::raw::RawBuffers) -> impl Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::raw::Side as _;);
check!(() -> ccl::raw::Side { ccl::raw::Side::Input {  } });
check!(() -> ccl::raw::Side { ccl::raw::Side::Output {  } });
check!((it: ccl::raw::Side) -> () { let (ccl::raw::Side::Input { .. } | ccl::raw::Side::Output { .. }) = it; });
check!((it: ccl::raw::Side) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::transports::Arrival as _;);
check!((_signature: ccl::transports::Signature, _data: *const u8, _len: usize) -> ccl::transports::Arrival { ccl::transports::Arrival { signature: _signature, data: _data, len: _len } });
check!((it: ccl::transports::Arrival) -> impl Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug { it });

item!(use ccl::transports::Borrow as _;);
check!(() -> ccl::transports::Borrow { ccl::transports::Borrow::No {  } });
check!(() -> ccl::transports::Borrow { ccl::transports::Borrow::Briefly {  } });
check!(() -> ccl::transports::Borrow { ccl::transports::Borrow::UntilFlushed {  } });
check!((it: ccl::transports::Borrow) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl::transports::Catalog as _;);
item!(fn load(settings: &ccl::Settings) -> ccl::Result<ccl::transports::Catalog> { <ccl::transports::Catalog>::load(settings) });
item!(fn names<'this>(this: &'this ccl::transports::Catalog) -> impl Iterator<Item = &'this str> { <ccl::transports::Catalog>::names(this) });
item!(fn file<'this>(this: &'this ccl::transports::Catalog, name: &str) -> Option<&'this std::path::Path> { <ccl::transports::Catalog>::file(this, name) });
item!(fn open(this: &ccl::transports::Catalog, name: &str, identity: &ccl::transports::Identity) -> ccl::Result<Box<dyn ccl::transports::Transport>> { <ccl::transports::Catalog>::open(this, name, identity) });
check!((it: ccl::transports::Catalog) -> impl Unpin + std::fmt::Debug { it });

item!(use ccl::transports::Identity as _;);
check!((it: ccl::transports::Identity) -> usize { field!(it.rank) });
check!((it: ccl::transports::Identity) -> usize { field!(it.size) });
check!((it: ccl::transports::Identity) -> [u8; 16] { field!(it.host) });
check!((it: ccl::transports::Identity) -> [u8; 16] { field!(it.secret) });
item!(fn new(rank: usize, size: usize, host: [u8; 16], secret: [u8; 16]) -> ccl::transports::Identity { <ccl::transports::Identity>::new(rank, size, host, secret) });
item!(fn ticket(this: &ccl::transports::Identity, peer: usize, channel: u8) -> ccl::transports::Ticket { <ccl::transports::Identity>::ticket(this, peer, channel) });
item!(fn admit(this: &ccl::transports::Identity, ticket: &ccl::transports::Ticket) -> Option<(usize, u8)> { <ccl::transports::Identity>::admit(this, ticket) });
check!((it: ccl::transports::Identity) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug { it });

item!(use ccl::transports::LinkClass as _;);
check!(() -> ccl::transports::LinkClass { ccl::transports::LinkClass::SameCard {  } });
check!(() -> ccl::transports::LinkClass { ccl::transports::LinkClass::NvLink {  } });
check!(() -> ccl::transports::LinkClass { ccl::transports::LinkClass::Pcie {  } });
check!(() -> ccl::transports::LinkClass { ccl::transports::LinkClass::HostMemory {  } });
check!(() -> ccl::transports::LinkClass { ccl::transports::LinkClass::Network {  } });
check!((it: ccl::transports::LinkClass) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash + PartialOrd + Ord { it });

item!(use ccl::transports::LinkCost as _;);
check!((it: ccl::transports::LinkCost) -> ccl::transports::LinkClass { field!(it.class) });
check!((it: ccl::transports::LinkCost) -> u32 { field!(it.latency_ns) });
check!((it: ccl::transports::LinkCost) -> u32 { field!(it.overhead_ns) });
check!((it: ccl::transports::LinkCost) -> u32 { field!(it.bytes_per_us) });
check!((it: ccl::transports::LinkCost) -> u32 { field!(it.max_message) });
check!((it: ccl::transports::LinkCost) -> u32 { field!(it.best_message) });
check!((it: ccl::transports::LinkCost) -> u8 { field!(it.stripes) });
item!(const fn typical(class: ccl::transports::LinkClass) -> ccl::transports::LinkCost { <ccl::transports::LinkCost>::typical(class) });
check!((it: ccl::transports::LinkCost) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + PartialEq + Eq + std::hash::Hash { it });

item!(use ccl::transports::LinkId as _;);
check!((it: ccl::transports::LinkId) -> usize { it });

item!(use ccl::transports::MIN_LINK_DEPTH as _;);
const _: usize = ccl::transports::MIN_LINK_DEPTH;

item!(use ccl::transports::MIN_MESSAGE_LIMIT as _;);
const _: usize = ccl::transports::MIN_MESSAGE_LIMIT;

item!(use ccl::transports::Open as _;);
check!(<This: ccl::transports::Open>() -> &'static std::ffi::CStr { <This as ccl::transports::Open>::NAME });
item!(fn open<This: ccl::transports::Open>(setup: &ccl::transports::Setup) -> ccl::Result<This> { <This as ccl::transports::Open>::open(setup) });
check!(<This: ccl::transports::Open>(it: This) -> impl Sized + ccl::transports::Transport + Sized { it });

item!(use ccl::transports::Region as _;);
check!((it: ccl::transports::Region) -> *mut u8 { field!(it.data) });
check!((it: ccl::transports::Region) -> usize { field!(it.len) });
check!((it: ccl::transports::Region) -> bool { field!(it.on_device) });
check!((it: ccl::transports::Region) -> Option<(i32, u64)> { field!(it.dma_buf) });
item!(fn host(data: *mut u8, len: usize) -> ccl::transports::Region { <ccl::transports::Region>::host(data, len) });
item!(fn device(data: *mut u8, len: usize, dma_buf: Option<(i32, u64)>) -> ccl::transports::Region { <ccl::transports::Region>::device(data, len, dma_buf) });
check!((it: ccl::transports::Region) -> impl Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug { it });

item!(use ccl::transports::Registration as _;);
check!((it: ccl::transports::Registration) -> Box<dyn Send + Sync> { it });

item!(use ccl::transports::Setup as _;);
item!(fn new(identity: ccl::transports::Identity, listen: impl IntoIterator<Item = std::net::IpAddr>) -> ccl::transports::Setup { <ccl::transports::Setup>::new(identity, listen) });
item!(fn with_setting(this: ccl::transports::Setup, name: &str, value: impl std::string::ToString) -> ccl::transports::Setup { <ccl::transports::Setup>::with_setting(this, name, value) });
item!(fn identity<'this>(this: &'this ccl::transports::Setup) -> &'this ccl::transports::Identity { <ccl::transports::Setup>::identity(this) });
item!(fn listen<'this>(this: &'this ccl::transports::Setup) -> &'this [std::net::IpAddr] { <ccl::transports::Setup>::listen(this) });
item!(fn setting<'this>(this: &'this ccl::transports::Setup, name: &str) -> Option<&'this str> { <ccl::transports::Setup>::setting(this, name) });
check!((it: ccl::transports::Setup) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug { it });

item!(use ccl::transports::Signature as _;);
item!(fn new(call: &ccl::raw::Call, sequence: u32) -> ccl::transports::Signature { <ccl::transports::Signature>::new(call, sequence) });
item!(fn for_segment(this: ccl::transports::Signature, call: &ccl::raw::Call, side: ccl::raw::Side, segment: usize) -> ccl::transports::Signature { <ccl::transports::Signature>::for_segment(this, call, side, segment) });
item!(fn sequence(this: &ccl::transports::Signature) -> u32 { <ccl::transports::Signature>::sequence(this) });
check!((it: ccl::transports::Signature) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + Default + PartialEq + Eq + bytemuck::Pod + bytemuck::Zeroable + std::fmt::Display { it });

item!(use ccl::transports::Ticket as _;);
check!((it: ccl::transports::Ticket) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Copy + std::fmt::Debug + bytemuck::Pod + bytemuck::Zeroable { it });

item!(use ccl::transports::Transport as _;);
item!(fn name<'this, This: ccl::transports::Transport>(this: &'this This) -> &'this str { <This as ccl::transports::Transport>::name(this) });
item!(fn address<This: ccl::transports::Transport>(this: &This) -> Vec<u8> { <This as ccl::transports::Transport>::address(this) });
item!(fn reach<This: ccl::transports::Transport>(this: &This, address: &[u8]) -> Option<ccl::transports::LinkCost> { <This as ccl::transports::Transport>::reach(this, address) });
item!(fn connect<This: ccl::transports::Transport>(this: &mut This, peer: usize, channel: u8, address: &[u8]) -> ccl::Result<ccl::transports::LinkId> { <This as ccl::transports::Transport>::connect(this, peer, channel, address) });
item!(fn reserve<This: ccl::transports::Transport>(this: &mut This, link: ccl::transports::LinkId, len: usize) -> ccl::Result<Option<std::ptr::NonNull<u8>>> { <This as ccl::transports::Transport>::reserve(this, link, len) });
item!(fn borrows<This: ccl::transports::Transport>(this: &This, link: ccl::transports::LinkId, data: *const u8, len: usize) -> ccl::transports::Borrow { <This as ccl::transports::Transport>::borrows(this, link, data, len) });
item!(unsafe fn send<This: ccl::transports::Transport>(this: &mut This, link: ccl::transports::LinkId, signature: ccl::transports::Signature, data: *const u8, len: usize) -> ccl::Result<()> { <This as ccl::transports::Transport>::send(this, link, signature, data, len) });
item!(unsafe fn receive<This: ccl::transports::Transport>(this: &mut This, link: ccl::transports::LinkId, target: Option<std::ptr::NonNull<[u8]>>) -> ccl::Result<Option<ccl::transports::Arrival>> { <This as ccl::transports::Transport>::receive(this, link, target) });
item!(fn release<This: ccl::transports::Transport>(this: &mut This, link: ccl::transports::LinkId) -> ccl::Result<()> { <This as ccl::transports::Transport>::release(this, link) });
item!(fn flush<This: ccl::transports::Transport>(this: &mut This, link: ccl::transports::LinkId) -> ccl::Result<bool> { <This as ccl::transports::Transport>::flush(this, link) });
item!(fn progress<This: ccl::transports::Transport>(this: &mut This) -> ccl::Result<()> { <This as ccl::transports::Transport>::progress(this) });
item!(fn arm<This: ccl::transports::Transport>(this: &mut This) -> ccl::Result<Option<i32>> { <This as ccl::transports::Transport>::arm(this) });
item!(unsafe fn register<This: ccl::transports::Transport>(this: &mut This, region: ccl::transports::Region) -> ccl::Result<Option<ccl::transports::Registration>> { <This as ccl::transports::Transport>::register(this, region) });
item!(fn cancel<This: ccl::transports::Transport>(this: &mut This) { <This as ccl::transports::Transport>::cancel(this) });
check!(<This: ccl::transports::Transport>(it: This) -> impl Sized + Send { it });
check!((_: &dyn ccl::transports::Transport) -> () {  });
implement!(unsafe impl ccl::transports::Transport for Outside {
        fn name(self: &Self) -> &str { panic!() }
        fn address(self: &Self) -> Vec<u8> { panic!() }
        fn reach(self: &Self, address: &[u8]) -> Option<ccl::transports::LinkCost> { panic!() }
        fn connect(self: &mut Self, peer: usize, channel: u8, address: &[u8]) -> ccl::Result<ccl::transports::LinkId> { panic!() }
        fn reserve(self: &mut Self, link: ccl::transports::LinkId, len: usize) -> ccl::Result<Option<std::ptr::NonNull<u8>>> { panic!() }
        unsafe fn send(self: &mut Self, link: ccl::transports::LinkId, signature: ccl::transports::Signature, data: *const u8, len: usize) -> ccl::Result<()> { panic!() }
        unsafe fn receive(self: &mut Self, link: ccl::transports::LinkId, target: Option<std::ptr::NonNull<[u8]>>) -> ccl::Result<Option<ccl::transports::Arrival>> { panic!() }
        fn release(self: &mut Self, link: ccl::transports::LinkId) -> ccl::Result<()> { panic!() }
        fn flush(self: &mut Self, link: ccl::transports::LinkId) -> ccl::Result<bool> { panic!() }
        fn progress(self: &mut Self) -> ccl::Result<()> { panic!() }
    });
implement!(unsafe impl ccl::transports::Transport for Outside {
        fn name(self: &Self) -> &str { panic!() }
        fn address(self: &Self) -> Vec<u8> { panic!() }
        fn reach(self: &Self, address: &[u8]) -> Option<ccl::transports::LinkCost> { panic!() }
        fn connect(self: &mut Self, peer: usize, channel: u8, address: &[u8]) -> ccl::Result<ccl::transports::LinkId> { panic!() }
        fn reserve(self: &mut Self, link: ccl::transports::LinkId, len: usize) -> ccl::Result<Option<std::ptr::NonNull<u8>>> { panic!() }
        fn borrows(self: &Self, link: ccl::transports::LinkId, data: *const u8, len: usize) -> ccl::transports::Borrow { panic!() }
        unsafe fn send(self: &mut Self, link: ccl::transports::LinkId, signature: ccl::transports::Signature, data: *const u8, len: usize) -> ccl::Result<()> { panic!() }
        unsafe fn receive(self: &mut Self, link: ccl::transports::LinkId, target: Option<std::ptr::NonNull<[u8]>>) -> ccl::Result<Option<ccl::transports::Arrival>> { panic!() }
        fn release(self: &mut Self, link: ccl::transports::LinkId) -> ccl::Result<()> { panic!() }
        fn flush(self: &mut Self, link: ccl::transports::LinkId) -> ccl::Result<bool> { panic!() }
        fn progress(self: &mut Self) -> ccl::Result<()> { panic!() }
        fn arm(self: &mut Self) -> ccl::Result<Option<i32>> { panic!() }
        unsafe fn register(self: &mut Self, region: ccl::transports::Region) -> ccl::Result<Option<ccl::transports::Registration>> { panic!() }
        fn cancel(self: &mut Self) { panic!() }
    });
