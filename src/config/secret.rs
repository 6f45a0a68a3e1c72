//! Keys: written in place, or taken from a file or a variable, and never shown.
//!
//! `$NAME`, `%NAME%`, `evn:NAME` and the like are read as variables too, with a notice. If there is
//! no such variable, or the text is a placeholder such as `<hidden>`, it is a key that nobody holds.

use std::fmt;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::node::Node;
use super::reader::{Origin, Reader};
use super::value::Value;

/// What output shows for a key that was written in place.
pub(super) const HIDDEN: &str = "<hidden>";

/// A key. It never shows in output.
#[derive(Clone)]
pub(crate) struct Secret {
    key: String,
    /// The `file:` or `env:` that it came from.
    reference: Option<String>,
    /// It stands in for a key that was left blank, and nobody holds it.
    is_blank: bool,
}

impl Secret {
    /// Whether a header can carry it as it is.
    pub(crate) fn is_printable(key: &str) -> bool {
        key.bytes().all(|byte| (b' '..=b'~').contains(&byte))
    }

    pub(crate) fn new(key: impl Into<String>) -> Self {
        Self { key: key.into(), reference: None, is_blank: false }
    }

    pub(super) fn for_blank(origin: &Origin, reader: &mut Reader) -> Option<Self> {
        Some(Self { is_blank: true, ..Self::new(reader.accept(origin, unguessable())?) })
    }

    pub(crate) fn expose(&self) -> &str {
        &self.key
    }

    pub(super) fn is_blank(&self) -> bool {
        self.is_blank
    }

    pub(super) fn shown(&self) -> &str {
        self.reference.as_deref().unwrap_or(HIDDEN)
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

impl Value for Secret {
    const HINT: &'static str = "KEY";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (text, origin) = (node.scalar(reader)?, &node.origin);
        let braced = text.strip_prefix("${").and_then(|name| name.strip_suffix('}'));
        let braced = braced.filter(|name| !name.contains('}'));
        let (key, reference) = if let Some(name) = braced.or(text.strip_prefix("env:")) {
            let key = reader.environment.get(name).cloned();
            let key = key.ok_or_else(|| unset_variable(name));
            (reader.accept(origin, key)?, Some(format!("env:{name}")))
        } else if let Some(path) = text.strip_prefix("file:") {
            let path = origin.resolve(path);
            (reader.read_file(&path, origin)?, Some(format!("file:{}", path.display())))
        } else if text == HIDDEN {
            // Taken literally, the placeholder would be a key that everybody knows.
            reader
                .notice(origin, "`<hidden>` loads as a key that nobody holds; write the real one");
            (reader.accept(origin, unguessable())?, None)
        } else {
            with_variables(text, origin, reader)?
        };
        let key = match key.trim() {
            "" => Err("the key is empty"),
            key if Self::is_printable(key) => Ok(key.into()),
            _ => Err("a key is one line of printable ASCII"),
        };
        Some(Self { key: reader.accept(origin, key)?, reference, is_blank: false })
    }

    /// A key may hold a comma, so one separates only before a space or a variable.
    fn separate(text: &str, _is_alone: bool) -> Vec<&str> {
        let are_variables = text.split(',').all(|piece| piece.trim().starts_with('$'));
        text.split(if are_variables { "," } else { ", " }).collect()
    }

    fn show(&self) -> serde_json::Value {
        self.shown().into()
    }
}

/// A variable as a shell, Kubernetes, PowerShell, cmd, LiteLLM or opencode names one; what a template
/// or a command should have replaced; or a variable or a file whose prefix is misspelt or missing.
/// Each group is a variable's name.
const UNFILLED: &str = r"(?x)
    ^\$(?:env:)?([A-Za-z_]\w*)$ | ^\$\((\w+)\)$ | ^%([A-Za-z_]\w*)%$ | \$\{(\w+)\}
    | ^os\.environ/(\w+)$ | ^\{env:(\w+)\}$ | ^(?i:env)[:.](\w+)$
    | ^(?i:[env]{2,4})[:.=]\s?([A-Z][A-Z0-9_]*)$ | ^(?<bare>[A-Z][A-Z0-9]*_[A-Z0-9_]+)$
    | ^(?i:file):.+$ | ^\{file:.+\}$
    | ^(?i:[file]{3,5}[:=]\s?)?(?:~|\.|/etc|/run|/var|/home|/root|/opt|/srv)/.+$
    | \$(?<inner>[A-Z][A-Z0-9_]{2,})\b
    | ^\$\(.+\)$ | ^`.+`$ | \{\{.+\}\} | ^<.+>$";

/// Taken literally, `$NAME` would be a key that anyone can guess. Gives the key and its reference.
fn with_variables(
    text: &str,
    origin: &Origin,
    reader: &mut Reader,
) -> Option<(String, Option<String>)> {
    static PATTERN: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| Regex::new(UNFILLED));
    if !text.contains(['$', '%', '`', '{', '<', '/', '.', ':', '=', '_']) {
        return Some((text.into(), None));
    }
    let pattern = reader.accept(origin, PATTERN.as_ref())?;
    if !pattern.is_match(text) {
        return Some((text.into(), None));
    }
    let (random, mut reference) = (reader.accept(origin, unguessable())?, None);
    let key = pattern.replace_all(text, |found: &Captures<'_>| {
        let name = found.iter().skip(1).flatten().next().map(|name| name.as_str());
        let value = name.and_then(|name| reader.environment.get(name));
        if let Some((name, value)) = name.zip(value.filter(|it| !it.trim().is_empty()).cloned()) {
            reader.notice(origin, format!("takes the value of the variable {name}"));
            reference = (&found[0] == text).then(|| format!("env:{name}"));
            return value;
        }
        // A password may hold a `$`, or be in capitals.
        if found.name("inner").or(found.name("bare")).is_some() {
            return found[0].into();
        }
        let cause = match name {
            Some(name) => unset_variable(name),
            None => "this looks like a placeholder or a path".into(),
        };
        let advice = "a key that is spelled so can come from `env:NAME` or `file:PATH`";
        reader.notice(origin, format!("{cause}, so it loads as a key that nobody holds; {advice}"));
        random.clone()
    });
    Some((key.into_owned(), reference))
}

/// A name with small letters may be a key that was pasted in its place, so it is not repeated.
pub(crate) fn unset_variable(name: &str) -> String {
    match name.contains(char::is_lowercase) {
        true => "the variable that is named here is not set".into(),
        false => format!("the variable {name} is not set"),
    }
}

/// 192 random bits, in hexadecimal.
pub(crate) fn unguessable() -> Result<String, &'static str> {
    let mut bytes = [0; 24];
    let random = super::crypto().secure_random;
    random.fill(&mut bytes).map_err(|_| "the system has no source of randomness")?;
    Ok(hex::encode(bytes))
}
