//! Tests that need a GPU, or the emulated one. All ranks may share one GPU; MPS makes that faster.

#![allow(clippy::undocumented_unsafe_blocks)]

#[path = "../support/mod.rs"]
mod support;

#[macro_use]
mod driver;
mod fixture;

mod bad_input;
mod chains;
mod collectives;
mod command;
mod direct_access;
mod emulated_only;
mod failures;
mod gpudirect;
mod groups;
mod invariance;
mod launch_order;
mod many_peers;
mod memory;
mod network;
mod one_sided;
mod opening;
mod ownership;
mod planning;
mod plugin;
mod replays;
mod reproducible;
mod statistics;
mod streams;
mod suspension;
