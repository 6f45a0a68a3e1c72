//! Which paths are served, and how, by the rules of nginx's `location`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use http::{HeaderName, Method};
use serde_json::Value as Json;
use smallvec::{SmallVec, smallvec};

use super::{Checks, Expression, ReplyHeaders, Rule};
use crate::config::Template;
use crate::config::mapping::{Fields, shown};
use crate::config::node::{Node, NodeKind};
use crate::config::reader::Reader;
use crate::config::value::{Shape, Value};

/// Where a certificate authority asks for its challenges (RFC 8555, 8.3).
pub(crate) const CHALLENGES: &str = "/.well-known/acme-challenge/";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Locations(Vec<Location>);

/// Of the fields from `pool` on, one that is `None` is the enclosing location's.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Location {
    pattern: LocationPattern,
    /// Replaces the part of the path that matched.
    to: Option<String>,
    pub(crate) serve: bool,
    /// Only a rewrite, `auth_request` or an error page leads here.
    pub(crate) internal: bool,
    /// The folder with a certificate authority's challenges, which it serves in place of a pool.
    pub(crate) challenges: Option<PathBuf>,
    nested: Locations,
    pub(crate) rules: Vec<Rule>,
    /// With any other method, `other_methods` decides who may ask; without that, nobody may.
    pub(crate) methods: Option<Vec<Method>>,
    pub(crate) other_methods: Option<Checks>,
    pub(crate) checks: Checks,
    pub(crate) pool: Option<PoolName>,
    pub(crate) set_headers: Option<Arc<BTreeMap<String, Template>>>,
    pub(crate) reply_headers: Option<ReplyHeaders>,
    pub(crate) hide_headers: Option<Vec<HeaderName>>,
    pub(crate) check_origin: Option<bool>,
}

/// A pool's name, or text with variables that comes to one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PoolName(pub(crate) Template);

#[derive(Clone, Debug, PartialEq)]
struct LocationPattern {
    modifier: Modifier,
    text: String,
}

#[derive(Clone, Debug, PartialEq)]
enum Modifier {
    Exact,
    Prefix,
    /// A prefix that, when it is the longest, beats every regular expression.
    FirmPrefix,
    /// `@name`, which no path matches.
    Named,
    Regex {
        expression: Expression,
        any_case: bool,
    },
}

/// The location for a path.
#[derive(Default)]
pub(crate) struct Found<'a> {
    /// The locations around it, from the outermost, and then itself. Empty if there is none.
    pub(crate) chain: SmallVec<[&'a Location; 4]>,
    /// The path is the location's without its last `/`, and is redirected there.
    pub(crate) lacks_slash: bool,
    /// No regular expression of an enclosing level is tried.
    is_final: bool,
}

impl<'a> Found<'a> {
    fn finally(location: &'a Location, lacks_slash: bool) -> Self {
        Self { chain: smallvec![location], lacks_slash, is_final: true }
    }

    fn within(location: &'a Location, path: &str) -> Self {
        let mut found = location.nested.find(path);
        found.chain.insert(0, location);
        found
    }
}

impl Locations {
    pub(in crate::config) fn serve_nothing() -> Self {
        Self(vec![Location {
            pattern: LocationPattern { modifier: Modifier::Prefix, text: "/".into() },
            to: None,
            serve: false,
            internal: false,
            challenges: None,
            nested: Self::default(),
            rules: Vec::new(),
            methods: None,
            other_methods: None,
            checks: Checks::default(),
            pool: None,
            set_headers: None,
            reply_headers: None,
            hide_headers: None,
            check_origin: None,
        }])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `path` is normalised.
    pub(crate) fn find(&self, path: &str) -> Found<'_> {
        let (mut longest, mut with_slash) = (None::<&Location>, None);
        for location in self.0.iter().filter(|location| location.expression().is_none()) {
            let LocationPattern { modifier, text } = &location.pattern;
            let is_longer = longest.is_none_or(|other| other.pattern.text.len() < text.len());
            if location.serve && text.strip_suffix('/') == Some(path) {
                with_slash = Some(location);
            } else if *modifier == Modifier::Exact {
                if text == path {
                    return Found::finally(location, false);
                }
            } else if is_longer && path.starts_with(text) {
                longest = Some(location);
            }
        }
        if let Some(location) = with_slash
            && longest.is_none_or(|longest| longest.pattern.text != path)
        {
            return Found::finally(location, true);
        }
        let by_prefix = longest.map(|location| Found::within(location, path)).unwrap_or_default();
        let is_firm = longest.is_some_and(|it| it.pattern.modifier == Modifier::FirmPrefix);
        if is_firm || by_prefix.is_final {
            return by_prefix;
        }
        let matches = |it: &&Location| it.expression().is_some_and(|it| it.regex.is_match(path));
        match self.0.iter().find(matches) {
            Some(location) => Found { is_final: true, ..Found::within(location, path) },
            None => by_prefix,
        }
    }

