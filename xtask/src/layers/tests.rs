use std::io;
use std::path::Path;

use super::rules::{Layers, check_crates, check_modules};
use super::source::Crate;

const LOW_THEN_HIGH: Layers = Layers::new("", &[&["low"], &["high"]]);

fn violations(files: &[(&str, &str)], layers: &[Layers]) -> Vec<String> {
    let read = |path: &Path| {
        let file = files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| text.to_string()).ok_or(io::ErrorKind::NotFound.into())
    };
    check_modules(&Crate::parse(Path::new("lib.rs"), &read).unwrap(), layers)
}

/// The violations where `code` is a file of the lower of two layers.
fn in_low_layer(code: &str) -> Vec<String> {
    let root = "mod low; mod high; pub use high::{Thing as Renamed, Thing}; pub use high::more::*;
        pub use high::more as moved; pub mod facade { pub use crate::high::Thing; }
        pub use low::Own; pub use other_crate::Foreign;";
    let high = "pub struct Thing; pub mod more { pub struct Globbed; }
        #[macro_export] macro_rules! exported { () => {} } use crate::low::Own;";
    let low = "mod file; pub struct Own;";
    let files = [("lib.rs", root), ("high.rs", high), ("low/mod.rs", low), ("low/file.rs", code)];
    violations(&files, &[LOW_THEN_HIGH])
}

#[test]
fn an_upward_import_is_reported_with_its_file_and_line() {
    assert_eq!(
        in_low_layer("\nuse crate::high::Thing;"),
        ["low/file.rs:2: `crate::high::Thing`: low may not import high"]
    );
}

#[test]
fn an_upward_import_is_found_however_it_is_spelt() {
    for code in [
        "use crate::{low::Own, high::{self}};",
        "use crate::high::*;",
        "use super::super::high;",
        "fn f() { use crate::high::Thing as _; }",
        "fn f(_: Vec<crate::high::Thing>) {}",
        "fn f() { super::super::high::g() }",
        "impl crate::high::Trait for u8 {}",
        "fn f() { assert!(x == (0..crate::high::LIMIT)) }",
        "macro_rules! m { () => { $crate::high::Thing } }",
        "m! { use crate::{low, high::Thing}; }",
        "fn f() { crate::exported!() }",
        "use crate::Thing;",
        "use crate::Renamed;",
        "use crate::Globbed;",
        "use crate::moved::Globbed;",
        "use crate::facade::Thing;",
        "use crate::*; fn f(_: Thing) {}",
        "use crate as top; fn f(_: top::Thing) {}",
        "mod inline { use crate::Thing; }",
        "#[cfg(any(test, feature = \"a\"))] use crate::Thing;",
        "#[cfg(not(test))] use crate::Thing;",
    ] {
        let found = in_low_layer(code);
        assert!(
            found.len() == 1 && found[0].ends_with("low may not import high"),
            "{code}: {found:?}"
        );
    }
}

#[test]
fn tests_doc_links_and_other_crates_are_no_imports() {
    for code in [
        "use crate::{Foreign, Own}; use super::Own as _; use log::log;",
        "use other_crate::high::Thing;",
        "/// See [`crate::high::Thing`].\nfn f() { g(\"crate::high::Thing\") }",
        "use crate::*; fn f(high: u8) { m!(high, x.Thing); high }",
        "#[cfg(test)] use crate::Thing;",
        "#[cfg(all(test, unix))] mod tests { use crate::Thing; }",
        "#[cfg(test)] mod in_a_file_that_is_never_read;",
        "#![cfg(test)] use crate::Thing;",
        "#[test] fn f() { crate::high::g() }",
        "impl A { #[cfg(test)] fn f() { crate::high::g() } }",
    ] {
        assert_eq!(in_low_layer(code), [""; 0], "{code}");
    }
}

#[test]
fn modules_of_one_row_do_not_import_each_other() {
    let files = [("lib.rs", "mod a; mod b;"), ("a.rs", "use crate::b;"), ("b.rs", "")];
    let found = violations(&files, &[Layers::new("", &[&["a", "b"]])]);
    assert_eq!(found, ["a.rs:1: `crate::b`: a may not import b"]);
}

