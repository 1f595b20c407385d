//! A driver may return codes that did not exist when its bindings were written.

use std::path::Path;
use std::process::Command;

use ccl_core::ErrorKind;

/// Every function fails with `CUDA_ERROR_DEVICE_UNAVAILABLE`, which came after cust's enum.
const DRIVER: &str = "
static int fail(void) { return 46; }
int cuGetProcAddress(const char *name, void **function) { *function = fail; return 0; }
";

#[test]
fn an_unknown_code_is_an_error_that_names_it() {
    let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join("newer_driver.c");
    let library = source.with_extension("so");
    std::fs::write(&source, DRIVER).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]).args([&library, &source]);
    assert!(compiler.status().unwrap().success());
    // SAFETY: it has no initialisers. Once it is loaded, its soname finds it before any real driver.
    let _driver = unsafe { libloading::Library::new(&library) }.unwrap();

    let error = ccl_cuda::device_count().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.problem().contains("CUDA error 46"), "{error}");
}