    pub(crate) fn named(&self, name: &str) -> Found<'_> {
        let location = self
            .0
            .iter()
            .find(|it| it.pattern.modifier == Modifier::Named && it.pattern.text == name);
        location.map(|location| Found::finally(location, false)).unwrap_or_default()
    }

    /// Nested ones too.
    pub(in crate::config) fn all(&self) -> Vec<&Location> {
        self.0
            .iter()
            .flat_map(|location| [vec![location], location.nested.all()].concat())
            .collect()
    }

    /// Each location, nested ones too, after those around it.
    pub(in crate::config) fn chains(&self) -> Vec<Vec<&Location>> {
        let mut chains = Vec::new();
        for location in &self.0 {
            chains.push(vec![location]);
            let nested = location.nested.chains().into_iter();
            chains.extend(nested.map(|inner| [vec![location], inner].concat()));
        }
        chains
    }
}

impl Location {
    /// Its path, or its regular expression.
    pub(in crate::config) fn text(&self) -> &str {
        &self.pattern.text
    }

    pub(crate) fn expression(&self) -> Option<&Expression> {
        match &self.pattern.modifier {
            Modifier::Regex { expression, .. } => Some(expression),
            _ => None,
        }
    }

    /// Whether it takes whatever no other location does.
    pub(crate) fn is_catch_all(&self) -> bool {
        self.pattern.text == "/" && self.pattern.modifier != Modifier::Exact
    }

    /// `path` with the part that matched replaced, if this location does that.
    pub(crate) fn replace_match(&self, path: &str) -> Option<String> {
        Some(format!("{}{}", self.to.as_ref()?, path.strip_prefix(&self.pattern.text)?))
    }
}

impl Value for PoolName {
    const HINT: &'static str = "NAME";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let template = Template::read_header_value(node, reader)?;
        reader.pool_names.extend(template.as_text().map(|name| (name.into(), node.origin.clone())));
        Some(Self(template))
    }

    fn show(&self) -> Json {
        self.0.show()
    }
}

impl Value for LocationPattern {
    const HINT: &'static str = "PATH";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let written = node.scalar(reader)?;
        let sign = ["=", "^~", "~*", "~"].into_iter().find(|sign| written.starts_with(sign));
        let text = written.strip_prefix(sign.unwrap_or_default()).unwrap_or(written).trim_start();
        let modifier = match sign {
            Some("~" | "~*") => {
                let any_case = sign == Some("~*");
                let pattern = format!("{}{text}", if any_case { "(?i)" } else { "" });
                Modifier::Regex { expression: Expression::new(&pattern, node, reader)?, any_case }
            }
            None if text.starts_with('@') => Modifier::Named,
            _ if !text.starts_with('/') => {
                return reader.accept(&node.origin, Err("a location's path starts with `/`"));
            }
            Some("=") => Modifier::Exact,
            Some(_) => Modifier::FirmPrefix,
            None => Modifier::Prefix,
        };
        Some(Self { modifier, text: text.into() })
    }

    fn show(&self) -> Json {
        let sign = match self.modifier {
            Modifier::Exact => "= ",
            Modifier::Prefix | Modifier::Named => "",
            Modifier::FirmPrefix => "^~ ",
            Modifier::Regex { any_case: true, .. } => "~* ",
            Modifier::Regex { .. } => "~ ",
        };
        format!("{sign}{}", self.text).into()
    }
}

