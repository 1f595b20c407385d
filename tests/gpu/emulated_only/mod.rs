//! Tests of machines that only the emulator can stand in for. The `gpu` suite leaves them out.

mod driver_use;
mod fabric;
mod machine;
mod paths;
mod residency;
