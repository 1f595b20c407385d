//! Collectives on vectors whose lengths the receivers do not know.

use ccl_core::{Error, ErrorKind, Result};

use super::{Communicator, HostElement};

/// Each is two collectives: one for the lengths, and one for the elements.
///
/// If all ranks' data together is over [`MAX_VEC_BYTES`](Self::MAX_VEC_BYTES), every rank refuses the
/// call with [`InvalidArgument`](ErrorKind::InvalidArgument). A rank that cannot allocate its
/// result fails the communicator, on all ranks.
impl Communicator {
    /// The most bytes that a call on vectors of unknown length moves: 2 GiB.
    pub const MAX_VEC_BYTES: u64 = 1 << 31;

    /// Replaces every rank's `data` by that of `root`, whatever its length.
    #[doc(alias = "broadcast_object_list")]
    pub fn broadcast_vec<T: HostElement>(&self, data: &mut Vec<T>, root: usize) -> Result<()> {
        const CALL: &str = "broadcast_vec";
        let mut bytes = [size_of_val(&data[..]) as u64];
        self.broadcast(&mut bytes, root)?;
        let len = self.lengths::<T>(&bytes, CALL)?[0];
        self.resize(data, len, CALL)?;
        self.broadcast(data, root)
    }

    /// Gives every rank all ranks' `data`, in rank order.
    #[doc(alias = "all_gather_object")]
    pub fn all_gather_vec<T: HostElement>(&self, data: &[T]) -> Result<Vec<Vec<T>>> {
        const CALL: &str = "all_gather_vec";
        let lengths = self.all_gather_lengths(data, CALL)?;
        self.receive_parts(&lengths, CALL, |all| self.all_gather_v((data, all), &lengths))
    }

    /// Gives `root` all ranks' `data`, in rank order. The other ranks get an empty list.
    #[doc(alias("gather_object", "MPI_Gatherv"))]
    pub fn gather_vec<T: HostElement>(&self, data: &[T], root: usize) -> Result<Vec<Vec<T>>> {
        const CALL: &str = "gather_vec";
        self.check_rank(root, CALL)?;
        let lengths = self.all_gather_lengths(data, CALL)?;
        let zeros = vec![0; self.size()];
        let mut sent = zeros.clone();
        sent[root] = data.len();
        // Sends and receives would mix with those that the program has in flight.
        if self.rank() != root {
            return self.all_to_all_v((data, &mut []), &sent, &zeros).map(|()| Vec::new());
        }
        self.receive_parts(&lengths, CALL, |all| self.all_to_all_v((data, all), &sent, &lengths))
    }

    fn all_gather_lengths<T: HostElement>(&self, data: &[T], call: &str) -> Result<Vec<usize>> {
        let mut bytes = vec![0; self.size()];
        self.all_gather((&[size_of_val(data) as u64], &mut bytes))?;
        self.lengths::<T>(&bytes, call)
    }

    /// Ranks exchange bytes, so that they agree on a refusal even if their types differ. The call
    /// for the elements then reports that mismatch.
    fn lengths<T>(&self, bytes: &[u64], call: &str) -> Result<Vec<usize>> {
        const { assert!(size_of::<T>() > 0, "an element must have a size") };
        let total = bytes.iter().fold(0_u64, |total, bytes| total.saturating_add(*bytes));
        if total > Self::MAX_VEC_BYTES {
            let limit = Self::MAX_VEC_BYTES;
            let problem = format_args!("the data has {total} bytes, and the limit is {limit}");
            let remedy = "send it in parts, or use a call that takes buffers of known length";
            return Err(Error::invalid(problem, remedy).in_call(call).on_rank(self.rank()));
        }
        Ok(bytes.iter().map(|bytes| *bytes as usize / size_of::<T>()).collect())
    }

    /// Has `receive` fill one buffer, and cuts that into parts. It allocates everything first, so
    /// that a lack of memory stops the peers too.
    fn receive_parts<T: HostElement>(
        &self,
        lengths: &[usize],
        call: &str,
        receive: impl FnOnce(&mut [T]) -> Result<()>,
    ) -> Result<Vec<Vec<T>>> {
        let (mut all, mut parts) = (Vec::new(), vec![Vec::new(); lengths.len()]);
        for (part, len) in parts.iter_mut().zip(lengths) {
            self.reserve(part, *len, call)?;
        }
        self.resize(&mut all, lengths.iter().sum(), call)?;
        receive(&mut all)?;
        let mut start = 0;
        for (part, len) in parts.iter_mut().zip(lengths) {
            part.extend_from_slice(&all[start..start + len]);
            start += len;
        }
        Ok(parts)
    }

    fn resize<T: HostElement>(&self, data: &mut Vec<T>, len: usize, call: &str) -> Result<()> {
        self.reserve(data, len, call).map(|()| data.resize(len, T::zeroed()))
    }

    fn reserve<T>(&self, data: &mut Vec<T>, len: usize, call: &str) -> Result<()> {
        data.try_reserve_exact(len.saturating_sub(data.len())).map_err(|_| {
            let (rank, bytes) = (self.rank(), len * size_of::<T>());
            let problem = format_args!("rank {rank} cannot allocate {bytes} bytes");
            let remedy = "give that rank more memory, or send the data in parts";
            self.fail(Error::new(ErrorKind::System, problem, remedy).in_call(call))
        })
    }
}
