//! The encoding of control messages. Decoding allocates in proportion to the bytes it is given.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

use crate::types::{CallRecord, Error, ErrorKind, Series, Signature};

pub(super) trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Reads one value from the start of `bytes`, consuming at least one byte.
    fn take(bytes: &mut &[u8]) -> Option<Self>;

    fn put_all(items: &[Self], out: &mut Vec<u8>) {
        items.iter().for_each(|item| item.put(out));
    }

    fn take_all(len: usize, bytes: &mut &[u8]) -> Option<Vec<Self>> {
        (0..len).map(|_| Self::take(bytes)).collect()
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.put(&mut out);
        out
    }

    fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes).filter(|_| bytes.is_empty())
    }
}

/// Implements [`Wire`] for a struct, as its fields in the order given.
macro_rules! wire_struct {
    ($name:ident { $($field:ident),* }) => {
        impl $crate::control::wire::Wire for $name {
            fn put(&self, out: &mut alloc::vec::Vec<u8>) {
                $($crate::control::wire::Wire::put(&self.$field, out);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::control::wire::Wire::take(bytes)?),* })
            }
        }
    };
}

/// Implements [`Wire`] for an enum, as a tag and then the variant's fields.
macro_rules! wire_enum {
    ($name:ident { $($tag:literal => $variant:ident { $($field:ident),* }),* $(,)? }) => {
        impl $crate::control::wire::Wire for $name {
            fn put(&self, out: &mut alloc::vec::Vec<u8>) {
                match self {
                    $(Self::$variant { $($field),* } => {
                        out.push($tag);
                        $($crate::control::wire::Wire::put($field, out);)*
                    })*
                }
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                match <u8 as $crate::control::wire::Wire>::take(bytes)? {
                    $($tag => Some(Self::$variant {
                        $($field: $crate::control::wire::Wire::take(bytes)?),*
                    }),)*
                    _ => None,
                }
            }
        }
    };
}

pub(super) use {wire_enum, wire_struct};

macro_rules! wire_integer {
    ($($integer:ty),*) => {$(
        impl Wire for $integer {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let (head, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self::from_le_bytes(*head))
            }
        }
    )*};
}

wire_integer!(u32, u64, u128);

impl Wire for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off_first().copied()
    }

    fn put_all(items: &[Self], out: &mut Vec<u8>) {
        out.extend_from_slice(items);
    }

    fn take_all(len: usize, bytes: &mut &[u8]) -> Option<Vec<Self>> {
        bytes.split_off(..len).map(<[u8]>::to_vec)
    }
}

/// Ranks and lengths, which all fit in 32 bits.
impl Wire for usize {
    fn put(&self, out: &mut Vec<u8>) {
        (*self as u32).put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u32::take(bytes).map(|number| number as usize)
    }
}

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u8::take(bytes).map(|byte| byte != 0)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? { T::take(bytes).map(Some) } else { Some(None) }
    }
}

impl<T: Wire> Wire for Box<T> {
    fn put(&self, out: &mut Vec<u8>) {
        T::put(self, out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        T::take(bytes).map(Self::new)
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        T::put_all(self, out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        T::take_all(usize::take(bytes)?, bytes)
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        A::take(bytes).zip(B::take(bytes))
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        self.as_bytes().to_vec().put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Vec::take(bytes)?).ok()
    }
}

impl Wire for Signature {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(bytemuck::bytes_of(self));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        bytes.split_off(..size_of::<Self>()).map(bytemuck::pod_read_unaligned)
    }
}

wire_enum!(Series { 0 => Collectives {}, 1 => Sends { peer }, 2 => Receives { peer }, 3 => Children { set }, 4 => OneSided { peer } });
wire_struct!(CallRecord { number, signature, series, is_finished, caller, launch });

wire_enum!(ErrorKind {
    0 => InvalidArgument {},
    1 => InvalidSetting {},
    2 => Unavailable {},
    3 => System {},
    4 => Device {},
    5 => Mismatch {},
    6 => PeerLost {},
    7 => Protocol {},
    8 => Timeout {},
    9 => Aborted {},
});

/// The error's rank and call are not sent: the receiver adds its own.
impl Wire for Error {
    fn put(&self, out: &mut Vec<u8>) {
        self.kind().put(out);
        String::from(self.problem()).put(out);
        String::from(self.remedy()).put(out);
        self.peer().put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let error = Self::new(Wire::take(bytes)?, String::take(bytes)?, String::take(bytes)?);
        Some(<Option<usize> as Wire>::take(bytes)?.into_iter().fold(error, Self::with_peer))
    }
}
