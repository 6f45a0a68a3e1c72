//! What reading a configuration needs from outside, and what it has to say afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Inputs, text};

pub(super) type Environment = BTreeMap<String, String>;

/// Where a value was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Line(Arc<Path>, usize),
    /// A flag, a variable or a whole file.
    Named(String),
}

impl Origin {
    pub(super) fn whole(file: &Path) -> Self {
        Self::Named(file.display().to_string())
    }

    /// A relative path starts at the file that names it.
    pub(super) fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = match self {
            Self::Line(file, _) => file.parent().unwrap_or(Path::new("")).join(path),
            Self::Named(_) => path.as_ref().into(),
        };
        std::path::absolute(&path).unwrap_or(path)
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(file, line) => write!(f, "{}:{line}", file.display()),
            Self::Named(name) => f.write_str(name),
        }
    }
}

/// Everything that is wrong with a configuration, a line each.
#[derive(Debug)]
pub(crate) struct ConfigErrors {
    lines: Vec<String>,
    absent: bool,
}

impl ConfigErrors {
    pub(super) fn absent(lines: impl IntoIterator<Item = String>) -> Self {
        Self { lines: lines.into_iter().map(|line| printable(&line)).collect(), absent: true }
    }

    /// 1 when there is no configuration, 2 when it is wrong.
    pub(crate) fn exit_code(&self) -> u8 {
        if self.absent { 1 } else { 2 }
    }
}

impl Display for ConfigErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = if self.absent { "" } else { "Invalid config\n  " };
        write!(f, "{heading}{}", self.lines.join("\n  "))
    }
}

impl std::error::Error for ConfigErrors {}

/// The rules' own variables. One may be used before it is defined, even in another source.
#[derive(Default)]
pub(super) struct VariableNames {
    defined: BTreeSet<String>,
    used: Vec<VariableUse>,
}

struct VariableUse {
    name: String,
    origin: Origin,
    /// What to say if the variable is never defined.
    complaint: String,
}

impl VariableNames {
    pub(super) fn define(&mut self, name: &str) {
        self.defined.insert(name.to_ascii_lowercase());
    }

    fn undefined(self) -> impl Iterator<Item = (Origin, String)> {
        let undefined = self.used.into_iter().filter(move |it| !self.defined.contains(&it.name));
        undefined.map(|it| (it.origin, it.complaint))
    }
}

/// Collects errors instead of stopping at the first. A function that takes a reader and
/// returns `None` has reported why.
#[derive(Default)]
pub(super) struct Reader {
    pub(super) environment: Environment,
    /// The setting being read. It starts each message, and names the unit of a bare number.
    pub(super) subject: String,
    pub(super) inputs: Inputs,
    pub(super) notices: Vec<String>,
    pub(super) variable_names: VariableNames,
    /// Those that locations and sites name, which any source may define.
    pub(super) pool_names: Vec<(String, Origin)>,
    errors: Vec<(Origin, String)>,
}

impl Reader {
    pub(super) fn new(environment: Environment) -> Self {
        Self { environment, ..Self::default() }
    }

