//! Keys: written in place, or taken from a file or a variable, and never shown.

use std::fmt;

use super::node::Node;
use super::reader::Reader;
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
    pub(crate) fn new(key: impl Into<String>) -> Self {
        Self { key: key.into(), reference: None, is_blank: false }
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
        let (key, reference) = if let Some(name) = braced.or(text.strip_prefix("env:")) {
            let key = reader.environment.get(name).cloned();
            let key = key.ok_or_else(|| format!("the variable {name} is not set"));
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
            (text.into(), None)
        };
        let key = match key.trim() {
            "" => Err("the key is empty"),
            key if key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) => Ok(key.into()),
            _ => Err("a key is one line of printable ASCII"),
        };
        Some(Self { key: reader.accept(origin, key)?, reference, is_blank: false })
    }

    fn show(&self) -> serde_json::Value {
        self.shown().into()
    }
}

/// 192 random bits, in hexadecimal.
pub(crate) fn unguessable() -> Result<String, &'static str> {
    let mut bytes = [0; 24];
    let random = super::crypto().secure_random;
    random.fill(&mut bytes).map_err(|_| "the system has no source of randomness")?;
    Ok(hex::encode(bytes))
}
