//! The types that host buffers may hold.

use bytemuck::Pod;
use ccl_core::{DataType, Element};

/// An [`Element`], or a type of the program's own. Ranks compare only the size in bytes of the
/// latter, and reduce it with [`Op::custom`](crate::Op::custom).
///
/// ```
/// use ccl::{Builder, HostElement, Op, Reduction};
///
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Best {
///     loss: f32,
///     rank: u32,
/// }
///
/// impl HostElement for Best {}
///
/// struct LeastLoss;
///
/// impl Reduction for LeastLoss {
///     type Element = Best;
///     const NAME: &str = "least loss";
///
///     fn combine(left: Best, right: Best) -> Best {
///         if (left.loss, left.rank) <= (right.loss, right.rank) { left } else { right }
///     }
/// }
///
/// # let comm = Builder::local(1)?.remove(0).build()?;
/// let mut best = [Best { loss: 0.25, rank: comm.rank() as u32 }];
/// comm.all_reduce(&mut best, Op::custom::<LeastLoss>())?;
/// # Ok::<(), ccl::Error>(())
/// ```
pub trait HostElement: Pod + Send + Sync {
    #[doc(hidden)]
    const BUILT_IN: BuiltIn = BuiltIn(None);
}

/// Not nameable outside this crate, so no other type can claim to be built in.
#[derive(Clone, Copy)]
pub struct BuiltIn(pub(super) Option<DataType>);

impl<T: Element> HostElement for T {
    const BUILT_IN: BuiltIn = BuiltIn(Some(T::DATA_TYPE));
}
