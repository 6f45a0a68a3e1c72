//! Text with nginx's variables, as headers, rules and `hash_key` have it.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value as Json;

use super::node::{Entry, Node};
use super::reader::{Origin, Reader, quote};
use super::request_variables::{self, Getter, Variables};
use super::secret::HIDDEN;
use super::value::{Shape, Value, parsed};
use super::{Secret, rules};

#[derive(Clone)]
enum TemplatePart {
    Text(String),
    Request(Getter, String),
    /// A variable that depends on the rules: `$uri`, a group of a match, or one that they define.
    Own(String),
}

/// A stretch of a template, for whoever knows the values of the rules' own variables.
pub(crate) enum TemplatePiece<'a> {
    Text(std::borrow::Cow<'a, str>),
    Variable(&'a str),
}

/// Text with nginx variables.
#[derive(Clone)]
pub(crate) struct Template {
    source: String,
    parts: Vec<TemplatePart>,
    /// What output shows instead, when the text holds a key.
    mask: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadTemplate {
    #[error("the value holds a control character")]
    Control,
    #[error("`${{` has no closing brace")]
    OpenBrace,
    #[error("unknown variable {}", quote(&format!("${}", .0)))]
    Unknown(String),
}

impl Template {
    /// One line that names only the request's variables.
    pub(crate) fn parse(source: &str) -> Result<Self, BadTemplate> {
        if source.contains(char::is_control) {
            return Err(BadTemplate::Control);
        }
        Self::build(source, |name| request_part(&name).ok_or(BadTemplate::Unknown(name)))
    }

    fn build(
        source: &str,
        variable: impl Fn(String) -> Result<TemplatePart, BadTemplate>,
    ) -> Result<Self, BadTemplate> {
        let mut pieces = source.split('$');
        let mut parts = Vec::from_iter(pieces.next().map(|text| TemplatePart::Text(text.into())));
        for piece in pieces {
            let (name, text) = split_name(piece).ok_or(BadTemplate::OpenBrace)?;
            parts.extend([variable(name.to_ascii_lowercase())?, TemplatePart::Text(text.into())]);
        }
        parts.retain(|part| !matches!(part, TemplatePart::Text(text) if text.is_empty()));
        Ok(Self { source: source.into(), parts, mask: None })
    }

    pub(super) fn literal(text: String, mask: Option<String>) -> Self {
        Self { parts: vec![TemplatePart::Text(text.clone())], source: text, mask }
    }

    /// Any text, which may also name the rules' own variables. If `is_key`, whatever in it is not a
    /// variable is a key.
    pub(super) fn read_in_rule(node: &Node, is_key: bool, reader: &mut Reader) -> Option<Self> {
        let template = Self::build(node.verbatim(reader)?, |name| {
            Ok(request_part(&name).filter(|_| name != "uri").unwrap_or(TemplatePart::Own(name)))
        });
        let mut template = reader.accept(&node.origin, template)?;
        for name in template.own_variables().filter(|name| {
            *name != "uri" && !is_group(name) && !request_variables::is_of_answer(name)
        }) {
            let complaint = match is_key {
                true => {
                    "unknown variable; to read a key from the environment, write `env:NAME`".into()
                }
                false => BadTemplate::Unknown(name.into()).to_string(),
            };
            reader.expect_variable(name, &node.origin, complaint);
        }
        let is_secret = |part: &TemplatePart| matches!(part, TemplatePart::Text(text) if text.trim() != "Bearer");
        template.mask = (is_key && template.parts.iter().any(is_secret)).then(|| HIDDEN.into());
        Some(template)
    }

    pub(super) fn read_header_value(node: &Node, reader: &mut Reader) -> Option<Self> {
        Self::read_in_rule(&one_line(node, reader)?, false, reader)
    }

    /// The value of a header that carries credentials.
    fn read_credential(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = node.scalar(reader)?;
        if text.is_empty() || text.contains('$') {
            return Self::read_in_rule(&one_line(node, reader)?, true, reader);
        }
        let secret = Secret::read(node, reader)?;
        Some(Self::literal(secret.expose().into(), Some(secret.shown().into())))
    }

    /// Makes a variable known to every template, and returns its name as they spell it.
    pub(super) fn define(written: &str, origin: &Origin, reader: &mut Reader) -> Option<String> {
        let name = written.trim_start_matches('$').to_ascii_lowercase();
        let is_name = split_name(&name).is_some_and(|(whole, _)| whole == name && !name.is_empty());
        if !is_name || is_group(&name) || request_variables::find(&name).is_some() {
            return reader.accept(origin, Err(format!("{} cannot be defined", quote(written))));
        }
        reader.variable_names.define(&name);
        Some(name)
    }

    pub(crate) fn pieces<'a>(
        &'a self,
        variables: &'a Variables<'_>,
    ) -> impl Iterator<Item = TemplatePiece<'a>> {
        self.parts.iter().map(|part| match part {
            TemplatePart::Text(text) => TemplatePiece::Text(text.into()),
            TemplatePart::Request(get, name) => TemplatePiece::Text(get(variables, name).into()),
            TemplatePart::Own(name) => TemplatePiece::Variable(name),
        })
    }

    /// For a template from [`Self::parse`], which has none of the rules' own variables.
    pub(crate) fn render(&self, variables: &Variables<'_>) -> String {
        let texts = self.pieces(variables).filter_map(|piece| match piece {
            TemplatePiece::Text(text) => Some(text),
            TemplatePiece::Variable(_) => None,
        });
        texts.collect()
    }

    /// `None` if it has a variable.
    pub(crate) fn as_text(&self) -> Option<&str> {
        self.parts.iter().all(|part| matches!(part, TemplatePart::Text(_))).then_some(&self.source)
    }

    pub(super) fn holds_key(&self) -> bool {
        self.mask.is_some()
    }

    pub(super) fn names_credential(&self) -> bool {
        variable_names(&self.source).any(|name| request_variables::may_hold_credential(&name))
    }

    pub(super) fn has_own_variable(&self) -> bool {
        self.own_variables().any(|name| name != "uri")
    }

    fn own_variables(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| match part {
            TemplatePart::Own(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

fn one_line(node: &Node, reader: &mut Reader) -> Option<Node> {
    let text = Some(node.scalar(reader)?).filter(|text| !text.contains(char::is_control));
    Some(Node::text(&node.origin, reader.accept(&node.origin, text.ok_or(BadTemplate::Control))?))
}

fn request_part(name: &str) -> Option<TemplatePart> {
    let (get, rest) = request_variables::find(name).filter(|_| name.chars().all(is_in_name))?;
    Some(TemplatePart::Request(get, rest.into()))
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Whether it is one of `$1` to `$9`.
pub(super) fn is_group(name: &str) -> bool {
    matches!(name.as_bytes(), [b'1'..=b'9'])
}

/// Splits what follows a `$` into a name and the rest.
fn split_name(text: &str) -> Option<(&str, &str)> {
    match text.strip_prefix('{') {
        Some(braced) => braced.split_once('}'),
        None if text.get(..1).is_some_and(is_group) => text.split_at_checked(1),
        None => text.split_at_checked(text.find(|c| !is_in_name(c)).unwrap_or(text.len())),
    }
}

/// The variables that `text` names, in lower case.
pub(super) fn variable_names(text: &str) -> impl Iterator<Item = String> {
    let names = text.split('$').skip(1).map(|piece| split_name(piece).map_or(piece, |it| it.0));
    names.map(str::to_ascii_lowercase)
}

/// `text` with those variables written out to which `value` gives one.
pub(super) fn substitute<'v>(text: &str, value: impl Fn(&str) -> Option<&'v str>) -> String {
    let mut pieces = text.split('$');
    let mut result = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let known = |(name, rest): (&str, _)| Some([value(&name.to_ascii_lowercase())?, rest]);
        result.extend(split_name(piece).and_then(known).unwrap_or(["$", piece]));
    }
    result
}

impl PartialEq for Template {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.show().fmt(f)
    }
}

impl Value for Template {
    const HINT: &'static str = "TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, Self::parse)
    }

    fn show(&self) -> Json {
        self.mask.as_ref().unwrap_or(&self.source).show()
    }
}

/// Whether a header, in lower case, describes the connection, which is the gateway's own business.
pub(super) fn is_framing_header(name: &str) -> bool {
    let names =
        ["connection", "content-length", "keep-alive", "te", "transfer-encoding", "upgrade"];
    names.contains(&name)
}

pub(super) fn is_credential_header(name: &str) -> bool {
    let words = ["auth", "key", "token", "secret", "cookie", "password", "credential"];
    words.iter().any(|word| name.contains(word))
}

/// The entry's key in lower case, if a setting may set that header.
pub(super) fn settable_header(entry: &Entry, reader: &mut Reader) -> Option<String> {
    let name = reader.accept(&entry.origin, rules::header_name(entry.key.clone()))?;
    if is_framing_header(&name) {
        return reader.accept(&entry.origin, Err(format!("the gateway sets `{name}` itself")));
    }
    Some(name)
}

/// Headers by their names in lower case.
impl Value for BTreeMap<String, Template> {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "NAME=TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut headers = Self::new();
        for entry in node.entries(reader) {
            let Some(name) = settable_header(entry, reader) else { continue };
            let template = if entry.value.is_null() {
                Template::parse("").ok()
            } else if is_credential_header(&name) {
                Template::read_credential(&entry.value, reader)
            } else {
                Template::read_header_value(&entry.value, reader)
            };
            if template.and_then(|template| headers.insert(name, template)).is_some() {
                reader.error(&entry.origin, "this header is set twice");
            }
        }
        Some(headers)
    }

    fn show(&self) -> Json {
        self.iter().map(|(name, template)| (name, template.show())).collect()
    }
}
