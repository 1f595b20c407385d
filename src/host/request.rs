//! Calls on borrowed host memory, as values that can be grouped.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;

use ccl_core::{Call, Collective, Counts, DataType, Error, Op, RawBuffers, Result};
use smallvec::SmallVec;

use super::HostElement;
use crate::shape::{Extent, Extents};

pub(super) type Calls = SmallVec<[(Call, RawBuffers); 4]>;

/// The buffers of a call: `&mut data` to work in place, or `(&input, &mut output)`.
///
/// Each may be a slice, an array, a `Vec` or a [`HostBuffer`](crate::HostBuffer). In place, `data`
/// is the longer of the two buffers, and the shorter is this rank's segment of it. A buffer that a
/// rank does not use, such as the output of a reduce on a rank other than its root, may be empty.
#[doc(alias = "MPI_IN_PLACE")]
pub trait Buffers<'a, T: HostElement>: sealed::Sealed<T> + 'a {}

mod sealed {
    pub trait Sealed<T> {
        fn extents(self) -> crate::shape::Extents;
    }
}

impl<'a, T: HostElement, D: AsMut<[T]> + ?Sized> Buffers<'a, T> for &'a mut D {}

impl<T: HostElement, D: AsMut<[T]> + ?Sized> sealed::Sealed<T> for &mut D {
    #[inline]
    fn extents(self) -> Extents {
        Extents::InPlace(writable(self.as_mut()))
    }
}

impl<'a, T: HostElement, I, O> Buffers<'a, T> for (&'a I, &'a mut O)
where
    I: AsRef<[T]> + ?Sized,
    O: AsMut<[T]> + ?Sized,
{
}

impl<T: HostElement, I, O> sealed::Sealed<T> for (&I, &mut O)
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
    /// Set if the program's own type or operator is involved.
    custom: Option<fn(&mut Call) -> Result<()>>,
    borrow: PhantomData<&'a mut [u8]>,
}

#[allow(missing_docs)]
impl<'a> Request<'a> {
    #[inline]
    pub fn all_reduce<T: HostElement>(buffers: impl Buffers<'a, T>, op: Op) -> Self {
        Self::new::<T>(even(Collective::AllReduce).with_op(op), buffers.extents())
    }

    #[inline]
    pub fn reduce<T: HostElement>(buffers: impl Buffers<'a, T>, op: Op, root: usize) -> Self {
        Self::new::<T>(even(Collective::Reduce).with_op(op).with_root(root), buffers.extents())
    }

    #[inline]
    pub fn broadcast<T: HostElement>(buffers: impl Buffers<'a, T>, root: usize) -> Self {
        Self::new::<T>(even(Collective::Broadcast).with_root(root), buffers.extents())
    }

    #[inline]
    pub fn all_gather<T: HostElement>(buffers: impl Buffers<'a, T>) -> Self {
        Self::new::<T>(even(Collective::AllGather), buffers.extents())
    }

    #[inline]
    pub fn reduce_scatter<T: HostElement>(buffers: impl Buffers<'a, T>, op: Op) -> Self {
        Self::new::<T>(even(Collective::ReduceScatter).with_op(op), buffers.extents())
    }

    #[inline]
    pub fn gather<T: HostElement>(buffers: impl Buffers<'a, T>, root: usize) -> Self {
        Self::new::<T>(even(Collective::Gather).with_root(root), buffers.extents())
    }

    #[inline]
    pub fn scatter<T: HostElement>(buffers: impl Buffers<'a, T>, root: usize) -> Self {
        Self::new::<T>(even(Collective::Scatter).with_root(root), buffers.extents())
    }

    #[inline]
    pub fn all_to_all<T: HostElement>(buffers: impl Buffers<'a, T>) -> Self {
        Self::new::<T>(even(Collective::AllToAll), buffers.extents())
    }

    pub fn all_gather_v<T: HostElement>(buffers: impl Buffers<'a, T>, counts: &[usize]) -> Self {
        let call = Call::new(Collective::AllGather, DataType::U8, Counts::per_rank(counts));
        Self::new::<T>(call, buffers.extents())
    }

    pub fn reduce_scatter_v<T: HostElement>(
        buffers: impl Buffers<'a, T>,
        counts: &[usize],
        op: Op,
    ) -> Self {
        let call = Call::new(Collective::ReduceScatter, DataType::U8, Counts::per_rank(counts));
        Self::new::<T>(call.with_op(op), buffers.extents())
    }

