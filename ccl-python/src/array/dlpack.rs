//! Arrays that have DLPack. Their capsule is kept unconsumed, so dropping it ends the export.

use std::ffi::c_void;
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::{Array, Element, Memory, not_contiguous, not_exported, unsupported};
use crate::error::{Failure, Result};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;

const IS_READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLTensor`, with which the older `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means row-major order.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

pub fn borrow(object: &Bound<'_, PyAny>, memory: Memory) -> Result<(Array, Py<PyAny>)> {
    if matches!(memory, Memory::Gpu { .. }) {
        // An array in host memory would only complain of the stream.
        let device = object.call_method0(intern!(object.py(), "__dlpack_device__"));
        check_device(device.map_err(|cause| not_exported(&cause))?.extract()?, memory)?;
    }
    let exported = export(object, memory).map_err(|cause| not_exported(&cause))?;
    let (tensor, is_writable) = match exported.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            // SAFETY: the name promises this struct, whose version comes first in all versions.
            if unsafe { pointer.cast::<u32>().read() } != 1 {
                return Err(Failure::invalid("the array's DLPack is too new", "upgrade ccl"));
            }
            // SAFETY: it is of version 1, and lives as long as the capsule.
            let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
            (&versioned.tensor, versioned.flags & (IS_READ_ONLY | IS_COPY) == 0)
        }
        Err(_) => {
            let pointer = exported.pointer_checked(Some(c"dltensor"))?;
            // SAFETY: the name promises this struct, which lives as long as the capsule.
            (unsafe { pointer.cast::<Tensor>().as_ref() }, !says_read_only(object))
        }
    };
    check_device((tensor.device_type, tensor.device_id), memory)?;
    let element = element(tensor).ok_or_else(|| {
        unsupported(&format!(
            "{} x {} bits of DLPack's kind {}",
            tensor.lanes, tensor.bits, tensor.code
        ))
    })?;
    // SAFETY: the exporter has filled it in.
    let len = unsafe { contiguous_len(tensor) }.ok_or_else(not_contiguous)?;
    let address = (tensor.data as usize).wrapping_add(tensor.byte_offset as usize);
    Ok((Array { address, len, element, is_writable }, exported.into_any().unbind()))
}

fn export<'py>(object: &Bound<'py, PyAny>, memory: Memory) -> PyResult<Bound<'py, PyCapsule>> {
    let py = object.py();
    let options = PyDict::new(py);
    if let Memory::Gpu { stream, .. } = memory {
        options.set_item(intern!(py, "stream"), stream)?;
    }
    options.set_item(intern!(py, "max_version"), (1, 1))?;
    let call = || object.call_method(intern!(py, "__dlpack__"), (), Some(&options));
    let exported = match call() {
        // This is how the protocol detects an exporter from before version 1.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version").and_then(|()| call())
        }
        exported => exported,
    };
    Ok(exported?.cast_into()?)
}

/// The older struct has no flags, but libraries of immutable GPU arrays say so here.
fn says_read_only(object: &Bound<'_, PyAny>) -> bool {
    let flag =
        || object.getattr("__cuda_array_interface__")?.get_item("data")?.get_item(1)?.is_truthy();
    flag().unwrap_or(false)
}

fn check_device((kind, id): (i32, i32), memory: Memory) -> Result<()> {
    let expected = match (memory, kind) {
        (Memory::Host, CPU | CUDA_PINNED) => return Ok(()),
        (Memory::Gpu { ordinal, .. }, CUDA) if usize::try_from(id) == Ok(ordinal) => {
            return Ok(());
        }
        (Memory::Host, _) => "in host memory".into(),
        (Memory::Gpu { ordinal, .. }, _) => format!("on GPU {ordinal}"),
    };
    let remedy = "put all arrays of a call in host memory, or on this rank's one GPU";
    Err(Failure::invalid(format_args!("an array is not {expected}"), remedy))
}

fn element(tensor: &Tensor) -> Option<Element> {
    let Tensor { code, bits, lanes: 1, .. } = *tensor else { return None };
    let name = match (code, bits) {
        (0, _) => format!("int{bits}"),
        (1, _) => format!("uint{bits}"),
        (2, _) => format!("float{bits}"),
        (4, _) => format!("bfloat{bits}"),
        (5, _) => format!("complex{bits}"),
        (6, 8) => "bool".into(),
        (10, 8) => "float8_e4m3fn".into(),
        (12, 8) => "float8_e5m2".into(),
        _ => return None,
    };
    Element::named(&name).ok()
}

/// # Safety
///
/// The shape, and the strides unless they are null, have an entry for each dimension.
unsafe fn contiguous_len(tensor: &Tensor) -> Option<usize> {
    let dimensions = usize::try_from(tensor.dimensions).ok()?;
    let list = |start: *const i64| {
        // SAFETY: passed on from the caller.
        (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, dimensions) })
    };
    let (shape, strides) = (list(tensor.shape).unwrap_or_default(), list(tensor.strides));
    if shape.contains(&0) {
        return Some(0);
    }
    let mut len = 1_i64;
    for (index, &extent) in shape.iter().enumerate().rev() {
        if extent != 1 && strides.is_some_and(|strides| strides[index] != len) {
            return None;
        }
        len = len.checked_mul(extent)?;
    }
    len.try_into().ok()
}
