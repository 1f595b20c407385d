//! Pointer arguments. Only C makes these values, and it promises that each is null or valid for
//! the use that the headers describe.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{Ordering, fence};

use crate::status::{Failure, Result};

fn null(name: &str) -> Failure {
    Failure::argument(format_args!("`{name}` is NULL"), "pass a valid pointer")
}

/// An output argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

/// An [`Out`] that is not null.
pub struct Slot<T>(*mut T);

// SAFETY: a caller of work that goes on in the background keeps the pointer valid until that ends.
unsafe impl<T: Send> Send for Slot<T> {}

impl<T> Out<T> {
    /// `name` is the argument's, for the error.
    pub fn slot(self, name: &str) -> Result<Slot<T>> {
        if self.0.is_null() { Err(null(name)) } else { Ok(Slot(self.0)) }
    }

    /// For a result that the caller need not ask for.
    pub fn set_unless_null(self, value: T) {
        if !self.0.is_null() {
            Slot(self.0).set(value);
        }
    }

    /// The elements of an array, which the caller says has `len` of them.
    pub fn slots(self, name: &str, len: usize) -> Result<Vec<Slot<T>>> {
        let first = self.slot(name)?.0;
        Ok((0..len).map(|index| Slot(first.wrapping_add(index))).collect())
    }
}

impl<T> Slot<T> {
    pub fn set(&self, value: T) {
        // Another thread may be polling this address, and use the value at once.
        fence(Ordering::Release);
        // SAFETY: the pointer is not null, so C promises that it is writable.
        unsafe { self.0.write_volatile(value) }
    }
}

/// A pointer to values that are read during the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// The same argument, where the caller's version of NCCL makes it a `U`.
    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }

    /// An array that the caller says has `len` values.
    pub fn slice(&self, name: &str, len: usize) -> Result<&[T]> {
        if self.is_null() {
            return Err(null(name));
        }
        // SAFETY: the pointer is not null, so C promises that many readable values.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }
}

/// A scalar that C keeps in a communicator's kind of memory, for use in later calls.
#[derive(Clone, Copy)]
pub struct Address(*const u8);

// SAFETY: memory belongs to no thread.
unsafe impl Send for Address {}

impl Address {
    pub fn on_host(self) -> In<u8> {
        In(self.0)
    }

    pub fn on_gpu(self) -> *const u8 {
        self.0
    }
}

impl In<u8> {
    pub fn address(self, name: &str) -> Result<Address> {
        if self.is_null() { Err(null(name)) } else { Ok(Address(self.0)) }
    }
}

impl In<c_char> {
    pub fn text(self) -> Option<String> {
        // SAFETY: a pointer that is not null is to a C string.
        (!self.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// A pointer to a struct that starts with its own size, since versions of it differ in length.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Versioned<T>(*mut T);

/// A C struct whose first field is its size, and whose fields can hold any bits.
///
/// # Safety
///
/// The type is as described.
pub unsafe trait SelfSized: Copy {}

impl<T: SelfSized> Versioned<T> {
    /// `defaults`, with those fields replaced that the caller's version has.
    pub fn read_over(self, mut defaults: T) -> Option<T> {
        let len = self.common_len()?;
        // SAFETY: both structs have `len` bytes, and any bits are valid in ours.
        unsafe { self.0.cast::<u8>().copy_to_nonoverlapping((&raw mut defaults).cast(), len) };
        Some(defaults)
    }

    /// Writes those fields of `value` that the caller's version has.
    pub fn write(self, value: T) {
        if let Some(len) = self.common_len() {
            // SAFETY: both structs have `len` bytes, and this one is for results.
            unsafe { self.0.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), len) };
        }
    }

    fn common_len(self) -> Option<usize> {
        // SAFETY: a pointer that is not null is to a struct that starts with its size.
        unsafe { self.0.cast::<usize>().as_ref() }.map(|size| size_of::<T>().min(*size))
    }
}

/// For a struct that has shown that it starts with its size.
impl<T: SelfSized> From<In<u64>> for Versioned<T> {
    fn from(words: In<u64>) -> Self {
        Self(words.0.cast_mut().cast())
    }
}

impl<T> Default for Out<T> {
    fn default() -> Self {
        Self(std::ptr::null_mut())
    }
}

impl<T> Default for In<T> {
    fn default() -> Self {
        Self(std::ptr::null())
    }
}

impl<T> Default for Versioned<T> {
    fn default() -> Self {
        Self(std::ptr::null_mut())
    }
}