    pub fn all_to_all_v<T: HostElement>(
        buffers: impl Buffers<'a, T>,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Self {
        let counts = Counts::per_pair(send_counts, receive_counts);
        Self::new::<T>(Call::new(Collective::AllToAll, DataType::U8, counts), buffers.extents())
    }

    #[inline]
    pub fn send<T: HostElement>(data: &'a [T], peer: usize) -> Self {
        let extents = Extents::Apart { input: readable(data), output: writable::<T>(&mut []) };
        Self::new::<T>(even(Collective::Send).with_root(peer), extents)
    }

    #[inline]
    pub fn receive<T: HostElement>(data: &'a mut [T], peer: usize) -> Self {
        Self::new::<T>(even(Collective::Receive).with_root(peer), Extents::InPlace(writable(data)))
    }

    #[inline]
    pub fn barrier() -> Self {
        Self::new::<u8>(Call::barrier(), Extents::InPlace(writable::<u8>(&mut [])))
    }

    #[inline(always)]
    fn new<T: HostElement>(mut call: Call, extents: Extents) -> Self {
        let built_in = T::BUILT_IN.0.filter(|it| it.size() == size_of::<T>());
        let is_custom = built_in.is_none() || matches!(call.op, Op::Custom(_));
        call.data_type = built_in.filter(|_| !is_custom).unwrap_or(DataType::U8);
        Self { call, extents, custom: is_custom.then_some(count_bytes::<T>), borrow: PhantomData }
    }

    /// [Resolves](Self::resolve) one call of a group. Sends and receives need only the executor's
    /// checks, and their path is kept short so that a group of them folds to constants.
    #[inline(always)]
    pub(super) fn add_to(self, calls: &mut Calls, rank: usize, ranks: usize) -> Result<()> {
        if !self.call.collective.is_point_to_point() || self.custom.is_some() {
            return self.add_resolved(calls, rank, ranks);
        }
        let Self { mut call, extents, .. } = self;
        let buffers = extents.fit_transfer(&mut call);
        calls.push((call, buffers));
        Ok(())
    }

    fn add_resolved(self, calls: &mut Calls, rank: usize, ranks: usize) -> Result<()> {
        self.resolve(rank, ranks).map(|call| calls.push(call))
    }

    /// The call, with buffers that are valid for it for `'a`.
    #[inline(always)]
    pub(super) fn resolve(self, rank: usize, ranks: usize) -> Result<(Call, RawBuffers)> {
        let Self { mut call, extents, custom, .. } = self;
        let buffers = match custom {
            None => extents.fit(&mut call, rank, ranks),
            Some(count_bytes) => fit_custom(extents, &mut call, count_bytes, rank, ranks),
        };
        match buffers {
            Ok(buffers) => Ok((call, buffers)),
            Err(error) => Err(error.in_call(call.collective).on_rank(rank)),
        }
    }
}

fn fit_custom(
    extents: Extents,
    call: &mut Call,
    count_bytes: fn(&mut Call) -> Result<()>,
    rank: usize,
    ranks: usize,
) -> Result<RawBuffers> {
    let op = std::mem::replace(&mut call.op, Op::Sum);
    let buffers = extents.fit(call, rank, ranks)?;
    call.op = op;
    count_bytes(call)?;
    Ok(match extents {
        Extents::InPlace(data) => RawBuffers::in_place(data.start, call, rank),
        Extents::Apart { .. } => buffers,
    })
}

/// Turns a checked call's counts of `T` into counts of bytes.
fn count_bytes<T: HostElement>(call: &mut Call) -> Result<()> {
    let is_for_it = matches!(call.op, Op::Custom(op) if op.element() == TypeId::of::<T>());
    if call.collective.reduces() && !is_for_it {
        return Err(Error::invalid(
            format_args!("the operator {:?} is not for {}", call.op, type_name::<T>()),
            "pass `Op::custom` of a reduction whose element is that type",
        ));
    }
    let bytes = |count: &usize| count.saturating_mul(size_of::<T>());
    let lists = match &mut call.counts {
        Counts::Even(count) => {
            *count = bytes(count);
            vec![]
        }
        Counts::PerRank(ends) => vec![ends],
        Counts::PerPair { send, receive } => vec![send, receive],
        _ => unreachable!("requests have no other counts"),
    };
    lists.into_iter().for_each(|ends| *ends = ends.iter().map(bytes).collect());
    Ok(())
}

/// A call whose type and count are still to be found from its buffers.
#[inline]
fn even(collective: Collective) -> Call {
    Call::new(collective, DataType::U8, Counts::Even(0))
}
