//! What a board's support package would give. The C library only starts threads and prints.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::ffi::c_void;
use core::fmt::{self, Write};
use core::ptr::{null, null_mut};
use core::sync::atomic::{AtomicUsize, Ordering};

const HEAP_BYTES: usize = 8 << 20;
const STANDARD_OUTPUT: i32 = 1;

#[link(name = "c")]
#[link(name = "pthread")]
unsafe extern "C" {
    safe fn abort() -> !;
    safe fn sched_yield() -> i32;
    fn write(descriptor: i32, bytes: *const u8, len: usize) -> isize;
    fn pthread_create(
        thread: &mut usize,
        attributes: *const c_void,
        start: extern "C" fn(usize) -> usize,
        argument: usize,
    ) -> i32;
    fn pthread_join(thread: usize, result: *mut usize) -> i32;
}

pub fn run_on_all_cores() {
    extern "C" fn start(rank: usize) -> usize {
        crate::run(rank);
        0
    }
    let mut threads = [0; crate::RANKS];
    for (rank, thread) in threads.iter_mut().enumerate() {
        // SAFETY: null asks for the default attributes.
        assert_eq!(unsafe { pthread_create(thread, null(), start, rank) }, 0);
    }
    for thread in threads {
        // SAFETY: each thread was started above, and is joined once.
        assert_eq!(unsafe { pthread_join(thread, null_mut()) }, 0);
    }
}

pub fn relax() {
    sched_yield();
}

pub fn print(text: &str) {
    // SAFETY: the bytes are those of `text`.
    unsafe { write(STANDARD_OUTPUT, text.as_ptr(), text.len()) };
}

/// A bump allocator over a fixed array. It never frees.
struct Heap {
    bytes: UnsafeCell<[u8; HEAP_BYTES]>,
    used: AtomicUsize,
}

#[global_allocator]
static HEAP: Heap = Heap { bytes: UnsafeCell::new([0; HEAP_BYTES]), used: AtomicUsize::new(0) };

// SAFETY: `used` gives each byte to one caller only.
unsafe impl Sync for Heap {}

// SAFETY: each block has room for its alignment and size, and overlaps no other.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let room = layout.size() + layout.align() - 1;
        let take = |used: usize| used.checked_add(room).filter(|end| *end <= HEAP_BYTES);
        let taken = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        let Ok(start) = taken else { return null_mut() };
        let block = self.bytes.get().cast::<u8>().wrapping_add(start);
        block.wrapping_add(block.align_offset(layout.align()))
    }

    unsafe fn dealloc(&self, _block: *mut u8, _layout: Layout) {}
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        print(text);
        Ok(())
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    _ = writeln!(Console, "{info}");
    abort()
}

// The `core` and `alloc` that come with Rust for Linux name these two, although nothing unwinds.

#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() -> ! {
    abort()
}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    abort()
}
