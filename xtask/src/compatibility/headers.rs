//! Compares two versions of the C headers by what GCC makes of them, so that comments, layout and
//! the names of parameters do not count.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{Run, command, target};

/// The version of NCCL's interface that the header follows may rise.
const MAY_CHANGE: [&str; 4] =
    ["_NCCL_MINOR ", "_NCCL_PATCH ", "_NCCL_VERSION_CODE ", "_ncclNumResults "];

/// Struct tags that NCCL has renamed since. Programs use the typedefs, and C++ names their symbols
/// by the tags, so the tags follow NCCL's.
const RENAMED: [(&str, &str); 2] =
    [("_ncclConfig_v22700", "_ncclConfig_v23100"), ("_ncclWindow", "_ncclWindow_vidmem")];

/// One line for each constant, macro, type and function of the headers in `folders`.
pub fn declarations(folders: &[&str]) -> Result<BTreeSet<String>> {
    let scratch = target("c-interface")?;
    let (types, prototypes) = (scratch.join("types"), scratch.join("prototypes"));
    let mut gcc = command("gcc");
    gcc.args(folders.iter().map(|folder| format!("-I{folder}")));
    gcc.args(["-include", "ccl.h", "-include", "ccl_transport.h", "-S", "-xc", "/dev/null"]);
    // The dump for Go has every value and field. It drops `const`, which the prototypes keep.
    gcc.arg(format!("-fdump-go-spec={}", types.display())).arg("-aux-info").arg(&prototypes);
    gcc.args(["-o", "/dev/null"]).run()?;

    let text = fs::read_to_string(types)? + &fs::read_to_string(prototypes)?;
    let lines: BTreeSet<_> = text.lines().filter_map(declaration).collect();
    for kind in ["const ", "type ", "extern ", "macro "] {
        ensure!(lines.iter().any(|line| line.starts_with(kind)), "gcc listed no {kind}declaration");
    }
    Ok(lines)
}

fn declaration(line: &str) -> Option<String> {
    // A prototype follows a comment that holds its file and line.
    let line = line.split_once(" */ ").map_or(line, |(_, prototype)| prototype);
    let is_ours = line.to_lowercase().contains("ccl") && !line.starts_with("/*");
    // The fields decide a struct's size.
    let is_derived = line.starts_with("const _sizeof_");
    if !is_ours || is_derived || MAY_CHANGE.iter().any(|name| line.contains(name)) {
        return None;
    }
    // An initializer grows with its struct, so only its name is kept.
    match line.strip_prefix("// unknowndefine ").and_then(|rest| rest.split_once(" {")) {
        Some((name, _)) => Some(format!("macro {name}")),
        None => Some(line.split_inclusive([' ', '*']).map(renamed).collect()),
    }
}

fn renamed(word: &str) -> String {
    let name = word.trim_end();
    let new = RENAMED.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| new);
    word.replacen(name, new, 1)
}

/// The `released` declarations that `current` lacks. A struct that begins with its size may grow.
pub fn changed(released: &BTreeSet<String>, current: &BTreeSet<String>) -> Vec<String> {
    let has_grown = |line: &str| {
        let fields = line.split("Godump_").next().unwrap_or(line).trim_end_matches('}');
        line.contains(" struct { size ") && current.iter().any(|it| it.starts_with(fields))
    };
    released.difference(current).filter(|line| !has_grown(line)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(released: &str, current: &str) -> bool {
        let [released, current] =
            [released, current].map(|it| declaration(it).into_iter().collect());
        changed(&released, &current).is_empty()
    }

    #[test]
    fn only_a_struct_with_a_size_may_grow_and_only_at_its_end() {
        let sized = "type _cclA struct { size uint64; a int32; Godump_0_pad [4]byte; }";
        assert!(holds(sized, "type _cclA struct { size uint64; a int32; b int32; }"));
        assert!(!holds(sized, "type _cclA struct { size uint64; b int32; a int32; }"));
        assert!(!holds(sized, "type _cclA struct { size uint64; a int64; }"));
        assert!(!holds("type _cclB struct { a int32; }", "type _cclB struct { a int32; b int8; }"));
    }

    #[test]
    fn a_prototype_may_move_but_not_change() {
        let released = "/* a/ccl.h:1:NC */ extern void cclF (const int *);";
        assert!(holds(released, "/* b/ccl.h:9:NC */ extern void cclF (const int *);"));
        assert!(!holds(released, "/* a/ccl.h:1:NC */ extern void cclF (int *);"));
    }
}
