//! Generates the bindings from the system's libibverbs header.
//!
//! The `ibverbs-sys` crate is optional, as it makes dependents compile all of rdma-core with CMake.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-lib=ibverbs");
    let bindings = bindgen::builder()
        .header_contents("ccl_verbs.h", "#include <infiniband/verbs.h>")
        .allowlist_item("_?ibv_.*|ib_uverbs_query_port_flags|verbs_context")
        .bitfield_enum("ibv_(access_flags|qp_attr_mask|send_flags|wc_flags)")
        .constified_enum_module("ibv_(port_state|qp_state|qp_type|wc_status|wr_opcode)")
        .prepend_enum_name(false)
        .derive_default(true)
        .formatter(bindgen::Formatter::None)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate();
    match bindings {
        Ok(bindings) => {
            let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
            bindings.write_to_file(folder.join("verbs.rs")).expect("OUT_DIR is writable");
        }
        Err(cause) => println!(
            "cargo::error=the `ib` feature needs libibverbs' headers: install libibverbs-dev or \
             rdma-core-devel ({})",
            cause.to_string().trim().replace('\n', "; ")
        ),
    }
}
