// Written by generate.py. A change here breaks the release's users.

item!(use ccl_side_channel::Event as _;);
check!(<Frame>(_0: usize, _1: Frame) -> ccl_side_channel::Event<Frame> { ccl_side_channel::Event::Said { 0: _0, 1: _1 } });
check!(<Frame>(_0: usize, _1: ccl::Error) -> ccl_side_channel::Event<Frame> { ccl_side_channel::Event::Gone { 0: _0, 1: _1 } });
check!(<Frame>(it: ccl_side_channel::Event<Frame>) -> () { let (ccl_side_channel::Event::Said { .. } | ccl_side_channel::Event::Gone { .. }) = it; });
check!(<Frame>(it: ccl_side_channel::Event<Frame>) -> impl Send where Frame: Send { it });
check!(<Frame>(it: ccl_side_channel::Event<Frame>) -> impl Sync where Frame: Sync { it });
check!(<Frame>(it: ccl_side_channel::Event<Frame>) -> impl Unpin where Frame: Unpin { it });
check!(<Frame>(it: ccl_side_channel::Event<Frame>) -> impl std::panic::UnwindSafe where Frame: std::panic::UnwindSafe { it });
check!(<Frame>(it: ccl_side_channel::Event<Frame>) -> impl std::panic::RefUnwindSafe where Frame: std::panic::RefUnwindSafe { it });
check!(<Frame: std::fmt::Debug>(it: ccl_side_channel::Event<Frame>) -> impl std::fmt::Debug { it });
check!(<Frame: PartialEq>(it: ccl_side_channel::Event<Frame>) -> impl PartialEq { it });
check!(<Frame: Eq>(it: ccl_side_channel::Event<Frame>) -> impl Eq { it });

item!(use ccl_side_channel::Listeners as _;);
check!((_0: Vec<std::net::SocketAddr>) -> ccl_side_channel::Listeners { ccl_side_channel::Listeners { 0: _0 } });
item!(fn encode(this: &ccl_side_channel::Listeners) -> Vec<u8> { <ccl_side_channel::Listeners>::encode(this) });
item!(fn decode(bytes: &[u8]) -> Option<ccl_side_channel::Listeners> { <ccl_side_channel::Listeners>::decode(bytes) });
check!((it: ccl_side_channel::Listeners) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug + PartialEq + Eq { it });

item!(use ccl_side_channel::SideChannel as _;);
item!(fn new<Frame: bytemuck::Pod>(setup: &ccl::transports::Setup) -> std::io::Result<ccl_side_channel::SideChannel<Frame>> { <ccl_side_channel::SideChannel<Frame>>::new(setup) });
item!(fn listeners<Frame: bytemuck::Pod>(this: &ccl_side_channel::SideChannel<Frame>) -> std::io::Result<ccl_side_channel::Listeners> { <ccl_side_channel::SideChannel<Frame>>::listeners(this) });
item!(fn is_forked<Frame: bytemuck::Pod>(this: &ccl_side_channel::SideChannel<Frame>) -> bool { <ccl_side_channel::SideChannel<Frame>>::is_forked(this) });
item!(fn call<Frame: bytemuck::Pod>(this: &mut ccl_side_channel::SideChannel<Frame>, peer: usize, listeners: &ccl_side_channel::Listeners) -> std::io::Result<()> { <ccl_side_channel::SideChannel<Frame>>::call(this, peer, listeners) });
item!(fn say<Frame: bytemuck::Pod>(this: &mut ccl_side_channel::SideChannel<Frame>, peer: usize, frame: Frame) -> std::io::Result<()> { <ccl_side_channel::SideChannel<Frame>>::say(this, peer, frame) });
item!(fn has_news<Frame: bytemuck::Pod>(this: &ccl_side_channel::SideChannel<Frame>) -> bool { <ccl_side_channel::SideChannel<Frame>>::has_news(this) });
item!(fn poll<Frame: bytemuck::Pod>(this: &mut ccl_side_channel::SideChannel<Frame>) -> std::io::Result<Vec<ccl_side_channel::Event<Frame>>> { <ccl_side_channel::SideChannel<Frame>>::poll(this) });
check!(<Frame>(it: ccl_side_channel::SideChannel<Frame>) -> impl Send where Frame: Send { it });
check!(<Frame>(it: ccl_side_channel::SideChannel<Frame>) -> impl Sync where Frame: Sync { it });
check!(<Frame>(it: ccl_side_channel::SideChannel<Frame>) -> impl Unpin where Frame: Unpin { it });
check!(<Frame>(it: ccl_side_channel::SideChannel<Frame>) -> impl std::panic::UnwindSafe where Frame: std::panic::UnwindSafe { it });
check!(<Frame>(it: ccl_side_channel::SideChannel<Frame>) -> impl std::panic::RefUnwindSafe where Frame: std::panic::RefUnwindSafe { it });
check!(<Frame>(it: ccl_side_channel::SideChannel<Frame>) -> impl std::os::fd::AsFd { it });
