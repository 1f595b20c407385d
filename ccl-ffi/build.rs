//! Gives the library NCCL's name.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl.so.2");
    // Our threads may outlive the last handle, so `dlclose` must leave their code mapped.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
