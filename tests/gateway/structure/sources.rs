//! A crate's modules without their test code, and what each path in them refers to.

use std::collections::BTreeMap;

use proc_macro2::{TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, Meta, Token, UseTree};

/// Such as `["crate", "api", "Route"]`. A glob import ends in `*`.
pub type Path = Vec<String>;

/// Stands for a call of `.elapsed()`, whose receiver's type cannot be told from the syntax.
pub const ELAPSED: &str = ".elapsed()";
/// Ends the search through imports that refer to each other.
const MOST_HOPS: usize = 8;

pub struct Sources {
    modules: BTreeMap<Path, Module>,
}

#[derive(Default)]
struct Module {
    is_folder: bool,
    /// Without those inside functions.
    types: Vec<String>,
    /// With those inside functions.
    imports: BTreeMap<String, Path>,
    globs: Vec<Path>,
    /// Every path, as written.
    mentions: Vec<Path>,
    /// With the items of those that have no file.
    children: Vec<(String, Option<Vec<Item>>)>,
}

impl Sources {
    /// `read` is given a file's name below `src`.
    pub fn load(read: &dyn Fn(&str) -> Option<String>) -> Self {
        let parse = |name: &str| Some(syn::parse_file(&read(name)?).expect(name).items);
        let mut modules = BTreeMap::new();
        let mut unread = vec![(vec!["crate".to_owned()], parse("lib.rs"))];
        while let Some((path, inline)) = unread.pop() {
            let stem = path[1..].join("/");
            let items = inline
                .or_else(|| parse(&format!("{stem}.rs")))
                .or_else(|| parse(&format!("{stem}/mod.rs")));
            let mut module = Module::default();
            let items = items.expect(&stem);
            items.iter().for_each(|item| module.visit_item(item));
            module.types.extend(items.iter().filter_map(type_name));
            module.is_folder = read(&format!("{stem}/mod.rs")).is_some()
                || module.children.iter().any(|(_, items)| items.is_none());
            unread.extend(module.children.drain(..).map(|(name, it)| (join(&path, &[name]), it)));
            modules.insert(path, module);
        }
        Self { modules }
    }

    pub fn is_module(&self, path: &[String]) -> bool {
        self.modules.contains_key(path)
    }

    pub fn is_folder(&self, path: &[String]) -> bool {
        self.modules.get(path).is_some_and(|module| module.is_folder)
    }

    pub fn types(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.modules.iter().flat_map(|(at, it)| it.types.iter().map(move |name| (at, &**name)))
    }

    /// Each module with each thing that it names, by the path at which that is defined.
    pub fn uses(&self) -> impl Iterator<Item = (&Path, Path)> {
        self.modules.iter().flat_map(move |(at, module)| {
            module.mentions.iter().filter_map(move |written| {
                let found = self.resolve(at, written, MOST_HOPS);
                // A lone name in code is a variable, even if a module is called the same.
                (written.len() > 1 || !self.is_module(&found)).then_some((at, found))
            })
        })
    }

    fn resolve(&self, at: &[String], written: &[String], hops: usize) -> Path {
        self.find(at, written, hops).unwrap_or_else(|| written.to_vec())
    }

    /// `None` if the first name is no import or module at `at`: it is an item, or another crate.
    fn find(&self, at: &[String], written: &[String], hops: usize) -> Option<Path> {
        let (first, rest) = written.split_first()?;
        let (module, child) = (self.modules.get(at)?, join(at, &written[..1]));
        let start = match first.as_str() {
            "" => return Some(rest.to_vec()),
            "crate" => at[..1].to_vec(),
            "self" => at.to_vec(),
            "super" => at[..at.len() - 1].to_vec(),
            _ if self.is_module(&child) => child,
            _ => {
                let hops = hops.checked_sub(1)?;
                let Some(import) = module.imports.get(first) else {
                    let others = module.globs.iter().filter(|glob| glob.first() != Some(first));
                    return others
                        .map(|glob| self.resolve(at, glob, hops))
                        .find_map(|source| self.find(&source, written, hops));
                };
                // In `use log::log`, the first `log` is not the import.
                if import[0] == *first { import.clone() } else { self.resolve(at, import, hops) }
            }
        };
        Some(self.find(&start, rest, hops).unwrap_or_else(|| join(&start, rest)))
    }
}

