//! The memory behind a call's arguments.

mod buffer;
mod dlpack;

use ccl::DataType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::error::{Failure, Result};

/// What an array's elements are. Those that ccl lacks travel as numbers that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Number(DataType),
    Bool,
    /// Two of these.
    Complex(DataType),
}

/// Each element type under its name in NumPy and PyTorch.
const NAMES: &[(&str, Element)] = {
    use DataType::*;
    use Element::*;
    &[
        ("float32", Number(F32)),
        ("bfloat16", Number(BF16)),
        ("float16", Number(F16)),
        ("float64", Number(F64)),
        ("uint8", Number(U8)),
        ("int64", Number(I64)),
        ("int32", Number(I32)),
        ("int16", Number(I16)),
        ("int8", Number(I8)),
        ("uint16", Number(U16)),
        ("uint32", Number(U32)),
        ("uint64", Number(U64)),
        ("float8_e4m3fn", Number(F8E4M3)),
        ("float8_e5m2", Number(F8E5M2)),
        ("bool", Bool),
        ("complex32", Complex(F16)),
        ("complex64", Complex(F32)),
        ("complex128", Complex(F64)),
    ]
};

impl Element {
    fn named(name: &str) -> Result<Self> {
        let found = NAMES.iter().find(|(known, _)| *known == name);
        found.map(|(_, element)| *element).ok_or_else(|| unsupported(name))
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(_, element)| *element == self).map_or("unknown", |(name, _)| name)
    }

    /// The type that travels, and how many of it make one element.
    pub fn parts(self) -> (DataType, usize) {
        match self {
            Self::Number(data_type) => (data_type, 1),
            Self::Bool => (DataType::U8, 1),
            Self::Complex(data_type) => (data_type, 2),
        }
    }
}

/// Contiguous elements.
#[derive(Clone, Copy)]
pub struct Array {
    pub address: usize,
    pub len: usize,
    pub element: Element,
    pub is_writable: bool,
}

/// An array whose maker keeps it alive and vouches for it. `ccl.torch` passes tensors so, which
/// is several times as fast as DLPack.
#[pyclass(frozen, module = "ccl._native")]
pub struct RawArray {
    array: Array,
    _owner: Py<PyAny>,
}

#[pymethods]
impl RawArray {
    #[new]
    fn new(owner: Py<PyAny>, address: usize, len: usize, element: &str) -> Result<Self> {
        let element = Element::named(element)?;
        Ok(Self { array: Array { address, len, element, is_writable: true }, _owner: owner })
    }
}

/// Where a communicator expects its arrays.
#[derive(Clone, Copy)]
pub enum Memory {
    Host,
    /// Their earlier work is ordered before `stream`.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    Gpu {
        ordinal: usize,
        stream: usize,
    },
}

/// The array in `object`, which stays where it is for as long as the second value lives.
pub fn borrow(object: &Bound<'_, PyAny>, memory: Memory) -> Result<(Array, Py<PyAny>)> {
    if let Ok(raw) = object.cast_exact::<RawArray>() {
        return Ok((raw.get().array, object.clone().unbind()));
    }
    let has_dlpack = || object.hasattr(intern!(object.py(), "__dlpack__"));
    if matches!(memory, Memory::Host) && buffer::is_offered_by(object) {
        match PyMemoryView::from(object) {
            Ok(view) => return buffer::borrow(view),
            // It may be on a GPU, or have a type that only DLPack can name.
            Err(_) if has_dlpack()? => {}
            Err(cause) => return Err(not_exported(&cause)),
        }
    }
    if has_dlpack()? {
        return dlpack::borrow(object, memory);
    }
    let name = object.get_type().name()?;
    Err(match memory {
        Memory::Host => Failure::invalid(
            format_args!("a {name} has neither the buffer protocol nor DLPack"),
            "pass an array or a tensor",
        ),
        Memory::Gpu { ordinal, .. } => Failure::invalid(
            format_args!("a {name} is not on GPU {ordinal}"),
            "put all arrays of a call on one device",
        ),
    })
}

fn unsupported(name: &str) -> Failure {
    let remedy = "convert the array, or pass a view of it as bytes";
    Failure::invalid(format_args!("elements of type {name} are not supported"), remedy)
}

fn not_contiguous() -> Failure {
    Failure::invalid("the array is not contiguous in row-major order", "pass a contiguous copy")
}

/// The array's own library has refused, and knows best why.
fn not_exported(cause: &PyErr) -> Failure {
    Failure::invalid(format_args!("the array cannot be shared ({cause})"), "pass a plain array")
}
