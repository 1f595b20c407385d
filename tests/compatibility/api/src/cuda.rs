// Written by generate.py. A change here breaks the release's users.

item!(fn build_gpu(this: ccl::Builder, device: &ccl::gpu::Device) -> ccl::Result<ccl::gpu::GpuCommunicator> { <ccl::Builder>::build_gpu(this, device) });
item!(fn start_gpu(this: ccl::Builder, device: &ccl::gpu::Device) -> ccl::Connecting<ccl::gpu::GpuCommunicator> { <ccl::Builder>::start_gpu(this, device) });

item!(use ccl::gpu::ARCHITECTURES as _;);
const _: &str = ccl::gpu::ARCHITECTURES;

item!(use ccl::gpu::AsStream as _;);
item!(fn as_raw<This: ccl::gpu::AsStream>(this: &This) -> ccl::gpu::RawStream { <This as ccl::gpu::AsStream>::as_raw(this) });
check!((_: &dyn ccl::gpu::AsStream) -> () {  });
implement!(unsafe impl ccl::gpu::AsStream for Outside {
        fn as_raw(self: &Self) -> ccl::gpu::RawStream { panic!() }
    });
check!((it: ccl::gpu::cust::stream::Stream) -> impl ccl::gpu::AsStream { it });
check!((it: ccl::gpu::Stream) -> impl ccl::gpu::AsStream { it });

item!(use ccl::gpu::Device as _;);
item!(fn new(ordinal: usize) -> ccl::Result<ccl::gpu::Device> { <ccl::gpu::Device>::new(ordinal) });
item!(fn current() -> ccl::Result<ccl::gpu::Device> { <ccl::gpu::Device>::current() });
item!(fn current_context() -> ccl::Result<Option<*mut std::ffi::c_void>> { <ccl::gpu::Device>::current_context() });
item!(unsafe fn from_context(context: *mut std::ffi::c_void) -> ccl::Result<ccl::gpu::Device> { <ccl::gpu::Device>::from_context(context) });
item!(fn context(this: &ccl::gpu::Device) -> *mut std::ffi::c_void { <ccl::gpu::Device>::context(this) });
item!(fn ordinal(this: &ccl::gpu::Device) -> usize { <ccl::gpu::Device>::ordinal(this) });
item!(fn name(this: &ccl::gpu::Device) -> String { <ccl::gpu::Device>::name(this) });
item!(fn bus_id(this: &ccl::gpu::Device) -> String { <ccl::gpu::Device>::bus_id(this) });
item!(fn capability(this: &ccl::gpu::Device) -> (u32, u32) { <ccl::gpu::Device>::capability(this) });
item!(fn memory(this: &ccl::gpu::Device) -> ccl::Result<(usize, usize)> { <ccl::gpu::Device>::memory(this) });
item!(fn enter<'this>(this: &'this ccl::gpu::Device) -> ccl::Result<ccl::gpu::Entered<'this>> { <ccl::gpu::Device>::enter(this) });
check!((it: ccl::gpu::Device) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug { it });

item!(use ccl::gpu::DeviceMemory as _;);
item!(fn as_raw<T, This: ccl::gpu::DeviceMemory<T>>(this: &This) -> (*mut T, usize) { <This as ccl::gpu::DeviceMemory<T>>::as_raw(this) });
check!(<T, This: ccl::gpu::DeviceMemory<T>>(it: This) -> impl Sized + Send + 'static { it });
check!(<T>(_: &dyn ccl::gpu::DeviceMemory<T>) -> () {  });
implement!(unsafe impl<T> ccl::gpu::DeviceMemory<T> for Outside {
        fn as_raw(self: &Self) -> (*mut T, usize) { panic!() }
    });
check!(<T: ccl::Element + ccl::gpu::cust::memory::DeviceCopy>(it: ccl::gpu::cust::memory::DeviceBuffer<T>) -> impl ccl::gpu::DeviceMemory<T> { it });
check!(<T: ccl::Element>(it: ccl::gpu::GpuBuffer<T>) -> impl ccl::gpu::DeviceMemory<T> { it });

item!(use ccl::gpu::Entered as _;);
check!(<'a>(it: ccl::gpu::Entered<'a>) -> impl Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + std::fmt::Debug { it });

