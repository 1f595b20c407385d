//! Long-lived memory that a transport may register with its hardware.

use alloc::boxed::Box;

/// Memory offered to [`Transport::register`](super::Transport::register).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias("memory region", "MR"))]
pub struct Region {
    /// Its first byte.
    pub data: *mut u8,
    /// Its length in bytes.
    pub len: usize,
    /// Whether it is on a GPU, where the CPU cannot touch it.
    pub on_device: bool,
    /// A dma-buf descriptor that covers it, and the offset of `data` there. The caller may close
    /// the descriptor once the region is registered.
    pub dma_buf: Option<(i32, u64)>,
    /// Whether a NIC must read back from it before kernels are sure to see what the NIC wrote.
    pub needs_flush: bool,
}

impl Region {
    /// Host memory.
    pub fn host(data: *mut u8, len: usize) -> Self {
        Self { data, len, on_device: false, dma_buf: None, needs_flush: false }
    }

    /// GPU memory.
    pub fn device(data: *mut u8, len: usize, dma_buf: Option<(i32, u64)>) -> Self {
        Self { data, len, on_device: true, dma_buf, needs_flush: true }
    }
}

/// Keeps a [`Region`] registered until it is dropped, on any thread, before or after its transport.
pub type Registration = Box<dyn Send + Sync>;
