//! Text with nginx's variables: the values of `set_headers`, and `hash_key`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde_json::Value as Json;

use super::node::Node;
use super::reader::{Reader, quote};
use super::secret::HIDDEN;
use super::value::{Shape, Value, parsed};
use super::{Secret, rules};

/// What a [`Template`] can say about a request.
pub(crate) struct Variables<'a> {
    pub(crate) headers: &'a http::HeaderMap,
    pub(crate) uri: &'a http::Uri,
    pub(crate) client: Option<SocketAddr>,
    pub(crate) server_port: Option<u16>,
    pub(crate) tls: bool,
    pub(crate) request_id: &'a str,
    /// The chosen backend's authority; empty before one is chosen.
    pub(crate) proxy_host: &'a str,
}

/// Gives a variable's value; the text is what follows a family's prefix.
type Lookup = fn(&Variables<'_>, &str) -> String;

/// A name that ends in `_` is the prefix of a family.
static VARIABLES: &[(&str, Lookup)] = &[
    ("host", |v, _| without_port(&v.header("host")).to_ascii_lowercase()),
    ("remote_addr", |v, _| v.client_address()),
    ("binary_remote_addr", |v, _| v.client_address()),
    ("remote_port", |v, _| v.client.map(|client| client.port().to_string()).unwrap_or_default()),
    ("server_port", |v, _| v.server_port.map(|port| port.to_string()).unwrap_or_default()),
    ("scheme", |v, _| if v.tls { "https" } else { "http" }.into()),
    ("https", |v, _| if v.tls { "on" } else { "" }.into()),
    ("request_id", |v, _| v.request_id.into()),
    ("request_uri", |v, _| v.uri.path_and_query().map_or("/", |uri| uri.as_str()).into()),
    // Left encoded: decoding would let a client put a line break in a header.
    ("uri", |v, _| v.uri.path().into()),
    ("args", |v, _| v.uri.query().unwrap_or_default().into()),
    ("query_string", |v, _| v.uri.query().unwrap_or_default().into()),
    ("is_args", |v, _| if v.uri.query().is_some() { "?" } else { "" }.into()),
    ("content_type", |v, _| v.header("content-type")),
    ("proxy_host", |v, _| v.proxy_host.into()),
    ("proxy_add_x_forwarded_for", |v, _| match v.header("x-forwarded-for").as_str() {
        "" => v.client_address(),
        earlier => format!("{earlier}, {}", v.client_address()),
    }),
    ("http_", |v, name| v.header(&name.replace('_', "-"))),
    ("arg_", |v, name| named(v.uri.query().unwrap_or_default().split('&'), name)),
    ("cookie_", |v, name| named(v.header("cookie").split(';'), name)),
];

impl Variables<'_> {
    fn header(&self, name: &str) -> String {
        let values = self.headers.get_all(name).iter();
        let values: Vec<_> =
            values.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        match self.uri.authority() {
            // HTTP/2 carries the host in the URI.
            Some(authority) if name == "host" && values.is_empty() => authority.to_string(),
            _ => values.join(if name == "cookie" { "; " } else { ", " }),
        }
    }

    fn client_address(&self) -> String {
        let ip = self.client.map(|client| client.ip().to_canonical());
        ip.as_ref().map_or_else(|| "unix:".into(), IpAddr::to_string)
    }
}

fn without_port(authority: &str) -> &str {
    authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(authority, |p| p.0)
}

fn named<'a>(pairs: impl Iterator<Item = &'a str>, name: &str) -> String {
    let mut pairs = pairs.filter_map(|pair| pair.trim().split_once('='));
    pairs.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value).into()
}

#[derive(Clone)]
enum Part {
    Text(String),
    Variable(Lookup, String),
}

/// Text with nginx variables.
#[derive(Clone)]
pub(crate) struct Template {
    source: String,
    parts: Vec<Part>,
    /// What output shows instead, when the text holds a key.
    mask: Option<String>,
}

impl Template {
    pub(crate) fn parse(source: &str) -> Result<Self, String> {
        if source.contains(char::is_control) {
            return Err("the value holds a control character".into());
        }
        let mut pieces = source.split('$');
        let mut parts = Vec::from_iter(pieces.next().map(|text| Part::Text(text.into())));
        for piece in pieces {
            let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let (name, text) = match piece.strip_prefix('{') {
                Some(braced) => braced.split_once('}').ok_or("`${` has no closing brace")?,
                None => piece.split_at(piece.find(|c| !is_name(c)).unwrap_or(piece.len())),
            };
            let variable = Some(name).filter(|name| name.chars().all(is_name)).and_then(variable);
            let unknown = || format!("unknown variable {}", quote(&format!("${name}")));
            parts.extend([variable.ok_or_else(unknown)?, Part::Text(text.into())]);
        }
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        Ok(Self { source: source.into(), parts, mask: None })
    }

    pub(crate) fn render(&self, variables: &Variables<'_>) -> String {
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Text(literal) => text.push_str(literal),
                Part::Variable(lookup, name) => text.push_str(&lookup(variables, name)),
            }
        }
        text
    }

    pub(super) fn holds_key(&self) -> bool {
        self.mask.is_some()
    }

    /// The value of a header that carries credentials: whatever is not a variable is a key.
    fn read_credential(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = node.scalar(reader)?;
        if text.is_empty() || text.contains('$') {
            let template = Self::parse(text).map_err(
                |_| "unknown variable; to read a key from the environment, write `env:NAME`",
            );
            let mut template = reader.accept(&node.origin, template)?;
            let is_key = |part: &Part| matches!(part, Part::Text(text) if text.trim() != "Bearer");
            template.mask = template.parts.iter().any(is_key).then(|| HIDDEN.into());
            return Some(template);
        }
        let secret = Secret::read(node, reader)?;
        let source = secret.expose().to_owned();
        let parts = vec![Part::Text(source.clone())];
        Some(Self { source, parts, mask: Some(secret.shown().into()) })
    }
}

fn variable(name: &str) -> Option<Part> {
    let name = name.to_ascii_lowercase();
    VARIABLES.iter().find_map(|&(known, lookup)| {
        let rest = name.strip_prefix(known)?;
        (known.ends_with('_') != rest.is_empty()).then(|| Part::Variable(lookup, rest.into()))
    })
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

fn is_credential_header(name: &str) -> bool {
    let words = ["auth", "key", "token", "secret", "cookie", "password", "credential"];
    words.iter().any(|word| name.contains(word))
}

/// Headers by their names in lower case.
impl Value for BTreeMap<String, Template> {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "NAME=TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut headers = Self::new();
        for entry in node.entries(reader) {
            let name = rules::header_name(entry.key.clone());
            let Some(name) = reader.accept(&entry.origin, name) else { continue };
            let template = if is_framing_header(&name) {
                reader.accept(&entry.origin, Err(format!("the gateway sets `{name}` itself")))
            } else if entry.value.is_null() {
                Template::parse("").ok()
            } else if is_credential_header(&name) {
                Template::read_credential(&entry.value, reader)
            } else {
                Template::read(&entry.value, reader)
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