item!(use ccl::gpu::GpuBuffer as _;);
item!(fn zeroed<T: ccl::Element>(device: &ccl::gpu::Device, len: usize) -> ccl::Result<ccl::gpu::GpuBuffer<T>> { <ccl::gpu::GpuBuffer<T>>::zeroed(device, len) });
item!(fn from_slice<T: ccl::Element>(device: &ccl::gpu::Device, values: &[T]) -> ccl::Result<ccl::gpu::GpuBuffer<T>> { <ccl::gpu::GpuBuffer<T>>::from_slice(device, values) });
item!(fn write<T: ccl::Element>(this: &mut ccl::gpu::GpuBuffer<T>, values: &[T]) -> ccl::Result<()> { <ccl::gpu::GpuBuffer<T>>::write(this, values) });
item!(fn to_vec<T: ccl::Element>(this: &ccl::gpu::GpuBuffer<T>) -> ccl::Result<Vec<T>> { <ccl::gpu::GpuBuffer<T>>::to_vec(this) });
item!(fn len<T: ccl::Element>(this: &ccl::gpu::GpuBuffer<T>) -> usize { <ccl::gpu::GpuBuffer<T>>::len(this) });
item!(fn is_empty<T: ccl::Element>(this: &ccl::gpu::GpuBuffer<T>) -> bool { <ccl::gpu::GpuBuffer<T>>::is_empty(this) });
item!(fn as_ptr<T: ccl::Element>(this: &ccl::gpu::GpuBuffer<T>) -> *mut T { <ccl::gpu::GpuBuffer<T>>::as_ptr(this) });
check!(<T>(it: ccl::gpu::GpuBuffer<T>) -> impl Send where T: Send { it });
check!(<T>(it: ccl::gpu::GpuBuffer<T>) -> impl Sync where T: Sync { it });
check!(<T>(it: ccl::gpu::GpuBuffer<T>) -> impl Unpin where T: Unpin { it });
check!(<T>(it: ccl::gpu::GpuBuffer<T>) -> impl std::panic::UnwindSafe where T: std::panic::UnwindSafe { it });
check!(<T>(it: ccl::gpu::GpuBuffer<T>) -> impl std::panic::RefUnwindSafe where T: std::panic::RefUnwindSafe { it });
check!(<T: ccl::Element>(it: ccl::gpu::GpuBuffer<T>) -> impl ccl::gpu::DeviceMemory<T> + std::fmt::Debug { it });

