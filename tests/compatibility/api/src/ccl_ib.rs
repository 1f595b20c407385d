// Written by generate.py. A change here breaks the release's users.

item!(use ccl_ib::IbTransport as _;);
check!((it: ccl_ib::IbTransport) -> impl Send + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + ccl::transports::Open + ccl::transports::Transport { it });