    pub(super) fn about<T>(&mut self, subject: &str, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.subject, subject.into());
        let result = read(self);
        self.subject = outer;
        result
    }

    pub(super) fn error(&mut self, origin: &Origin, message: impl Display) {
        self.errors.push((origin.clone(), self.line(origin, message)));
    }

    pub(super) fn notice(&mut self, origin: &Origin, message: impl Display) {
        let line = self.line(origin, message);
        if !self.notices.contains(&line) {
            self.notices.push(line);
        }
    }

    /// Says what follows from a key that was written with no value.
    pub(super) fn notice_blank(&mut self, key: &str, origin: &Origin, effect: &str) {
        self.notice(
            origin,
            format!("`{key}` is empty, so {effect}; give it a value, or delete the line"),
        );
    }

    pub(super) fn accept<T>(
        &mut self,
        origin: &Origin,
        result: Result<T, impl Display>,
    ) -> Option<T> {
        result.map_err(|message| self.error(origin, message)).ok()
    }

    pub(super) fn read_file(&mut self, path: &Path, origin: &Origin) -> Option<String> {
        let text = text::read(path).map_err(|e| format!("cannot read {}: {e}", path.display()));
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
        if !self.inputs.files.contains(&absolute) {
            self.inputs.files.push(absolute);
        }
        self.accept(origin, text)
    }

    pub(super) fn expect_variable(&mut self, name: &str, origin: &Origin, complaint: String) {
        let complaint = self.line(origin, complaint);
        self.variable_names.used.push(VariableUse {
            name: name.into(),
            origin: origin.clone(),
            complaint,
        });
    }

    /// Call it once every source is read.
    pub(super) fn check_variables(&mut self) {
        self.errors.extend(std::mem::take(&mut self.variable_names).undefined());
    }

    pub(super) fn failed(&self) -> bool {
        !self.errors.is_empty()
    }

    pub(super) fn complaints(&self) -> String {
        Vec::from_iter(self.errors.iter().map(|(_, line)| line.as_str())).join("; ")
    }

    pub(super) fn verdict(&mut self) -> Result<(), ConfigErrors> {
        self.errors.sort();
        self.errors.dedup();
        let lines: Vec<_> = self.errors.drain(..).map(|(_, line)| line).collect();
        if lines.is_empty() { Ok(()) } else { Err(ConfigErrors { lines, absent: false }) }
    }

    fn line(&self, origin: &Origin, message: impl Display) -> String {
        let separator = if self.subject.is_empty() { "" } else { ": " };
        printable(&format!("{origin}: {}{separator}{message}", self.subject))
    }
}

pub(super) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// Quotes the start of a bad value. The rest may be the next line's key, run into it by a typo.
pub(super) fn quote(text: &str) -> String {
    let start: String =
        text.chars().take_while(|&c| !c.is_whitespace() && !":=@".contains(c)).take(24).collect();
    format!("`{start}{}`", if start.len() < text.len() { "..." } else { "" })
}

/// The valid name that `written` most resembles. A name's section counts only to break ties.
pub(super) fn nearest<'a>(written: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let written = written.to_ascii_lowercase();
    let last = |name: &str| name.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
    let likeness = |a: &str, b: &str| {
        let is_part = a.len() > 2 && b.contains(a);
        strsim::normalized_damerau_levenshtein(a, b).max(if is_part { 0.7 } else { 0.0 })
    };
    names
        .map(|name| {
            (likeness(&last(&written), &last(name)), strsim::jaro_winkler(&written, name), name)
        })
        .filter(|(likeness, ..)| *likeness >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)))
        .map(|(.., name)| name)
}

/// The message for a key that is none of `names`.
pub(super) fn unknown_key<'a>(written: &str, names: impl Iterator<Item = &'a str>) -> String {
    // A stray secret also parses as a key, so only what looks like a name is repeated.
    let is_name = |c: char| c.is_ascii_lowercase() || "_.".contains(c);
    match nearest(written, names) {
        _ if written == "model_list" => {
            "`model_list` is LiteLLM's; docs/litellm.md says how to move it".into()
        }
        _ if ["cmd", "cmdStop", "ttl"].contains(&written) => {
            format!("`{written}` is llama-swap's; docs/llama-swap.md has dio's key for it")
        }
        Some(name) if !written.contains([':', '=', ' ']) => {
            format!("unknown key `{written}`; did you mean `{name}`?")
        }
        Some(name) => format!("unknown key; did you mean `{name}`, then a colon and a space?"),
        None if written.chars().all(is_name) => format!("unknown key `{written}`"),
        None => "unknown key".into(),
    }
}

pub(super) fn not_a_choice(text: &str, choices: &[&str]) -> String {
    let guess = nearest(text, choices.iter().copied());
    let guess = guess.map(|name| format!("; did you mean `{name}`?")).unwrap_or_default();
    format!("{} is not one of {}{guess}", quote(text), choices.join(", "))
}
