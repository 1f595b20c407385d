//! What a crate's imports, and the workspace's dependencies, must obey.

use std::collections::BTreeSet;

use super::imports::{self, Import};
use super::source::{Crate, ModuleId, ROOT};

type Names = &'static [&'static str];

/// The order of a module's children. Each may import only from the rows before its own, so those
/// that share a row do not import each other. The parent's own items come after all rows.
pub struct Layers {
    /// The parent's path in its crate, which is empty for the root.
    parent: &'static str,
    rows: &'static [Names],
    only: &'static [(&'static str, Names)],
    without_unsafe: Names,
}

impl Layers {
    pub const fn new(parent: &'static str, rows: &'static [Names]) -> Self {
        Self { parent, rows, only: &[], without_unsafe: &[] }
    }

    /// Narrows what these children may import.
    pub const fn only(self, only: &'static [(&'static str, Names)]) -> Self {
        Self { only, ..self }
    }

    /// These children must have `forbid(unsafe_code)`.
    pub const fn without_unsafe(self, without_unsafe: Names) -> Self {
        Self { without_unsafe, ..self }
    }

    fn row(&self, name: &str) -> Option<usize> {
        self.rows.iter().position(|row| row.contains(&name))
    }

    /// A name that is in no layer is reported once, and not for each of its imports.
    fn allows(&self, from: &str, to: &str) -> bool {
        let (Some(from_row), Some(to_row)) = (self.row(from), self.row(to)) else { return true };
        to_row < from_row && self.only.iter().all(|(name, may)| *name != from || may.contains(&to))
    }

    /// Reports the names that are in no layer, and the layers that name nothing.
    fn check_members(&self, location: &str, members: &[&str]) -> Vec<String> {
        let unlisted = members.iter().filter(|name| self.row(name).is_none());
        let absent = self.rows.iter().copied().flatten().filter(|name| !members.contains(name));
        (unlisted.map(|name| format!("{location}: `{name}` is in no layer")))
            .chain(absent.map(|name| format!("{location}: the layer `{name}` does not exist")))
            .collect()
    }
}

/// `tree` is the output of `cargo tree --depth=1 --prefix=depth`.
pub fn check_crates(tree: &str, layers: &Layers) -> Vec<String> {
    let (mut members, mut violations) = (Vec::new(), Vec::new());
    for word in tree.lines().filter_map(|line| line.split(' ').next()) {
        members.extend(word.strip_prefix('0'));
        if let (Some(from), Some(to)) = (members.last(), word.strip_prefix('1'))
            && !layers.allows(from, to)
        {
            violations.push(format!("{from} may not depend on {to}"));
        }
    }
    violations.extend(layers.check_members("Cargo.toml", &members));
    violations
}

/// Every violation of `layers`, and every import circle between sibling folders.
pub fn check_modules(source: &Crate, layers: &[Layers]) -> Vec<String> {
    let imports = imports::find(source);
    let mut violations = Vec::new();
    for layers in layers {
        let is_parent = |&id: &ModuleId| source.path(id).join("::") == layers.parent;
        match (0..source.modules.len()).find(is_parent) {
            Some(parent) => violations.extend(check_layers(source, parent, layers, &imports)),
            None => {
                let file = source.modules[ROOT].file.display();
                violations.push(format!("{file}: the module `{}` does not exist", layers.parent));
            }
        }
    }
    violations.extend(find_circles(source, &imports));
    violations
}

fn check_layers(source: &Crate, id: ModuleId, layers: &Layers, imports: &[Import]) -> Vec<String> {
    let parent = &source.modules[id];
    let children = || parent.children.iter().map(|&it| &source.modules[it]);
    let names: Vec<_> = children().filter(|it| !it.is_facade).map(|it| &*it.name).collect();
    let file = parent.file.display().to_string();
    let mut violations = layers.check_members(&file, &names);
    for child in children().filter(|it| layers.without_unsafe.contains(&&*it.name)) {
        if !child.forbids_unsafe {
            violations
                .push(format!("{}: #![forbid(unsafe_code)] is missing", child.file.display()));
        }
    }
    for Import { from, to, location } in
        imports.iter().filter(|it| parent.children.contains(&it.from))
    {
        let (importer, imported) = (&source.modules[*from].name, &source.modules[*to].name);
        if *to == id {
            violations.push(format!("{location}: {importer} may not import what {file} defines"));
        } else if !layers.allows(importer, imported) {
            violations.push(format!("{location}: {importer} may not import {imported}"));
        }
    }
    violations
}

/// The files of one folder may import each other, so a circle counts if it has two folders.
fn find_circles(source: &Crate, imports: &[Import]) -> Vec<String> {
    let is_between_siblings = |it: &&Import| source.modules[it.from].parent != Some(it.to);
    let imports: Vec<_> = imports.iter().filter(is_between_siblings).collect();
    let reachable: Vec<_> = (0..source.modules.len()).map(|id| reachable(id, &imports)).collect();
    let circle_of = |id: ModuleId| -> Vec<ModuleId> {
        reachable[id].iter().copied().filter(|&other| reachable[other].contains(&id)).collect()
    };
    let mut circles: BTreeSet<_> = (0..source.modules.len()).map(circle_of).collect();
    circles.retain(|circle| circle.iter().filter(|&&id| source.is_folder(id)).count() > 1);
    let describe = |circle: Vec<ModuleId>| {
        let name = |id: ModuleId| &*source.modules[id].name;
        let names: Vec<_> = circle.iter().map(|&id| name(id)).collect();
        let mut text = format!("an import circle joins {}:", names.join(", "));
        let mut shown = BTreeSet::new();
        for Import { from, to, location } in imports.iter().copied() {
            if circle.contains(from) && circle.contains(to) && shown.insert((from, to)) {
                text += &format!("\n    {location}: {} imports {}", name(*from), name(*to));
            }
        }
        text
    };
    circles.into_iter().map(describe).collect()
}

fn reachable(start: ModuleId, imports: &[&Import]) -> BTreeSet<ModuleId> {
    let (mut reached, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(from) = pending.pop() {
        let targets = imports.iter().filter(|it| it.from == from).map(|it| it.to);
        pending.extend(targets.filter(|&to| reached.insert(to)));
    }
    reached
}