#[test]
fn a_layer_can_be_held_to_some_of_those_below() {
    let c = "use crate::a; use crate::b;";
    let files = [("lib.rs", "mod a; mod b; mod c;"), ("a.rs", ""), ("b.rs", ""), ("c.rs", c)];
    let layers = Layers::new("", &[&["a"], &["b"], &["c"]]).only(&[("c", &["a"])]);
    assert_eq!(violations(&files, &[layers]), ["c.rs:1: `crate::b`: c may not import b"]);
}

#[test]
fn layers_inside_a_folder_are_checked_through_its_re_exports() {
    let files = [
        ("lib.rs", "mod outer;"),
        ("outer/mod.rs", "mod low; mod high; pub use high::Thing;"),
        ("outer/low.rs", "use super::Thing;"),
        ("outer/high.rs", "pub struct Thing;"),
    ];
    let found = violations(&files, &[Layers::new("outer", &[&["low"], &["high"]])]);
    assert_eq!(found, ["outer/low.rs:1: `super::Thing`: low may not import high"]);
}

#[test]
fn the_root_file_is_above_every_layer() {
    let root = "mod low; mod high; type Hidden = high::Thing;";
    let files = [("lib.rs", root), ("low.rs", "use crate::Hidden;"), ("high.rs", "")];
    let found = violations(&files, &[LOW_THEN_HIGH]);
    assert_eq!(found, ["low.rs:1: `crate::Hidden`: low may not import what lib.rs defines"]);
}

#[test]
fn layers_and_modules_must_match() {
    let files = [("lib.rs", "mod low; mod new { fn f() {} }"), ("low.rs", "")];
    assert_eq!(
        violations(&files, &[LOW_THEN_HIGH, Layers::new("gone", &[])]),
        [
            "lib.rs: `new` is in no layer",
            "lib.rs: the layer `high` does not exist",
            "lib.rs: the module `gone` does not exist"
        ]
    );
}

#[test]
fn unsafe_code_must_be_forbidden_and_not_only_denied() {
    let files = [
        ("lib.rs", "mod a; #[forbid(unsafe_code)] mod b; mod c;"),
        ("a.rs", "#![forbid(missing_docs, unsafe_code)]"),
        ("b.rs", ""),
        ("c.rs", "#![deny(unsafe_code)]"),
    ];
    let layers = Layers::new("", &[&["a", "b", "c"]]).without_unsafe(&["a", "b", "c"]);
    assert_eq!(violations(&files, &[layers]), ["c.rs: #![forbid(unsafe_code)] is missing"]);
}

#[test]
fn a_circle_of_folders_is_found_at_any_depth_and_through_a_file() {
    let with_file = |file| {
        let files = [
            ("lib.rs", "mod outer;"),
            ("outer/mod.rs", "mod a; mod b; mod file;"),
            ("outer/a/mod.rs", "mod x;"),
            ("outer/a/x.rs", "use crate::outer::b::y;"),
            ("outer/b.rs", "mod y;"),
            ("outer/b/y.rs", "use crate::outer::file;"),
            ("outer/file.rs", file),
        ];
        violations(&files, &[])
    };
    let circle = "an import circle joins a, b, file:
    outer/a/x.rs:1: `crate::outer::b::y`: a imports b
    outer/b/y.rs:1: `crate::outer::file`: b imports file
    outer/file.rs:1: `super::a`: file imports a";
    assert_eq!(with_file("use super::a;"), [circle]);
    assert_eq!(with_file(""), [""; 0]);
}

#[test]
fn files_may_import_each_other() {
    let files = [("lib.rs", "mod a; mod b;"), ("a.rs", "use crate::b;"), ("b.rs", "use crate::a;")];
    assert_eq!(violations(&files, &[]), [""; 0]);
}

#[test]
fn a_back_end_may_not_depend_on_another() {
    let layers = Layers::new("", &[&["core"], &["shm", "tcp"]]);
    let tree = "0core v1\n1log v1\n\n0shm v1\n1core v1\n\n0tcp v1\n1core v1\n1shm v1\n\n0new v1\n";
    let found = check_crates(tree, &layers);
    assert_eq!(found, ["tcp may not depend on shm", "Cargo.toml: `new` is in no layer"]);
}