item!(use ccl::gpu::GpuBuffers as _;);
check!(<T: ccl::Element, Arrangement, This: ccl::gpu::GpuBuffers<T, Arrangement>>(it: This) -> impl Sized + Send + 'static { it });
check!(<T: ccl::Element, Arrangement>(_: &dyn ccl::gpu::GpuBuffers<T, Arrangement>) -> () {  });

item!(use ccl::gpu::GpuCommunicator as _;);
item!(fn all_reduce<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, op: ccl::Op, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::all_reduce::<T, A, B>(this, buffers, op, stream) });
item!(fn reduce<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, op: ccl::Op, root: usize, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::reduce::<T, A, B>(this, buffers, op, root, stream) });
item!(fn broadcast<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, root: usize, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::broadcast::<T, A, B>(this, buffers, root, stream) });
item!(fn all_gather<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::all_gather::<T, A, B>(this, buffers, stream) });
item!(fn reduce_scatter<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, op: ccl::Op, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::reduce_scatter::<T, A, B>(this, buffers, op, stream) });
item!(fn gather<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, root: usize, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::gather::<T, A, B>(this, buffers, root, stream) });
item!(fn scatter<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, root: usize, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::scatter::<T, A, B>(this, buffers, root, stream) });
item!(fn all_to_all<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::all_to_all::<T, A, B>(this, buffers, stream) });
item!(fn all_gather_v<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, counts: &[usize], stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::all_gather_v::<T, A, B>(this, buffers, counts, stream) });
item!(fn reduce_scatter_v<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, counts: &[usize], op: ccl::Op, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::reduce_scatter_v::<T, A, B>(this, buffers, counts, op, stream) });
item!(fn all_to_all_v<T: ccl::Element, A, B: ccl::gpu::GpuBuffers<T, A>>(this: &ccl::gpu::GpuCommunicator, buffers: B, send_counts: &[usize], receive_counts: &[usize], stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<B>, ccl::gpu::Refused<B>> { <ccl::gpu::GpuCommunicator>::all_to_all_v::<T, A, B>(this, buffers, send_counts, receive_counts, stream) });
item!(fn send<T: ccl::Element, D: ccl::gpu::DeviceMemory<T>>(this: &ccl::gpu::GpuCommunicator, data: D, peer: usize, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<D>, ccl::gpu::Refused<D>> { <ccl::gpu::GpuCommunicator>::send::<T, D>(this, data, peer, stream) });
item!(fn receive<T: ccl::Element, D: ccl::gpu::DeviceMemory<T>>(this: &ccl::gpu::GpuCommunicator, data: D, peer: usize, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<D>, ccl::gpu::Refused<D>> { <ccl::gpu::GpuCommunicator>::receive::<T, D>(this, data, peer, stream) });
item!(fn send_receive<T: ccl::Element, S: ccl::gpu::DeviceMemory<T>, R: ccl::gpu::DeviceMemory<T>>(this: &ccl::gpu::GpuCommunicator, send: S, to: usize, receive: R, from: usize, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<(S, R)>, ccl::gpu::Refused<(S, R)>> { <ccl::gpu::GpuCommunicator>::send_receive::<T, S, R>(this, send, to, receive, from, stream) });
item!(fn barrier(this: &ccl::gpu::GpuCommunicator, stream: &impl ccl::gpu::AsStream) -> ccl::Result<ccl::gpu::Pending<()>, ccl::gpu::Refused<()>> { <ccl::gpu::GpuCommunicator>::barrier(this, stream) });
item!(fn revoke(this: &ccl::gpu::GpuCommunicator) { <ccl::gpu::GpuCommunicator>::revoke(this) });
item!(fn abort(this: &ccl::gpu::GpuCommunicator) { <ccl::gpu::GpuCommunicator>::abort(this) });
item!(fn split(this: &ccl::gpu::GpuCommunicator, color: Option<u32>, key: i64) -> ccl::Result<Option<ccl::gpu::GpuCommunicator>> { <ccl::gpu::GpuCommunicator>::split(this, color, key) });
item!(fn shrink(this: &ccl::gpu::GpuCommunicator) -> ccl::Result<ccl::gpu::GpuCommunicator> { <ccl::gpu::GpuCommunicator>::shrink(this) });
item!(fn shrink_excluding(this: &ccl::gpu::GpuCommunicator, excluded: &[usize]) -> ccl::Result<ccl::gpu::GpuCommunicator> { <ccl::gpu::GpuCommunicator>::shrink_excluding(this, excluded) });
item!(fn grow(this: &ccl::gpu::GpuCommunicator, size: usize, id: Option<ccl::UniqueId>) -> ccl::Result<ccl::gpu::GpuCommunicator> { <ccl::gpu::GpuCommunicator>::grow(this, size, id) });
item!(fn child<'this>(this: &'this ccl::gpu::GpuCommunicator) -> ccl::Child<'this, ccl::gpu::GpuCommunicator> { <ccl::gpu::GpuCommunicator>::child(this) });
item!(fn parent_ranks<'this>(this: &'this ccl::gpu::GpuCommunicator) -> &'this [usize] { <ccl::gpu::GpuCommunicator>::parent_ranks(this) });
item!(fn recent_calls(this: &ccl::gpu::GpuCommunicator) -> Vec<ccl::CallRecord> { <ccl::gpu::GpuCommunicator>::recent_calls(this) });
item!(fn rank(this: &ccl::gpu::GpuCommunicator) -> usize { <ccl::gpu::GpuCommunicator>::rank(this) });
item!(fn size(this: &ccl::gpu::GpuCommunicator) -> usize { <ccl::gpu::GpuCommunicator>::size(this) });
item!(fn device<'this>(this: &'this ccl::gpu::GpuCommunicator) -> &'this ccl::gpu::Device { <ccl::gpu::GpuCommunicator>::device(this) });
item!(fn blocks(this: &ccl::gpu::GpuCommunicator) -> usize { <ccl::gpu::GpuCommunicator>::blocks(this) });
item!(fn transport_to<'this>(this: &'this ccl::gpu::GpuCommunicator, peer: usize) -> Option<&'this str> { <ccl::gpu::GpuCommunicator>::transport_to(this, peer) });
item!(fn planner<'this>(this: &'this ccl::gpu::GpuCommunicator) -> &'this ccl::planning::Planner { <ccl::gpu::GpuCommunicator>::planner(this) });
item!(unsafe fn enqueue_raw(this: &ccl::gpu::GpuCommunicator, calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)], stream: ccl::gpu::RawStream) -> ccl::Result<()> { <ccl::gpu::GpuCommunicator>::enqueue_raw(this, calls, stream) });
item!(unsafe fn enqueue_raw_with_scalars(this: &ccl::gpu::GpuCommunicator, calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)], scalars: &[*const u8], stream: ccl::gpu::RawStream) -> ccl::Result<()> { <ccl::gpu::GpuCommunicator>::enqueue_raw_with_scalars(this, calls, scalars, stream) });
item!(fn prepare_raw(this: &ccl::gpu::GpuCommunicator, calls: &[(ccl::raw::Call, ccl::raw::RawBuffers)]) -> ccl::Result<()> { <ccl::gpu::GpuCommunicator>::prepare_raw(this, calls) });
item!(unsafe fn order_streams(this: &ccl::gpu::GpuCommunicator, first: ccl::gpu::RawStream, then: ccl::gpu::RawStream) -> ccl::Result<()> { <ccl::gpu::GpuCommunicator>::order_streams(this, first, then) });
item!(unsafe fn is_capturing(this: &ccl::gpu::GpuCommunicator, stream: ccl::gpu::RawStream) -> ccl::Result<bool> { <ccl::gpu::GpuCommunicator>::is_capturing(this, stream) });
item!(unsafe fn register(this: &ccl::gpu::GpuCommunicator, data: *mut u8, len: usize) -> ccl::Result<ccl::gpu::Registration> { <ccl::gpu::GpuCommunicator>::register(this, data, len) });
item!(fn is_idle(this: &ccl::gpu::GpuCommunicator) -> ccl::Result<bool> { <ccl::gpu::GpuCommunicator>::is_idle(this) });
item!(fn synchronize(this: &ccl::gpu::GpuCommunicator) -> ccl::Result<()> { <ccl::gpu::GpuCommunicator>::synchronize(this) });
item!(fn hold_streams_on_failure(this: &ccl::gpu::GpuCommunicator) { <ccl::gpu::GpuCommunicator>::hold_streams_on_failure(this) });
item!(fn check(this: &ccl::gpu::GpuCommunicator) -> ccl::Result<()> { <ccl::gpu::GpuCommunicator>::check(this) });
check!((it: ccl::gpu::GpuCommunicator) -> impl Send + Sync + Unpin + std::fmt::Debug { it });

