//! Reduction operators, built in and created.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};

use ccl::{DataType, Op, Scalar};

use super::data_type;
use crate::backend::Factor;
use crate::boundary::export;
use crate::comm::{Comm, Operator};
use crate::handles::Handle;
use crate::pointers::{In, Out};
use crate::status::{Failure, Result, lock};

const BUILT_IN: [Op; 5] = [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg];
const ON_DEVICE: c_int = 0;
const ON_HOST: c_int = 1;

export! {
    twice

    fn ncclRedOpCreatePreMulSum(
        op: Out<c_int>, scalar: In<u8>, kind: c_int, residence: c_int, comm: Handle,
    ) {
        let (comm, slot, data_type) = (comm.comm()?, op.slot("op")?, data_type(kind)?);
        comm.ready()?;
        let factor = match residence {
            ON_DEVICE => Factor::At(scalar.address("scalar")?),
            ON_HOST => Factor::Value(read(scalar, data_type)?),
            _ => {
                let remedy = "pass ncclScalarDevice or ncclScalarHostImmediate";
                return Err(Failure::argument(format_args!("`residence` is {residence}"), remedy));
            }
        };
        let mut operators = lock(&comm.operators);
        let number = std::iter::repeat_with(next_number).find(|it| !operators.contains_key(it));
        let number = number.expect("the numbers do not end");
        operators.insert(number, Operator { data_type, factor });
        slot.set(number);
        Ok(())
    }

    fn ncclRedOpDestroy(op: c_int, comm: Handle) {
        if (0..BUILT_IN.len() as c_int).contains(&op) {
            let problem = format_args!("operator {op} is built in");
            return Err(Failure::argument(problem, "destroy only those that were created"));
        }
        lock(&comm.comm()?.operators).remove(&op).map(drop).ok_or_else(|| unknown(op))
    }
}

/// Counts across communicators, so that passing an operator to the wrong one is an error.
fn next_number() -> c_int {
    static CREATED: AtomicU32 = AtomicU32::new(0);
    // Far above the built-in ones, so that a mistaken small number is rejected.
    const FIRST: u32 = 1 << 30;
    (FIRST + CREATED.fetch_add(1, Ordering::Relaxed) % (FIRST - 1)) as c_int
}

fn read(scalar: In<u8>, data_type: DataType) -> Result<Scalar> {
    let bytes = scalar.slice("scalar", data_type.size())?;
    Ok(Scalar::from_bytes(data_type, bytes).expect("the bytes are one element's"))
}

/// The operator numbered `op`, and the address of its factor if that is on a GPU.
#[inline]
pub fn resolve(op: c_int, data_type: DataType, comm: &Comm) -> Result<(Op, Option<*const u8>)> {
    match BUILT_IN.get(op as usize) {
        Some(op) => Ok((*op, None)),
        None => resolve_created(op, data_type, comm),
    }
}

fn resolve_created(op: c_int, data_type: DataType, comm: &Comm) -> Result<(Op, Option<*const u8>)> {
    let operator = lock(&comm.operators).get(&op).copied().ok_or_else(|| unknown(op))?;
    if operator.data_type != data_type {
        let problem = format_args!("the operator is for {}, not {data_type}", operator.data_type);
        return Err(Failure::argument(problem, "create one for each type"));
    }
    let (value, on_gpu) = match operator.factor {
        Factor::Value(value) => (value, None),
        Factor::At(scalar) if comm.joined()?.ordinal().is_none() => {
            (read(scalar.on_host(), data_type)?, None)
        }
        Factor::At(scalar) => {
            let unused = Scalar::from_bytes(data_type, &[0; 8]).expect("no element is longer");
            (unused, Some(scalar.on_gpu()))
        }
    };
    Ok((Op::PreMulSum(value), on_gpu))
}

fn unknown(op: c_int) -> Failure {
    let remedy = "pass a built-in one, or one created for this communicator and not yet destroyed";
    Failure::argument(format_args!("{op} is no operator"), remedy)
}
