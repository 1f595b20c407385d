//! Compiles the logger that plugins call.

fn main() {
    println!("cargo::rerun-if-changed=src/logger.c");
    cc::Build::new().file("src/logger.c").compile("ccl_net_nccl_logger");
}
