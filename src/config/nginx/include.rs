//! A configuration with its `include`s followed.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::enclosing;
use super::syntax::{self, DEEPEST, Directive, named};
use crate::config::inputs::matching_files;
use crate::config::reader::{Origin, Reader};

/// Files that include each other many times over grow exponentially.
const MOST_INCLUDES: usize = 10_000;

pub(super) struct Tree {
    pub(super) directives: Vec<Directive>,
    /// Where relative paths start.
    pub(super) prefix: PathBuf,
}

/// With `in_context`, a snippet is read as a part of the `nginx.conf` that includes it.
pub(super) fn read(path: &Path, in_context: bool, reader: &mut Reader) -> Option<Tree> {
    let whole = Origin::whole(path);
    let directives = syntax::parse(&reader.read_file(path, &whole)?, path, reader)?;
    let (prefix, identity) = (prefix(path, &directives), path.canonicalize().ok());
    let main = prefix.join("nginx.conf");
    let is_snippet =
        named(&directives, "http").next().is_none() && main.canonicalize().ok() != identity;
    let (open, own_files) = Default::default();
    let mut includer =
        Includer { prefix: &prefix, reader, open, count: 0, snippet: identity, own_files };
    if in_context && is_snippet && main.is_file() {
        let mut all = includer.file(&main, &whole, 0)?;
        enclosing::keep_part(&mut all, &includer.own_files);
        if !all.is_empty() {
            includer.reader.notice(&Origin::whole(&main), "includes this file, so its rules apply");
            return Some(Tree { directives: all, prefix });
        }
        includer
            .reader
            .notice(&Origin::whole(&main), "does not include this file, so its rules do not apply");
    }
    includer.open.extend(includer.snippet.clone());
    Some(Tree { directives: includer.expand(directives, 0)?, prefix })
}

/// The main file's folder. For a snippet it is the nearest one above whose `nginx.conf` includes it.
fn prefix(path: &Path, directives: &[Directive]) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let is_snippet = named(directives, "http").next().is_none();
    let has_main = |folder: &Path| is_snippet && folder.join("nginx.conf").is_file();
    let includes = |prefix: &Path| {
        let (reader, snippet) = (&mut Reader::default(), path.canonicalize().ok());
        let (main, (open, own_files)) = (prefix.join("nginx.conf"), Default::default());
        let mut includer = Includer { prefix, reader, open, count: 0, snippet, own_files };
        includer.file(&main, &Origin::whole(&main), 0);
        !includer.own_files.is_empty()
    };
    let folders = || path.ancestors().skip(1);
    let main = folders().find(|folder| has_main(folder) && includes(folder));
    // One that is broken or has left the snippet out is still where its relative paths start.
    let main = main.or_else(|| folders().take(2).find(|folder| has_main(folder)));
    main.or(path.parent()).unwrap_or(&path).into()
}

struct Includer<'a> {
    prefix: &'a Path,
    reader: &'a mut Reader,
    open: Vec<PathBuf>,
    count: usize,
    snippet: Option<PathBuf>,
    /// That file and those that it includes, as their origins name them.
    own_files: HashSet<Arc<Path>>,
}

impl Includer<'_> {
    fn expand(&mut self, directives: Vec<Directive>, depth: usize) -> Option<Vec<Directive>> {
        let mut expanded = Vec::new();
        for mut directive in directives {
            if depth > DEEPEST || self.count > MOST_INCLUDES {
                return self.reader.accept(&directive.origin, Err("too many nested includes"));
            }
            if directive.name == "include" {
                for path in self.paths(&directive)? {
                    expanded.extend(self.file(&path, &directive.origin, depth + 1)?);
                }
                continue;
            }
            if let Some(block) = directive.block.take() {
                directive.block = Some(self.expand(block, depth + 1)?);
            }
            expanded.push(directive);
        }
        Some(expanded)
    }

    fn paths(&mut self, include: &Directive) -> Option<Vec<PathBuf>> {
        let written = include.argument(self.reader)?;
        if !written.contains(['*', '?', '[']) {
            // The types of files are of no use here, and their list goes when nginx is removed.
            let is_gone = |path: &PathBuf| path.ends_with("mime.types") && !path.exists();
            return Some(Vec::from_iter(Some(self.prefix.join(written)).filter(|it| !is_gone(it))));
        }
        let prefix = PathBuf::from(glob::Pattern::escape(&self.prefix.to_string_lossy()));
        let pattern = prefix.join(written).to_string_lossy().into_owned();
        let matches = matching_files(&pattern);
        if !self.reader.inputs.patterns.contains(&pattern) {
            self.reader.inputs.patterns.push(pattern);
        }
        let matches = self.reader.accept(&include.origin, matches)?;
        self.reader.accept(&include.origin, matches.collect::<Result<_, _>>())
    }

    fn file(&mut self, path: &Path, origin: &Origin, depth: usize) -> Option<Vec<Directive>> {
        self.count += 1;
        let text = self.reader.read_file(path, origin)?;
        let identity = path.canonicalize().unwrap_or_else(|_| path.into());
        if self.open.contains(&identity) {
            return self.reader.accept(origin, Err(format!("{} includes itself", path.display())));
        }
        let directives = syntax::parse(&text, path, self.reader)?;
        self.open.push(identity);
        if self.snippet.as_ref().is_some_and(|snippet| self.open.contains(snippet)) {
            self.own_files.insert(path.into());
        }
        let expanded = self.expand(directives, depth);
        self.open.pop();
        expanded
    }
}
