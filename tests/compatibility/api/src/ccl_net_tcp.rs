// Written by generate.py. A change here breaks the release's users.

item!(use ccl_net_tcp::Interface as _;);
item!(fn new(name: &str, ip: std::net::IpAddr, prefix_len: u8) -> ccl_net_tcp::Interface { <ccl_net_tcp::Interface>::new(name, ip, prefix_len) });
check!((it: ccl_net_tcp::Interface) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug { it });

item!(use ccl_net_tcp::TcpTransport as _;);
item!(fn new(identity: &ccl::transports::Identity, interfaces: &[ccl_net_tcp::Interface]) -> ccl::Result<ccl_net_tcp::TcpTransport> { <ccl_net_tcp::TcpTransport>::new(identity, interfaces) });
item!(fn with_sockets_per_interface(this: ccl_net_tcp::TcpTransport, sockets: u8) -> ccl_net_tcp::TcpTransport { <ccl_net_tcp::TcpTransport>::with_sockets_per_interface(this, sockets) });
item!(fn with_peer_timeout(this: ccl_net_tcp::TcpTransport, timeout: std::time::Duration) -> ccl_net_tcp::TcpTransport { <ccl_net_tcp::TcpTransport>::with_peer_timeout(this, timeout) });
check!((it: ccl_net_tcp::TcpTransport) -> impl Send + Sync + Unpin + ccl::transports::Transport { it });
