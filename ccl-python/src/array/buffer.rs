//! Arrays that have Python's buffer protocol.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::{Array, Element, not_contiguous, unsupported};
use crate::error::Result;

pub fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is live, and this thread is attached.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// A memoryview holds the export, since unlike a `Py_buffer` it can be dropped without the GIL.
pub fn borrow(view: Bound<'_, PyMemoryView>) -> Result<(Array, Py<PyAny>)> {
    let mut buffer = MaybeUninit::uninit();
    // SAFETY: the view is live. The buffer is read only if it was filled, and then released.
    let array = unsafe {
        if ffi::PyObject_GetBuffer(view.as_ptr(), buffer.as_mut_ptr(), ffi::PyBUF_FULL_RO) != 0 {
            return Err(PyErr::fetch(view.py()).into());
        }
        let array = describe(buffer.assume_init_ref());
        ffi::PyBuffer_Release(buffer.as_mut_ptr());
        array
    };
    Ok((array?, view.into_any().unbind()))
}

/// # Safety
///
/// A memoryview has filled `buffer`, with its format.
unsafe fn describe(buffer: &ffi::Py_buffer) -> Result<Array> {
    // SAFETY: passed on from the caller.
    let (format, is_contiguous) = unsafe {
        (CStr::from_ptr(buffer.format), ffi::PyBuffer_IsContiguous(buffer, b'C' as c_char) != 0)
    };
    let element = element(format.to_bytes(), buffer.itemsize);
    let element = element.ok_or_else(|| unsupported(&format!("{format:?}")))?;
    if !is_contiguous {
        return Err(not_contiguous());
    }
    let len = (buffer.len / buffer.itemsize) as usize;
    Ok(Array { address: buffer.buf as usize, len, element, is_writable: buffer.readonly == 0 })
}

/// `format` is in the syntax of the module `struct`. Only this machine's byte order is accepted.
fn element(format: &[u8], size: isize) -> Option<Element> {
    use ccl::DataType::*;
    let native: &[u8] = if cfg!(target_endian = "little") { b"@=<" } else { b"@=>!" };
    let code = match format {
        [order, code @ ..] if native.contains(order) => code,
        code => code,
    };
    let integer =
        |types: [_; 4]| types.into_iter().find(|it: &ccl::DataType| it.size() as isize == size);
    Some(match (code, size) {
        ([b'b' | b'h' | b'i' | b'l' | b'q' | b'n'], _) => {
            Element::Number(integer([I8, I16, I32, I64])?)
        }
        ([b'c' | b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'], _) => {
            Element::Number(integer([U8, U16, U32, U64])?)
        }
        (b"e", 2) => Element::Number(F16),
        (b"f", 4) => Element::Number(F32),
        (b"d", 8) => Element::Number(F64),
        (b"?", 1) => Element::Bool,
        (b"Zf", 8) => Element::Complex(F32),
        (b"Zd", 16) => Element::Complex(F64),
        _ => return None,
    })
}