fn type_name(item: &Item) -> Option<String> {
    match item {
        Item::Struct(syn::ItemStruct { attrs, ident, .. })
        | Item::Enum(syn::ItemEnum { attrs, ident, .. })
        | Item::Trait(syn::ItemTrait { attrs, ident, .. })
        | Item::Type(syn::ItemType { attrs, ident, .. }) => {
            (!is_test_code(attrs)).then(|| ident.to_string())
        }
        _ => None,
    }
}

fn join(start: &[String], rest: &[String]) -> Path {
    [start, rest].concat()
}

/// A path that starts with `::` gets an empty first name.
fn root(leading_colon: &Option<Token![::]>) -> Path {
    leading_colon.iter().map(|_| String::new()).collect()
}

fn is_test_code(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|condition| holds_only_in_tests(&condition.parse_args().unwrap()))
}

fn holds_only_in_tests(condition: &Meta) -> bool {
    let Meta::List(list) = condition else {
        return condition.path().is_ident("test") || condition.path().is_ident("fuzzing");
    };
    let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap();
    (list.path.is_ident("all") && parts.iter().any(holds_only_in_tests))
        || (list.path.is_ident("any") && parts.iter().all(holds_only_in_tests))
}

impl Module {
    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(next) => {
                return self.import(&join(prefix, &[next.ident.to_string()]), &next.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(prefix, tree));
            }
            UseTree::Glob(_) => {
                self.globs.push(prefix.to_vec());
                return self.mentions.push(join(prefix, &["*".into()]));
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        let path = if name == "self" { prefix.to_vec() } else { join(prefix, &[name.to_string()]) };
        self.imports.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path.clone());
        self.mentions.push(path);
    }

    /// A macro's arguments need not be Rust, so each run of names joined by `::` counts as a path.
    fn scan_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut punctuation) = (Path::new(), String::new());
        for token in tokens {
            match token {
                TokenTree::Punct(mark) => {
                    punctuation.push(mark.as_char());
                    continue;
                }
                TokenTree::Ident(name) if punctuation == "::" => path.push(name.to_string()),
                TokenTree::Ident(name) => {
                    self.mentions.push(std::mem::take(&mut path));
                    path.extend((punctuation != ".").then(|| name.to_string()));
                }
                TokenTree::Group(group) => self.scan_tokens(group.stream()),
                TokenTree::Literal(_) => {}
            }
            punctuation.clear();
        }
        self.mentions.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Const(syn::ItemConst { attrs, .. })
            | Item::Enum(syn::ItemEnum { attrs, .. })
            | Item::Fn(syn::ItemFn { attrs, .. })
            | Item::Impl(syn::ItemImpl { attrs, .. })
            | Item::Macro(syn::ItemMacro { attrs, .. })
            | Item::Mod(syn::ItemMod { attrs, .. })
            | Item::Static(syn::ItemStatic { attrs, .. })
            | Item::Struct(syn::ItemStruct { attrs, .. })
            | Item::Use(syn::ItemUse { attrs, .. })
                if is_test_code(attrs) => {}
            Item::Mod(child) => {
                let items = child.content.clone().map(|(_, items)| items);
                self.children.push((child.ident.to_string(), items));
            }
            Item::Use(import) => self.import(&root(&import.leading_colon), &import.tree),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test_code(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Path = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        self.mentions.push(join(&root(&path.leading_colon), &names));
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan_tokens(call.tokens.clone());
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        let is_own = matches!(&*call.receiver, syn::Expr::Path(it) if it.path.is_ident("self"));
        if call.method == "elapsed" && call.args.is_empty() && !is_own {
            self.mentions.push(vec![ELAPSED.into()]);
        }
        visit::visit_expr_method_call(self, call);
    }

    /// `pub(in path)` uses nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
