//! Calls as Python describes them, checked and turned into ccl's.

use ccl::raw::{self, Call, Collective, Counts, RawBuffers, Side};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use smallvec::SmallVec;

use crate::array::{self, Array, Memory};
use crate::error::{Failure, Result};
use crate::op;

/// The objects that keep a group's arrays in place.
pub type Owners = SmallVec<[Py<PyAny>; 2]>;

/// The calls of a group. Their buffers are valid for as long as their owners live.
pub struct Calls(SmallVec<[(Call, RawBuffers); 2]>);

// SAFETY: the pointers are only handed on to ccl, which uses buffers from any thread.
unsafe impl Sync for Calls {}

impl Calls {
    pub fn as_slice(&self) -> &[(Call, RawBuffers)] {
        &self.0
    }
}

/// `Call` of `ccl/_call.py`.
#[derive(FromPyObject)]
struct Arguments<'py>(
    Bound<'py, PyString>,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    Bound<'py, PyString>,
    i64,
    Option<Vec<i64>>,
    Option<Vec<i64>>,
);

/// The rank that makes the calls.
#[derive(Clone, Copy)]
pub struct Caller {
    pub rank: usize,
    pub size: usize,
    pub memory: Memory,
}

impl Caller {
    pub fn resolve(self, group: &Bound<'_, PyList>) -> Result<(Calls, Owners)> {
        let (mut calls, mut owners) = (SmallVec::new(), Owners::new());
        for arguments in group {
            let arguments: Arguments = arguments.extract()?;
            let name = arguments.0.to_str()?;
            let collective = Collective::ALL.iter().find(|it| it.name() == name);
            let collective = collective.copied().map_or_else(|| name.parse(), Ok)?;
            let named = |error: ccl::Error| error.in_call(collective).on_rank(self.rank);
            calls.push(self.one(collective, &arguments, &mut owners).map_err(|it| it.map(named))?);
        }
        Ok((Calls(calls), owners))
    }

    fn one(
        self,
        collective: Collective,
        Arguments(_, data, out, op, root, counts, receive_counts): &Arguments<'_>,
        owners: &mut Owners,
    ) -> Result<(Call, RawBuffers)> {
        if collective == Collective::Barrier {
            return Ok((Call::barrier(), RawBuffers::NONE));
        }
        let mut borrow = |object: &Option<Bound<'_, PyAny>>| -> Result<Option<Array>> {
            let Some(object) = object else { return Ok(None) };
            let (array, owner) = array::borrow(object, self.memory)?;
            owners.push(owner);
            Ok(Some(array))
        };
        let data =
            borrow(data)?.ok_or_else(|| Failure::invalid("the data is None", "pass an array"))?;
        let out = borrow(out)?;
        let (data_type, parts) = data.element.parts();
        let counts = match (scale(counts, parts)?, scale(receive_counts, parts)?) {
            (None, None) => Counts::Even(0),
            (Some(send), Some(receive)) => Counts::per_pair(&send, &receive),
            (Some(counts), None) if collective != Collective::AllToAll => Counts::per_rank(&counts),
            _ => return Err(Failure::invalid("one list of counts is missing", "pass both")),
        };
        let mut call = Call::new(collective, data_type, counts).with_root(natural(*root, "rank")?);
        if collective.reduces() {
            call.op = op::parse(op.to_str()?, data.element)?;
        }
        self.check(&call, data, out)?;
        let extent = |array: Array| (array.address as *mut u8, array.len * parts);
        let buffers = raw::fit(&mut call, extent(data), out.map(extent), self.rank, self.size)?;
        if matches!(call.counts, Counts::Even(count) if count % parts != 0) {
            let problem = format_args!("the elements cannot be divided among {} ranks", self.size);
            return Err(Failure::invalid(
                problem,
                format_args!("pass a multiple of {}", self.size),
            ));
        }
        Ok((call, buffers))
    }

    fn check(self, call: &Call, data: Array, out: Option<Array>) -> Result<()> {
        if let Some(out) = out.filter(|out| out.element != data.element) {
            let (input, output) = (data.element.name(), out.element.name());
            let problem = format_args!("the input holds {input}, but the output {output}");
            return Err(Failure::invalid(problem, "pass arrays of one type"));
        }
        // In place, the root of these has its result already.
        let only_reads = out.is_none()
            && call.root == self.rank
            && matches!(call.collective, Collective::Broadcast | Collective::Scatter);
        if call.uses(Side::Output, self.rank) && !only_reads && !out.unwrap_or(data).is_writable {
            return Err(Failure::invalid(
                "the array for the result is read-only",
                "pass a writable one",
            ));
        }
        Ok(())
    }
}

fn scale(counts: &Option<Vec<i64>>, parts: usize) -> Result<Option<Vec<usize>>> {
    let scaled = |count: &i64| Ok(natural(*count, "count")?.saturating_mul(parts));
    counts.as_ref().map(|counts| counts.iter().map(scaled).collect()).transpose()
}

fn natural(number: i64, what: &str) -> Result<usize> {
    let negative =
        |_| Failure::invalid(format_args!("the {what} {number} is negative"), "pass 0 or more");
    number.try_into().map_err(negative)
}
