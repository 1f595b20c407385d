//! Parses a crate into its modules, and the paths that each one names. Test-only code is left out.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, Meta, Token, UseTree};

/// An index into [`Crate::modules`].
pub type ModuleId = usize;
pub const ROOT: ModuleId = 0;

type Reader<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

pub struct Crate {
    pub modules: Vec<Module>,
}

#[derive(Default)]
pub struct Module {
    pub name: String,
    pub file: PathBuf,
    pub parent: Option<ModuleId>,
    pub children: Vec<ModuleId>,
    pub forbids_unsafe: bool,
    /// It is written inside the root file and holds only `use` items, so it counts as the root.
    pub is_facade: bool,
    /// The names of the items that it defines, without its modules.
    pub items: Vec<String>,
    /// Each name that a `use` binds, with its path. A glob binds `*`.
    pub bindings: Vec<(String, Vec<String>)>,
    pub references: Vec<Reference>,
}

/// A path as the source spells it.
pub struct Reference {
    pub path: Vec<String>,
    pub line: usize,
    /// Only a `use` can end at a module. Elsewhere the same word is a variable or a function.
    pub is_use: bool,
}

impl Crate {
    pub fn parse(root_file: &Path, read: Reader) -> Result<Self> {
        let mut source = Self { modules: vec![Module::default()] };
        let file = parse_file(root_file, read)?;
        source.modules[ROOT].file = root_file.into();
        source.modules[ROOT].forbids_unsafe = forbids_unsafe(&file.attrs);
        source.add_items(ROOT, &file.items, root_file.parent().unwrap_or(root_file), read)?;
        Ok(source)
    }

    pub fn child(&self, parent: ModuleId, name: &str) -> Option<ModuleId> {
        self.modules[parent].children.iter().copied().find(|&it| self.modules[it].name == name)
    }

    /// The modules from the root down to `module`.
    pub fn ancestry(&self, module: ModuleId) -> Vec<ModuleId> {
        let upward = std::iter::successors(Some(module), |&it| self.modules[it].parent);
        upward.collect::<Vec<_>>().into_iter().rev().collect()
    }

    /// The path of `module` below the root.
    pub fn path(&self, module: ModuleId) -> Vec<String> {
        self.ancestry(module)[1..].iter().map(|&it| self.modules[it].name.clone()).collect()
    }

    /// Whether some of the module's children have files of their own.
    pub fn is_folder(&self, module: ModuleId) -> bool {
        let Module { file, children, .. } = &self.modules[module];
        children.iter().any(|&child| self.modules[child].file != *file)
    }

    fn add_items(&mut self, id: ModuleId, items: &[Item], dir: &Path, read: Reader) -> Result<()> {
        for item in items {
            let (attributes, name) = describe(item);
            if is_test_only(attributes) {
                continue;
            }
            if let Item::Mod(declaration) = item {
                self.add_module(id, declaration, dir, read)?;
                continue;
            }
            self.modules[id].visit_item(item);
            let Some(name) = name.map(Ident::to_string) else { continue };
            if id != ROOT && attributes.iter().any(|it| it.path().is_ident("macro_export")) {
                let path = [vec!["crate".into()], self.path(id), vec![name.clone()]].concat();
                self.modules[ROOT].bindings.push((name.clone(), path));
            }
            self.modules[id].items.push(name);
        }
        Ok(())
    }

    fn add_module(
        &mut self,
        parent: ModuleId,
        declaration: &syn::ItemMod,
        dir: &Path,
        read: Reader,
    ) -> Result<()> {
        let name = declaration.ident.to_string();
        let (dir, mut attributes) = (dir.join(&name), declaration.attrs.clone());
        let (file, items) = match &declaration.content {
            Some((_, items)) => (self.modules[parent].file.clone(), items.clone()),
            None => {
                let flat = dir.with_extension("rs");
                let file = if read(&flat).is_ok() { flat } else { dir.join("mod.rs") };
                let parsed = parse_file(&file, read)?;
                attributes.extend(parsed.attrs);
                (file, parsed.items)
            }
        };
        if is_test_only(&attributes) {
            return Ok(());
        }
        let is_facade =
            file == self.modules[ROOT].file && items.iter().all(|it| matches!(it, Item::Use(_)));
        let forbids_unsafe = self.modules[parent].forbids_unsafe || forbids_unsafe(&attributes);
        let id = self.modules.len();
        self.modules[parent].children.push(id);
        let parent = Some(parent);
        let module = Module { name, file, parent, forbids_unsafe, is_facade, ..Module::default() };
        self.modules.push(module);
        self.add_items(id, &items, &dir, read)
    }
}

