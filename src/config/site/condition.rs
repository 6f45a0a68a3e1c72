//! What a rule or a lookup asks about a request.

use std::fmt;

use regex::Regex;
use serde_json::Value as Json;

use super::address_rule::Addresses;
use super::pcre::from_pcre;
use crate::config::Template;
use crate::config::mapping::Fields;
use crate::config::node::Node;
use crate::config::operand::{self, Operand};
use crate::config::reader::Reader;
use crate::config::secret::{HIDDEN, Secret};
use crate::config::value::{Fraction, Value};

/// A regular expression. Its groups become `$1` to `$9`, and its named groups variables.
#[derive(Clone)]
pub(crate) struct Expression {
    pub(crate) regex: Regex,
    holds_key: bool,
    /// Written as `<hidden>`, so the real pattern is not known.
    is_placeholder: bool,
}

impl Expression {
    pub(super) fn new(pattern: &str, node: &Node, reader: &mut Reader) -> Option<Self> {
        let regex = Regex::new(&from_pcre(pattern)).map_err(|error| {
            // The lines before the reason repeat the pattern, which may hold a key.
            let reason = error.to_string();
            let reason = reason.rsplit("error: ").next().unwrap_or_default();
            format!("this regular expression cannot be used: {reason}")
        });
        let regex = reader.accept(&node.origin, regex)?;
        regex.capture_names().flatten().for_each(|name| reader.variable_names.define(name));
        Some(Self { regex, holds_key: false, is_placeholder: false })
    }

    fn read_for(subject: &Template, node: &Node, reader: &mut Reader) -> Option<Self> {
        let (inner, is_marked) = operand::unmark(node);
        let text = inner.verbatim(reader)?;
        let hidden = text.strip_prefix(HIDDEN);
        let holds_key =
            hidden.is_some() || (is_marked || subject.names_credential()) && spells_key(text);
        let pattern = match hidden {
            Some(groups) => {
                let unknown_key = Secret::read(&Node::text(&node.origin, HIDDEN), reader)?;
                format!("^{}${groups}", unknown_key.expose())
            }
            None => text.into(),
        };
        Some(Self {
            holds_key,
            is_placeholder: hidden.is_some(),
            ..Self::new(&pattern, node, reader)?
        })
    }
}

/// False for a pattern that only takes a header apart, such as `^Bearer\s+(?<token>.+)$`.
fn spells_key(pattern: &str) -> bool {
    const SYNTAX: &str = r"(?i)\(\?P?<\w+>|\(\?i|\\[sdw]|bearer|\[b+\]earer|a-z|0-9|\{[\d,]+\}";
    Regex::new(SYNTAX)
        .map_or(true, |syntax| syntax.replace_all(pattern, "").contains(char::is_alphanumeric))
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.regex.as_str() == other.regex.as_str()
    }
}

impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.show().fmt(f)
    }
}

impl Value for Expression {
    const HINT: &'static str = "REGEX";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Self::new(node.verbatim(reader)?, node, reader)
    }

    fn show(&self) -> Json {
        if !self.holds_key {
            return self.regex.as_str().into();
        }
        // Its named groups stay, since other rules may use them.
        let groups = self.regex.capture_names().flatten().map(|name| format!("(?<{name}>)"));
        format!("{HIDDEN}{}", groups.collect::<String>()).into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Test {
    /// Neither empty nor `0`.
    IsSet,
    Is(Operand),
    IsNot(Operand),
    IsAnyCase(Operand),
    Matches(Expression),
    MatchesNot(Expression),
    /// The text is an address among these.
    Within(Addresses),
    /// The text's hash is in this first part of all hashes, as with nginx's `split_clients`.
    Below(Fraction),
}

impl Test {
    pub(super) const KEYS: [&str; 7] =
        ["is", "is_not", "is_any_case", "matches", "matches_not", "within", "below"];

    pub(super) fn read(
        subject: &Template,
        fields: &Fields<'_>,
        reader: &mut Reader,
    ) -> Option<Self> {
        let Some((key, node)) = fields.one_of(&Self::KEYS, reader) else {
            return Some(Self::IsSet);
        };
        let is_key = subject.names_credential();
        Some(match key {
            "is" => Self::Is(Operand::read(node, is_key, reader)?),
            "is_not" => Self::IsNot(Operand::read(node, is_key, reader)?),
            "is_any_case" => Self::IsAnyCase(Operand::read_literal(node, is_key, reader)?),
            "matches" => Self::Matches(Expression::read_for(subject, node, reader)?),
            "matches_not" => Self::MatchesNot(Expression::read_for(subject, node, reader)?),
            "below" => Self::Below(Fraction::read(node, reader)?),
            _ => {
                let clients = Addresses::parse(node.scalar(reader)?);
                let clients = clients.ok_or("expected an address or a network");
                Self::Within(reader.accept(&node.origin, clients)?)
            }
        })
    }

    pub(super) fn field(&self) -> (&'static str, Option<Json>) {
        match self {
            Self::IsSet => ("", None),
            Self::Is(operand) => ("is", Some(operand.show())),
            Self::IsNot(operand) => ("is_not", Some(operand.show())),
            Self::IsAnyCase(operand) => ("is_any_case", Some(operand.show())),
            Self::Matches(expression) => ("matches", Some(expression.show())),
            Self::MatchesNot(expression) => ("matches_not", Some(expression.show())),
            Self::Below(part) => ("below", Some(part.show())),
            Self::Within(clients) => ("within", Some(clients.to_string().into())),
        }
    }

    pub(crate) fn is_placeholder(&self) -> bool {
        match self {
            Self::IsSet | Self::Within(_) | Self::Below(_) => false,
            Self::Is(operand) | Self::IsNot(operand) | Self::IsAnyCase(operand) => {
                operand.is_placeholder
            }
            Self::Matches(expression) | Self::MatchesNot(expression) => expression.is_placeholder,
        }
    }

    pub(super) fn holds_key(&self) -> bool {
        match self {
            Self::IsSet | Self::Within(_) | Self::Below(_) => false,
            Self::Is(operand) | Self::IsNot(operand) | Self::IsAnyCase(operand) => {
                operand.text.holds_key()
            }
            Self::Matches(expression) | Self::MatchesNot(expression) => expression.holds_key,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Condition {
    pub(crate) subject: Template,
    pub(crate) test: Test,
}
