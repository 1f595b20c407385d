//! libibverbs' types and functions, which `build.rs` generates from the system's header.

#![allow(dead_code, nonstandard_style, unnecessary_transmutes, unsafe_op_in_unsafe_fn)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
