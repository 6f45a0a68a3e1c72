//! Which paths are served, and as what, by the rules of nginx's `location`.

use std::borrow::Cow;

use regex::{Regex, RegexBuilder};
use serde_json::Value as Json;

use super::node::{Kind, Node};
use super::reader::{Reader, unknown_key};
use super::value::{Shape, Value, parsed};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Locations(Vec<Location>);

#[derive(Clone, Debug, PartialEq)]
struct Location {
    pattern: Pattern,
    /// Replaces the part of the path that matched.
    to: Option<String>,
    serve: bool,
    nested: Locations,
}

#[derive(Clone, Debug)]
struct Pattern {
    modifier: Modifier,
    text: String,
}

#[derive(Clone, Debug)]
enum Modifier {
    Exact,
    Prefix,
    /// A prefix that, when it is the longest, beats every regular expression.
    FirmPrefix,
    Regex {
        regex: Regex,
        any_case: bool,
    },
}

impl Locations {
    /// The path that a normalised request path is served as, or `None` for a 404.
    pub(crate) fn map<'a>(&self, path: &'a str) -> Option<Cow<'a, str>> {
        if self.0.is_empty() {
            return Some(Cow::Borrowed(path));
        }
        let (location, _) = self.find(path).filter(|(location, _)| location.serve)?;
        let Some(to) = &location.to else {
            return Some(Cow::Borrowed(path));
        };
        let rest = path.strip_prefix(&location.pattern.text)?;
        let mapped = format!("{to}{rest}");
        // `/a` replaced by `/b/` would turn `/a../c` into a way out of `/b/`.
        (!mapped.split('/').any(|segment| segment == "..")).then_some(Cow::Owned(mapped))
    }

    /// The location for `path`, and whether it is final for the enclosing levels too.
    fn find(&self, path: &str) -> Option<(&Location, bool)> {
        let mut longest: Option<&Location> = None;
        for location in &self.0 {
            let Pattern { modifier, text } = &location.pattern;
            let is_longer = longest.is_none_or(|other| other.pattern.text.len() < text.len());
            match modifier {
                Modifier::Exact if text == path => return Some((location, true)),
                Modifier::Prefix | Modifier::FirmPrefix if is_longer && path.starts_with(text) => {
                    longest = Some(location);
                }
                _ => {}
            }
        }
        let by_prefix =
            longest.map(|location| location.nested.find(path).unwrap_or((location, false)));
        let is_firm = longest.is_some_and(|l| matches!(l.pattern.modifier, Modifier::FirmPrefix));
        if is_firm || by_prefix.is_some_and(|(_, is_final)| is_final) {
            return by_prefix;
        }
        let by_regex = self.0.iter().find(|location| {
            matches!(&location.pattern.modifier, Modifier::Regex { regex, .. } if regex.is_match(path))
        });
        by_regex.map(|l| (l.nested.find(path).map_or(l, |(inner, _)| inner), true)).or(by_prefix)
    }
}

impl Pattern {
    fn parse(written: &str) -> Result<Self, String> {
        let sign = ["=", "^~", "~*", "~"].into_iter().find(|sign| written.starts_with(sign));
        let text = written.strip_prefix(sign.unwrap_or_default()).unwrap_or(written).trim_start();
        let modifier = match sign {
            Some("~" | "~*") => {
                let any_case = sign == Some("~*");
                let regex = RegexBuilder::new(text).case_insensitive(any_case).build();
                let regex = regex.map_err(|error| {
                    let reason = error.to_string();
                    let reason = reason.rsplit("error: ").next().unwrap_or_default();
                    format!("this regular expression cannot be used: {reason}")
                })?;
                Modifier::Regex { regex, any_case }
            }
            _ if !text.starts_with('/') => return Err("a location's path starts with `/`".into()),
            Some("=") => Modifier::Exact,
            Some(_) => Modifier::FirmPrefix,
            None => Modifier::Prefix,
        };
        Ok(Self { modifier, text: text.into() })
    }

    fn written(&self) -> String {
        let sign = match self.modifier {
            Modifier::Exact => "= ",
            Modifier::Prefix => "",
            Modifier::FirmPrefix => "^~ ",
            Modifier::Regex { any_case: true, .. } => "~* ",
            Modifier::Regex { .. } => "~ ",
        };
        format!("{sign}{}", self.text)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.written() == other.written()
    }
}

impl Value for Location {
    const HINT: &'static str = "PATH";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (mut pattern, mut to, mut serve, mut nested) = (node, None, true, Locations::default());
        if let Kind::Map(entries) = &node.kind {
            for entry in entries {
                match entry.key.as_str() {
                    "match" => pattern = &entry.value,
                    "to" => to = Some(String::read(&entry.value, reader)?),
                    "serve" => serve = bool::read(&entry.value, reader)?,
                    "locations" => nested = Locations::read(&entry.value, reader)?,
                    key => {
                        let keys = ["match", "to", "serve", "locations"].into_iter();
                        reader.error(&entry.origin, unknown_key(key, keys));
                    }
                }
            }
            let has_match = entries.iter().any(|entry| entry.key == "match");
            reader.accept(&node.origin, has_match.then_some(()).ok_or("`match` is missing"))?;
        }
        let pattern = parsed(pattern, reader, Pattern::parse)?;
        let to = match to {
            Some(_) if matches!(pattern.modifier, Modifier::Regex { .. }) => {
                Err("a regular expression's match cannot be replaced")
            }
            Some(to) if !to.starts_with('/') || to.contains(['?', '#', ' ']) => {
                Err("a location can only be replaced by a plain path")
            }
            to => Ok(to.filter(|to| *to != pattern.text)),
        };
        Some(Self { to: reader.accept(&node.origin, to)?, pattern, serve, nested })
    }

    fn show(&self) -> Json {
        let details = [
            self.to.as_ref().map(|to| ("to", to.show())),
            (!self.serve).then(|| ("serve", false.into())),
            (!self.nested.0.is_empty()).then(|| ("locations", self.nested.show())),
        ];
        let pattern = self.pattern.written().show();
        if details.iter().all(Option::is_none) {
            return pattern;
        }
        [("match", pattern)].into_iter().chain(details.into_iter().flatten()).collect()
    }
}

impl Value for Locations {
    const SHAPE: Shape = Shape::List;
    const HINT: &'static str = Location::HINT;

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Vec::read(node, reader).map(Self)
    }

    fn show(&self) -> Json {
        self.0.show()
    }
}
