//! The memory behind host buffers that ccl allocates.

use ccl_core::Result;

/// The allocator of a communicator's host buffers: shared memory, if the build has it.
#[derive(Default)]
pub(crate) struct Heap {
    #[cfg(feature = "shm")]
    pub shared: ccl_shm::SharedHeap,
}

#[cfg(feature = "shm")]
pub(crate) type Storage = ccl_shm::SharedBuffer;
#[cfg(not(feature = "shm"))]
pub(crate) type Storage = Vec<u64>;

impl Heap {
    pub fn allocate(&self, bytes: usize) -> Result<Storage> {
        #[cfg(feature = "shm")]
        return self.shared.allocate(bytes);
        #[cfg(not(feature = "shm"))]
        Ok(vec![0; bytes.div_ceil(8)])
    }
}
