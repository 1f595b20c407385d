// Written by generate.py. A change here breaks the release's users.

item!(use ccl_shm::SharedBuffer as _;);
check!((it: ccl_shm::SharedBuffer) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + std::ops::Deref<Target = [u8]> + std::ops::DerefMut { it });

item!(use ccl_shm::SharedHeap as _;);
item!(fn allocate(this: &ccl_shm::SharedHeap, len: usize) -> ccl::Result<ccl_shm::SharedBuffer> { <ccl_shm::SharedHeap>::allocate(this, len) });
check!((it: ccl_shm::SharedHeap) -> impl Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + Default { it });

item!(use ccl_shm::ShmTransport as _;);
item!(fn new(identity: &ccl::transports::Identity, heap: &ccl_shm::SharedHeap) -> ccl::Result<ccl_shm::ShmTransport> { <ccl_shm::ShmTransport>::new(identity, heap) });
check!((it: ccl_shm::ShmTransport) -> impl Send + Unpin + std::panic::UnwindSafe + ccl::transports::Transport { it });
