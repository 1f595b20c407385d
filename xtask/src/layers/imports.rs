//! Resolves the paths that a crate names into imports between sibling modules.

use std::collections::BTreeMap;

use super::source::{Crate, Module, ModuleId};

/// Code in `from`, or below it, names something of `to`. That is a sibling of `from`, or else its
/// parent, which defines the item itself.
pub struct Import {
    pub from: ModuleId,
    pub to: ModuleId,
    /// The file, the line and the path, for messages.
    pub location: String,
}

/// The first import of each sibling in each module.
pub fn find(source: &Crate) -> Vec<Import> {
    let mut imports = BTreeMap::new();
    for (id, module) in source.modules.iter().enumerate().filter(|(_, it)| !it.is_facade) {
        let mut resolver = Resolver { source, ancestry: source.ancestry(id), active: Vec::new() };
        for reference in &module.references {
            for to in resolver.resolve(id, &reference.path, reference.is_use) {
                let path = source.ancestry(to);
                let shared =
                    resolver.ancestry.iter().zip(&path).take_while(|(a, b)| a == b).count();
                let Some(&from) = resolver.ancestry.get(shared) else { continue };
                let to = path.get(shared).copied().unwrap_or(to);
                let (file, path) = (module.file.display(), reference.path.join("::"));
                let location = format!("{file}:{}: `{path}`", reference.line);
                imports.entry((id, to)).or_insert(Import { from, to, location });
            }
        }
    }
    imports.into_values().collect()
}

/// Follows paths for one importing module.
struct Resolver<'a> {
    source: &'a Crate,
    ancestry: Vec<ModuleId>,
    /// The bindings that are being followed, since `use log::log` and globs can refer to themselves.
    active: Vec<(ModuleId, usize)>,
}

impl Resolver<'_> {
    /// The modules that `path` leads to from `scope`: none for another crate's item, and several
    /// where `cfg` binds a name twice.
    ///
    /// Re-exports are followed in the importer's ancestors, such as `lib.rs`. A path that enters
    /// any other module ends there, since naming a module depends on it.
    fn resolve(&mut self, scope: ModuleId, path: &[String], is_use: bool) -> Vec<ModuleId> {
        let module = &self.source.modules[scope];
        if !self.ancestry.contains(&scope) && !module.is_facade {
            return vec![scope];
        }
        let Some((first, rest)) = path.split_first() else { return Vec::new() };
        let may_be_module = is_use || !rest.is_empty();
        let next = match first.as_str() {
            "crate" => self.ancestry.first().copied(),
            "self" => Some(scope),
            "super" => module.parent,
            name => self.source.child(scope, name),
        };
        if let Some(next) = next.filter(|_| may_be_module) {
            return self.resolve(next, rest, is_use);
        }
        if module.items.contains(first) {
            return vec![scope];
        }
        let is_bound = module.bindings.iter().any(|(name, _)| name == first);
        let mut found = Vec::new();
        for (index, (name, target)) in module.bindings.iter().enumerate() {
            let is_glob = name == "*" && !is_bound;
            if (name != first && !is_glob) || self.active.contains(&(scope, index)) {
                continue;
            }
            self.active.push((scope, index));
            let whole = [&target[..], if is_glob { path } else { rest }].concat();
            let mut targets = self.resolve(scope, &whole, is_use);
            self.active.pop();
            if is_glob {
                targets.retain(|&it| self.ancestry.contains(&it) || self.declares(it, first));
            }
            found.extend(targets);
        }
        found
    }

    /// Whether a glob that leads into `module` can bring in `name`.
    fn declares(&self, module: ModuleId, name: &str) -> bool {
        let Module { items, bindings, children, .. } = &self.source.modules[module];
        items.iter().any(|item| item == name)
            || bindings.iter().any(|(bound, _)| bound == name)
            || self.source.child(module, name).is_some()
            || children.iter().any(|&child| self.declares(child, name))
    }
}
