//! The verbs plugin of a packaged build. It is a separate library, so that ccl starts without
//! libibverbs.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::catalog::{Entry, Priority};
use super::{Context, plugin};

const VERBS_FILE: &str = "libccl-ib.so";
const PYTHON_EXTENSION: &str = "_native.abi3.so";

/// The transport `ib`, if this installation has its plugin. That is loaded on first use.
pub(super) fn verbs() -> Option<Entry> {
    static FILE: OnceLock<Option<PathBuf>> = OnceLock::new();
    let file =
        FILE.get_or_init(|| Some(library_folder()?.join(VERBS_FILE)).filter(|it| it.exists()));
    let file = file.as_deref()?;
    let open = move |context: &Context| {
        let remedy = "install libibverbs and its providers (rdma-core), or use another transport";
        plugin::load(file, remedy)?.open(&context.setup())
    };
    Some(Entry::new("ib", Priority::Hardware, Some(file.into()), open))
}

/// `PREFIX/lib`, if this code was loaded from a file in `PREFIX/bin` or `PREFIX/lib`, or is the
/// extension module in `PREFIX`.
fn library_folder() -> Option<PathBuf> {
    // Unlike `dladdr`, this gives an absolute path without symbolic links, also for an executable.
    let mappings = std::fs::read("/proc/self/maps").ok()?;
    let here = VERBS_FILE.as_ptr().addr();
    let mappings = String::from_utf8_lossy(&mappings);
    let file = mappings.lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        (start?..end?).contains(&here).then_some(&line[line.find('/')?..])
    });
    let (file, folder) = (Path::new(file?), Path::new(file?).parent()?);
    if file.ends_with(PYTHON_EXTENSION) {
        return Some(folder.join("lib"));
    }
    (folder.ends_with("bin") || folder.ends_with("lib")).then(|| folder.with_file_name("lib"))
}
