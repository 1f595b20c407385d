//! The crate of this name makes cust need a CUDA toolkit to build, and a driver to start. This one
//! links functions that look for the driver when they are first called.

use std::path::PathBuf;
use std::{env, fs};

/// Called by the build scripts of cust and cust_raw. The second is enough.
pub fn include_cuda() {
    println!("cargo:rerun-if-changed=build.rs");
    if env::var("CARGO_PKG_NAME").as_deref() != Ok("cust_raw") {
        return;
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let source = folder.join("forward.c");
    fs::write(&source, include_str!("../forward.c")).expect("OUT_DIR is writable");
    cc::Build::new().file(source).flag("-fvisibility=hidden").compile("lazy_driver");
    println!("cargo:rustc-link-lib=dl");
}