item!(use ccl::gpu::Pending as _;);
item!(fn is_done<B: Send + 'static>(this: &ccl::gpu::Pending<B>) -> bool { <ccl::gpu::Pending<B>>::is_done(this) });
item!(fn wait<B: Send + 'static>(this: ccl::gpu::Pending<B>) -> ccl::Result<B> { <ccl::gpu::Pending<B>>::wait(this) });
item!(fn finish<B: Send + 'static>(this: ccl::gpu::Pending<B>) -> (B, ccl::Result<()>) { <ccl::gpu::Pending<B>>::finish(this) });
item!(unsafe fn into_buffers<B: Send + 'static>(this: ccl::gpu::Pending<B>) -> B { <ccl::gpu::Pending<B>>::into_buffers(this) });
check!(<B: Send + 'static>(it: ccl::gpu::Pending<B>) -> impl Send + Unpin + Future<Output = std::result::Result<B, ccl::Error>> + std::fmt::Debug { it });
check!(<B: Send + 'static>(it: ccl::gpu::Pending<B>) -> impl Sync where B: Sync { it });

item!(use ccl::gpu::RawStream as _;);
check!((it: ccl::gpu::RawStream) -> *mut std::ffi::c_void { it });

item!(use ccl::gpu::Refused as _;);
check!(<B>(it: ccl::gpu::Refused<B>) -> ccl::Error { field!(it.error) });
check!(<B>(it: ccl::gpu::Refused<B>) -> B { field!(it.buffers) });
check!(<B>(it: ccl::gpu::Refused<B>) -> impl Send where B: Send { it });
check!(<B>(it: ccl::gpu::Refused<B>) -> impl Sync where B: Sync { it });
check!(<B>(it: ccl::gpu::Refused<B>) -> impl Unpin where B: Unpin { it });
check!(<B>(it: ccl::gpu::Refused<B>) -> impl std::panic::UnwindSafe where B: std::panic::UnwindSafe { it });
check!(<B>(it: ccl::gpu::Refused<B>) -> impl std::panic::RefUnwindSafe where B: std::panic::RefUnwindSafe { it });
check!(<B>(it: ccl::Error) -> impl From<ccl::gpu::Refused<B>> { it });
check!(<B>(it: ccl::gpu::Refused<B>) -> impl std::fmt::Debug + std::fmt::Display + std::error::Error { it });

item!(use ccl::gpu::Registration as _;);
check!((it: ccl::gpu::Registration) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Default + std::fmt::Debug { it });

item!(use ccl::gpu::Stream as _;);
item!(fn new(device: &ccl::gpu::Device) -> ccl::Result<ccl::gpu::Stream> { <ccl::gpu::Stream>::new(device) });
item!(fn synchronize(this: &ccl::gpu::Stream) -> ccl::Result<()> { <ccl::gpu::Stream>::synchronize(this) });
check!((it: ccl::gpu::Stream) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + std::fmt::Debug + ccl::gpu::AsStream { it });

item!(use ccl::gpu::cust as _;);

item!(use ccl::gpu::device_count as _;);
item!(fn device_count() -> ccl::Result<usize> { ccl::gpu::device_count() });
