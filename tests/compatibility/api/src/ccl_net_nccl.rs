// Written by generate.py. A change here breaks the release's users.

item!(use ccl_net_nccl::NetPlugin as _;);
item!(unsafe fn start(find: impl Fn(&std::ffi::CStr) -> Option<std::ptr::NonNull<std::ffi::c_void>>, origin: impl std::fmt::Display) -> ccl::Result<&'static ccl_net_nccl::NetPlugin> { <ccl_net_nccl::NetPlugin>::start(find, origin) });
check!((it: ccl_net_nccl::NetPlugin) -> impl Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Send + Sync { it });

item!(use ccl_net_nccl::NetTransport as _;);
check!(() -> &'static str { <ccl_net_nccl::NetTransport>::NAME });
item!(fn new(plugin: &'static ccl_net_nccl::NetPlugin, setup: &ccl::transports::Setup) -> ccl::Result<ccl_net_nccl::NetTransport> { <ccl_net_nccl::NetTransport>::new(plugin, setup) });
check!((it: ccl_net_nccl::NetTransport) -> impl Send + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + ccl::transports::Transport { it });