const KEYS: [&str; 14] = [
    "match",
    "to",
    "serve",
    "rules",
    "methods",
    "other_methods",
    "internal",
    "challenges",
    "pool",
    "set_headers",
    "reply_headers",
    "hide_headers",
    "check_origin",
    "locations",
];

impl Value for Location {
    const HINT: &'static str = "PATH";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (is_short, blank) =
            (!matches!(node.kind, NodeKind::Map(_)), Node::new(&node.origin, NodeKind::Null));
        let fields = Fields::of(
            if is_short { &blank } else { node },
            &[&KEYS[..], &Checks::KEYS].concat(),
            reader,
        );
        let pattern = if is_short { node } else { fields.required("match", reader)? };
        let pattern = LocationPattern::read(pattern, reader)?;
        let to = match fields.read::<String>("to", reader) {
            Some(_) if matches!(pattern.modifier, Modifier::Regex { .. }) => {
                Err("a regular expression's match cannot be replaced")
            }
            Some(to) if !to.starts_with('/') || to.contains(['?', '#', ' ']) => {
                Err("a location can only be replaced by a plain path")
            }
            to => Ok(to.filter(|to| *to != pattern.text)),
        };
        if fields.node("methods").is_none() {
            fields.refuse(&["other_methods"], "`methods`", reader);
        }
        let challenges = fields.read::<PathBuf>("challenges", reader);
        if let Some(blank) = fields.node("rules").filter(|rules| rules.is_null()) {
            reader.notice_blank("rules", &blank.origin, "no rule applies");
        }
        Some(Self {
            to: reader.accept(&node.origin, to)?,
            pattern,
            serve: fields.read("serve", reader).unwrap_or(true) && challenges.is_none(),
            internal: fields.read("internal", reader).unwrap_or(false),
            challenges,
            nested: fields.read("locations", reader).unwrap_or_default(),
            rules: fields.read("rules", reader).unwrap_or_default(),
            methods: fields.read("methods", reader),
            other_methods: fields.read_unless_blank("other_methods", reader),
            checks: Checks::of(&fields, reader),
            pool: fields.read("pool", reader),
            set_headers: fields.read_unless_blank("set_headers", reader).map(Arc::new),
            reply_headers: fields.read_unless_blank("reply_headers", reader),
            hide_headers: fields.read_unless_blank("hide_headers", reader),
            check_origin: fields.read("check_origin", reader),
        })
    }

    fn show(&self) -> Json {
        let details = [
            ("to", self.to.as_ref().map(Value::show)),
            ("pool", self.pool.as_ref().map(Value::show)),
            ("serve", (!self.serve && self.challenges.is_none()).then(|| false.into())),
            ("internal", self.internal.then(|| true.into())),
            ("challenges", self.challenges.as_ref().map(Value::show)),
            ("rules", (!self.rules.is_empty()).then(|| self.rules.show())),
            ("methods", self.methods.as_ref().map(Value::show)),
            ("other_methods", self.other_methods.as_ref().map(Value::show)),
        ];
        let rest = [
            ("set_headers", self.set_headers.as_deref().map(Value::show)),
            ("reply_headers", self.reply_headers.as_ref().map(Value::show)),
            ("hide_headers", self.hide_headers.as_ref().map(Value::show)),
            ("check_origin", self.check_origin.as_ref().map(Value::show)),
            ("locations", (!self.nested.is_empty()).then(|| self.nested.show())),
        ];
        let details = Vec::from_iter(details.into_iter().chain(self.checks.fields()).chain(rest));
        if details.iter().all(|(_, value)| value.is_none()) {
            return self.pattern.show();
        }
        shown([("match", Some(self.pattern.show()))].into_iter().chain(details))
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