fn parse_file(file: &Path, read: Reader) -> Result<syn::File> {
    let text = read(file).with_context(|| format!("cannot read {}", file.display()))?;
    syn::parse_file(&text).with_context(|| format!("cannot parse {}", file.display()))
}

/// An item's attributes, and the name that it defines.
fn describe(item: &Item) -> (&[Attribute], Option<&Ident>) {
    match item {
        Item::Const(it) => (&it.attrs, Some(&it.ident)),
        Item::Enum(it) => (&it.attrs, Some(&it.ident)),
        Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
        Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
        Item::Static(it) => (&it.attrs, Some(&it.ident)),
        Item::Struct(it) => (&it.attrs, Some(&it.ident)),
        Item::Trait(it) => (&it.attrs, Some(&it.ident)),
        Item::Type(it) => (&it.attrs, Some(&it.ident)),
        Item::Union(it) => (&it.attrs, Some(&it.ident)),
        Item::ForeignMod(it) => (&it.attrs, None),
        Item::Impl(it) => (&it.attrs, None),
        Item::Mod(it) => (&it.attrs, None),
        Item::Use(it) => (&it.attrs, None),
        _ => (&[], None),
    }
}

/// What is inside the parentheses of `name(...)`.
fn arguments(meta: &Meta, name: &str) -> Vec<Meta> {
    let list = meta.require_list().ok().filter(|list| list.path.is_ident(name));
    let parse = Punctuated::<Meta, Token![,]>::parse_terminated;
    list.and_then(|list| list.parse_args_with(parse).ok()).into_iter().flatten().collect()
}

fn forbids_unsafe(attributes: &[Attribute]) -> bool {
    let mut lints = attributes.iter().flat_map(|it| arguments(&it.meta, "forbid"));
    lints.any(|lint| lint.path().is_ident("unsafe_code"))
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    fn needs_test(condition: &Meta) -> bool {
        condition.path().is_ident("test") || arguments(condition, "all").iter().any(needs_test)
    }
    attributes
        .iter()
        .any(|it| it.path().is_ident("test") || arguments(&it.meta, "cfg").iter().any(needs_test))
}

impl Module {
    fn add_use(&mut self, mut path: Vec<String>, tree: &UseTree) {
        let (last, rename) = match tree {
            UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.add_use(path, &it.tree);
            }
            UseTree::Group(it) => {
                return it.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Glob(it) => {
                return self.bind("*".into(), path, it.star_token.span.start().line);
            }
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = rename.or_else(|| path.last().cloned()).unwrap_or_default();
        self.bind(name, path, last.span().start().line);
    }

    fn bind(&mut self, name: String, path: Vec<String>, line: usize) {
        self.bindings.push((name, path.clone()));
        self.references.push(Reference { path, line, is_use: true });
    }

    /// A macro's input need not be Rust, so this takes every `a::b` and `a::{b, c}` for a path.
    fn add_tokens(&mut self, prefix: &[String], tokens: TokenStream) {
        let (mut path, mut colons, mut is_member) = (prefix.to_vec(), 0, false);
        for token in tokens {
            let continues = colons == 2;
            match &token {
                TokenTree::Ident(word) if !is_member => {
                    path.truncate(if continues { path.len() } else { prefix.len() });
                    path.push(word.to_string());
                    let (line, is_use) = (word.span().start().line, continues);
                    self.references.push(Reference { path: path.clone(), line, is_use });
                }
                TokenTree::Group(group) => {
                    self.add_tokens(if continues { &path } else { &[] }, group.stream());
                }
                _ => {}
            }
            let is = |sign| matches!(&token, TokenTree::Punct(it) if it.as_char() == sign);
            colons = if is(':') { colons + 1 } else { 0 };
            // After one dot comes a field or a method. After two comes the end of a range.
            is_member = is('.') && !is_member;
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        if !is_test_only(describe(item).0) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        if !is_test_only(&function.attrs) {
            visit::visit_impl_item_fn(self, function);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_use(Vec::new(), &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if let (None, Some(first)) = (path.leading_colon, path.segments.first()) {
            let line = first.ident.span().start().line;
            let path = path.segments.iter().map(|it| it.ident.to_string()).collect();
            self.references.push(Reference { path, line, is_use: false });
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(&[], call.tokens.clone());
    }

    fn visit_attribute(&mut self, _: &Attribute) {}
}
