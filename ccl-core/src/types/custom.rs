//! Reductions that a program defines for itself.

use core::any::TypeId;
use core::fmt;
use core::hash::{Hash, Hasher};

use bytemuck::Pod;

use crate::types::{CHUNK_ALIGN, Term};

/// A user-defined reduction for host buffers. Pass it as [`Op::custom`](super::Op::custom).
#[doc(alias("MPI_Op_create", "user-defined operator"))]
pub trait Reduction: 'static {
    /// The element type, of 1 to 64 bytes.
    type Element: Pod;

    /// A unique name. Ranks compare it to detect that they passed different reductions.
    const NAME: &'static str;

    /// Combines two values. It must be associative. It must also be commutative, except in
    /// reproducible mode, where the values on the left are those of lower ranks.
    fn combine(left: Self::Element, right: Self::Element) -> Self::Element;
}

struct Table {
    name: &'static str,
    element_bytes: usize,
    element: fn() -> TypeId,
    reduction: fn() -> TypeId,
    run: unsafe fn(&[Term], &[*mut u8], usize),
}

/// A type-erased [`Reduction`].
#[derive(Clone, Copy)]
pub struct CustomOp(&'static Table);

impl CustomOp {
    pub(crate) const fn of<R: Reduction>() -> Self {
        Self(
            &const {
                let element_bytes = size_of::<R::Element>();
                // No chunk is shorter than this, so each holds an element.
                assert!(element_bytes > 0 && element_bytes <= CHUNK_ALIGN, "use 1 to 64 bytes");
                Table {
                    name: R::NAME,
                    element_bytes,
                    element: TypeId::of::<R::Element>,
                    reduction: TypeId::of::<R>,
                    run: run::<R>,
                }
            },
        )
    }

    /// Its [`Reduction::NAME`].
    pub const fn name(self) -> &'static str {
        self.0.name
    }

    /// Its [`Reduction::Element`].
    pub fn element(self) -> TypeId {
        (self.0.element)()
    }

    pub(crate) fn element_bytes(self) -> usize {
        self.0.element_bytes
    }

    /// # Safety
    ///
    /// As for `Reducer::run`.
    pub(crate) unsafe fn run(self, sources: &[Term], destinations: &[*mut u8], bytes: usize) {
        // SAFETY: passed on from the caller.
        unsafe { (self.0.run)(sources, destinations, bytes) }
    }
}

/// # Safety
///
/// As for [`CustomOp::run`].
unsafe fn run<R: Reduction>(sources: &[Term], destinations: &[*mut u8], bytes: usize) {
    for index in 0..bytes / size_of::<R::Element>() {
        // SAFETY: the element lies within each source, and any bits are valid for it.
        let read =
            |term: &Term| unsafe { term.data.cast::<R::Element>().add(index).read_unaligned() };
        let Some(total) = sources.iter().map(read).reduce(R::combine) else { return };
        for destination in destinations {
            // SAFETY: it lies within each destination too.
            unsafe { destination.cast::<R::Element>().add(index).write_unaligned(total) };
        }
    }
}

impl PartialEq for CustomOp {
    fn eq(&self, other: &Self) -> bool {
        (self.0.reduction)() == (other.0.reduction)()
    }
}

impl Eq for CustomOp {}

impl Hash for CustomOp {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.name.hash(hasher);
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name)
    }
}
