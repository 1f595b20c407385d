//! Calls on borrowed host memory, as values that can be grouped.

use std::marker::PhantomData;

use ccl_core::{Call, Collective, Counts, Element, Op, RawBuffers, Result};

use crate::shape::{Extent, Extents};

/// The buffers of a call: `&mut data` to work in place, or `(&input, &mut output)`.
///
/// Each may be a slice, an array, a `Vec` or a [`HostBuffer`](crate::HostBuffer). In place, `data`
/// is the longer of the two buffers, and the shorter is this rank's segment of it. A buffer that a
/// rank does not use, such as the output of a reduce away from its root, may be empty.
pub trait Buffers<'a, T: Element>: sealed::Sealed<T> + 'a {}

mod sealed {
    pub trait Sealed<T> {
        fn extents(self) -> crate::shape::Extents;
    }
}

impl<'a, T: Element, D: AsMut<[T]> + ?Sized> Buffers<'a, T> for &'a mut D {}

impl<T: Element, D: AsMut<[T]> + ?Sized> sealed::Sealed<T> for &mut D {
    #[inline]
    fn extents(self) -> Extents {
        Extents::InPlace(writable(self.as_mut()))
    }
}

impl<'a, T: Element, I, O> Buffers<'a, T> for (&'a I, &'a mut O)
where
    I: AsRef<[T]> + ?Sized,
    O: AsMut<[T]> + ?Sized,
{
}

impl<T: Element, I, O> sealed::Sealed<T> for (&I, &mut O)
where
    I: AsRef<[T]> + ?Sized,
    O: AsMut<[T]> + ?Sized,
{
    #[inline]
    fn extents(self) -> Extents {
        Extents::Apart { input: readable(self.0.as_ref()), output: writable(self.1.as_mut()) }
    }
}

fn readable<T>(data: &[T]) -> Extent {
    Extent { start: data.as_ptr().cast_mut().cast(), len: data.len() }
}

fn writable<T>(data: &mut [T]) -> Extent {
    Extent { start: data.as_mut_ptr().cast(), len: data.len() }
}

/// One call of a [group](crate::Communicator::group). Each constructor takes the arguments of the
/// [`Communicator`](crate::Communicator) method of the same name.
#[derive(Debug)]
#[must_use = "a request does nothing until it is passed to `Communicator::group`"]
pub struct Request<'a> {
    call: Call,
    extents: Extents,
    borrow: PhantomData<&'a mut [u8]>,
}

#[allow(missing_docs)]
impl<'a> Request<'a> {
    #[inline]
    pub fn all_reduce<T: Element>(buffers: impl Buffers<'a, T>, op: Op) -> Self {
        Self::new(even::<T>(Collective::AllReduce).with_op(op), buffers.extents())
    }

    pub fn reduce<T: Element>(buffers: impl Buffers<'a, T>, op: Op, root: usize) -> Self {
        Self::new(even::<T>(Collective::Reduce).with_op(op).with_root(root), buffers.extents())
    }

    pub fn broadcast<T: Element>(buffers: impl Buffers<'a, T>, root: usize) -> Self {
        Self::new(even::<T>(Collective::Broadcast).with_root(root), buffers.extents())
    }

    pub fn all_gather<T: Element>(buffers: impl Buffers<'a, T>) -> Self {
        Self::new(even::<T>(Collective::AllGather), buffers.extents())
    }

    pub fn reduce_scatter<T: Element>(buffers: impl Buffers<'a, T>, op: Op) -> Self {
        Self::new(even::<T>(Collective::ReduceScatter).with_op(op), buffers.extents())
    }

    pub fn gather<T: Element>(buffers: impl Buffers<'a, T>, root: usize) -> Self {
        Self::new(even::<T>(Collective::Gather).with_root(root), buffers.extents())
    }

    pub fn scatter<T: Element>(buffers: impl Buffers<'a, T>, root: usize) -> Self {
        Self::new(even::<T>(Collective::Scatter).with_root(root), buffers.extents())
    }

    pub fn all_to_all<T: Element>(buffers: impl Buffers<'a, T>) -> Self {
        Self::new(even::<T>(Collective::AllToAll), buffers.extents())
    }

    pub fn all_gather_v<T: Element>(buffers: impl Buffers<'a, T>, counts: &[usize]) -> Self {
        let call = Call::new(Collective::AllGather, T::DATA_TYPE, Counts::per_rank(counts));
        Self::new(call, buffers.extents())
    }

    pub fn reduce_scatter_v<T: Element>(
        buffers: impl Buffers<'a, T>,
        counts: &[usize],
        op: Op,
    ) -> Self {
        let call = Call::new(Collective::ReduceScatter, T::DATA_TYPE, Counts::per_rank(counts));
        Self::new(call.with_op(op), buffers.extents())
    }

    pub fn all_to_all_v<T: Element>(
        buffers: impl Buffers<'a, T>,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Self {
        let counts = Counts::per_pair(send_counts, receive_counts);
        Self::new(Call::new(Collective::AllToAll, T::DATA_TYPE, counts), buffers.extents())
    }

    pub fn send<T: Element>(data: &'a [T], peer: usize) -> Self {
        let extents = Extents::Apart { input: readable(data), output: writable::<T>(&mut []) };
        Self::new(even::<T>(Collective::Send).with_root(peer), extents)
    }

    pub fn receive<T: Element>(data: &'a mut [T], peer: usize) -> Self {
        Self::new(even::<T>(Collective::Receive).with_root(peer), Extents::InPlace(writable(data)))
    }

    pub fn barrier() -> Self {
        Self::new(Call::barrier(), Extents::InPlace(writable::<u8>(&mut [])))
    }

    #[inline]
    fn new(call: Call, extents: Extents) -> Self {
        Self { call, extents, borrow: PhantomData }
    }

    /// The call, with buffers that are valid for it for `'a`.
    #[inline]
    pub(super) fn resolve(self, rank: usize, ranks: usize) -> Result<(Call, RawBuffers)> {
        let Self { mut call, extents, .. } = self;
        match extents.fit(&mut call, rank, ranks) {
            Ok(buffers) => Ok((call, buffers)),
            Err(error) => Err(error.in_call(call.collective).on_rank(rank)),
        }
    }
}

/// A call whose count is still to be found from its buffers.
#[inline]
fn even<T: Element>(collective: Collective) -> Call {
    Call::new(collective, T::DATA_TYPE, Counts::Even(0))
}
