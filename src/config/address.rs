//! Where a backend is, and where the gateway listens.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use super::node::Node;
use super::reader::Reader;
use super::value::{Value, parsed};
use super::{BadAddress, BadValue};

/// `sun_path` holds 108 bytes with the terminator.
const LONGEST_SOCKET_PATH: usize = 107;
const CHAT_ROUTE: &str = "/chat/completions";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) target: Target,
    pub(crate) tls: bool,
    /// Put before every path: empty, or with a leading and no trailing slash.
    pub(crate) base_path: String,
    pub(crate) api_root: ApiRoot,
    /// The URL has a version in its path, and does not say which [`ApiRoot`] is meant.
    pub(crate) is_root_guessed: bool,
}

/// Where a server has the routes that clients ask for under `/v1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ApiRoot {
    /// `BASE/v1/chat/completions`
    UnderV1,
    /// `BASE/chat/completions`
    AtBase,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// `host` is a name or an IP address, without brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

impl Address {
    /// Reads `[http[s]://]HOST[:PORT][/PATH]` or `unix:SOCKET[:/PATH]`. A trailing `/v1` or
    /// `/chat/completions` says where the API is, and is no part of the base. The error never
    /// repeats the text, which may hold a key.
    pub(crate) fn parse(text: &str) -> Result<Self, BadAddress> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let scheme = scheme.to_ascii_lowercase();
        let tls = scheme == "https";
        let socket = if scheme == "unix" { Some(rest) } else { rest.strip_prefix("unix:") };
        if !matches!(scheme.as_str(), "http" | "https" | "unix") {
            return Err(BadAddress::Scheme);
        }
        let (target, path) = match socket {
            Some(socket) => {
                let (socket, path) = socket.split_once(':').unwrap_or((socket, ""));
                let path = if path.is_empty() { "/" } else { path };
                (
                    Target::Unix(socket_path(socket)?.into()),
                    url_path(path.into()).map_err(BadAddress::Path)?,
                )
            }
            None => tcp_target(&scheme, rest)?,
        };
        if path.contains(['?', '#']) {
            return Err(BadAddress::Query);
        }
        let (base, stated) = split_base(&path);
        Ok(Self {
            target,
            tls,
            base_path: base.into(),
            api_root: stated.unwrap_or_else(|| likely_root(base)),
            is_root_guessed: stated.is_none() && has_version(base),
        })
    }

    pub(crate) fn with_api_root(&self, api_root: ApiRoot) -> Self {
        Self { api_root, is_root_guessed: false, ..self.clone() }
    }

    /// What follows `base_path` in a request for `path`.
    pub(crate) fn after_base<'a>(&self, path: &'a str) -> &'a str {
        let in_api = path.strip_prefix("/v1").filter(|rest| rest.starts_with('/'));
        in_api.filter(|_| self.api_root == ApiRoot::AtBase).unwrap_or(path)
    }

    /// The path that a request for `path` has on the backend.
    pub(crate) fn full_path(&self, path: &str) -> String {
        [self.base_path.as_str(), self.after_base(path)].concat()
    }

    /// The backend's own `Host` header.
    pub(crate) fn authority(&self) -> String {
        let Target::Tcp { host, port } = &self.target else {
            return "localhost".into();
        };
        let is_default = *port == if self.tls { 443 } else { 80 };
        if is_default { bracketed(host) } else { format!("{}:{port}", bracketed(host)) }
    }
}

fn tcp_target(scheme: &str, rest: &str) -> Result<(Target, String), BadAddress> {
    let authority = rest.split('/').next().unwrap_or_default();
    if rest.contains('@') {
        return Err(BadAddress::Credentials);
    } else if rest.contains(|c: char| c.is_whitespace() || c.is_control() || "\\?#".contains(c)) {
        return Err(BadAddress::Character);
    } else if authority.bytes().all(|byte| byte.is_ascii_digit()) || authority.ends_with(':') {
        return Err(BadAddress::Incomplete);
    } else if matches!(authority, "http" | "https") {
        return Err(BadAddress::SchemeWithoutColon);
    } else if authority.parse::<Ipv6Addr>().is_ok() {
        return Err(BadAddress::BareIpv6);
    }
    let url = url::Url::parse(&format!("{scheme}://{rest}"));
    let url = url.map_err(BadAddress::Url)?;
    let host = match url.host() {
        Some(url::Host::Ipv6(ip)) => ip.to_string(),
        Some(url::Host::Ipv4(ip)) => ip.to_string(),
        Some(url::Host::Domain(name)) if is_host(name) => name.into(),
        _ => return Err(BadAddress::Host),
    };
    let port = url.port_or_known_default().filter(|&port| port != 0);
    let port = port.ok_or(BadAddress::PortZero)?;
    Ok((Target::Tcp { host, port }, url.path().into()))
}

/// The base, and the root if the path says which. People paste the URL that their client uses.
fn split_base(path: &str) -> (&str, Option<ApiRoot>) {
    let path = path.trim_end_matches('/');
    let base = without_v1(path);
    match path.strip_suffix(CHAT_ROUTE) {
        _ if base != path => (base, Some(ApiRoot::UnderV1)),
        Some(base) if !base.ends_with('/') => (base, Some(ApiRoot::AtBase)),
        _ => (path, None),
    }
}

fn without_v1(path: &str) -> &str {
    let path = path.trim_end_matches('/');
    let endpoints = ["/v1", "/v1/chat/completions", "/v1/completions", "/v1/models"];
    endpoints.iter().find_map(|endpoint| path.strip_suffix(endpoint)).map_or(path, without_v1)
}

/// A base such as `/api/paas/v4` or `/v1beta/openai` has the API's version already.
fn likely_root(base: &str) -> ApiRoot {
    let last = base.strip_suffix("/openai").unwrap_or(base).rsplit('/').next();
    if last.is_some_and(is_version) { ApiRoot::AtBase } else { ApiRoot::UnderV1 }
}

fn has_version(base: &str) -> bool {
    base.split('/').any(is_version)
}

fn is_version(segment: &str) -> bool {
    segment.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

fn socket_path(path: &str) -> Result<&str, BadAddress> {
    if path.is_empty() || path.len() > LONGEST_SOCKET_PATH || path.contains(char::is_control) {
        return Err(BadAddress::SocketPath { longest: LONGEST_SOCKET_PATH });
    }
    Ok(path)
}

fn bracketed(host: &str) -> String {
    if host.contains(':') { format!("[{host}]") } else { host.into() }
}

pub(super) fn is_host(name: &str) -> bool {
    (1..=253).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        && !name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

pub(super) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https://" } else { "http://" };
        let base = &self.base_path;
        let path = match self.api_root {
            _ if self.is_root_guessed => base.clone(),
            ApiRoot::AtBase => format!("{base}{CHAT_ROUTE}"),
            ApiRoot::UnderV1 if has_version(base) || base.ends_with(CHAT_ROUTE) => {
                format!("{base}/v1")
            }
            ApiRoot::UnderV1 => base.clone(),
        };
        let Target::Unix(socket) = &self.target else {
            return write!(f, "{scheme}{}{path}", self.authority());
        };
        let scheme = if self.tls { scheme } else { "" };
        let colon = if path.is_empty() { "" } else { ":" };
        write!(f, "{scheme}unix:{}{colon}{path}", socket.display())
    }
}

impl Value for Address {
    const HINT: &'static str = "URL";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut address = parsed(node, reader, Self::parse)?;
        if let Target::Unix(socket) = &mut address.target {
            *socket = node.origin.resolve(&socket);
            reader.accept(&node.origin, socket_path(&socket.to_string_lossy()))?;
        }
        Some(address)
    }

    fn show(&self) -> serde_json::Value {
        self.to_string().into()
    }
}

/// What a socket is for: `listen`, `admin_listen` or `metrics_listen`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Data,
    Admin,
    Metrics,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Listener {
    /// `host:port`, `[v6]:port` or `unix:PATH`.
    pub(crate) address: String,
    pub(crate) tls: bool,
    /// Its site gets the hosts that no other on it names.
    pub(crate) is_default: bool,
}

/// Where a connection came in.
#[derive(Default)]
pub(crate) struct Entrance<'a> {
    pub(crate) address: Option<SocketAddr>,
    /// Its listener as the settings write it, if that is not the address.
    pub(crate) written: Option<Cow<'a, str>>,
}

impl Listener {
    /// What a connection to it would tell of where it came in.
    pub(crate) fn entrance(&self) -> Entrance<'_> {
        Entrance { address: self.address.parse().ok(), written: Some(self.address.as_str().into()) }
    }

    pub(super) fn is_on_every_interface(&self) -> bool {
        host_and_port(&self.address).is_some_and(|(host, _)| matches!(host, "0.0.0.0" | "::"))
    }

    pub(super) fn tcp(host: &str, port: u16, tls: bool) -> Self {
        Self { address: format!("{}:{port}", bracketed(host)), tls, is_default: false }
    }

    /// Whether only this host can connect.
    pub(super) fn is_local(&self) -> bool {
        host_and_port(&self.address).is_none_or(|(host, _)| is_loopback(host))
    }
}

/// The parts of a listener's address, unless it is a unix socket.
fn host_and_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':').filter(|_| !address.starts_with("unix:"))?;
    Some((host.trim_matches(['[', ']']), port.parse().ok()?))
}

impl Address {
    /// Whether it surely leads to this machine's `listener`.
    pub(crate) fn reaches(&self, listener: &str) -> bool {
        let address = match &self.target {
            Target::Tcp { host, port } if host == "localhost" => format!("127.0.0.1:{port}"),
            Target::Tcp { host, port } if is_loopback(host) => format!("[{host}]:{port}"),
            Target::Tcp { .. } => return false,
            Target::Unix(path) => format!("unix:{}", path.display()),
        };
        overlap(listener, &address)
    }
}

/// Whether two listeners' addresses would take each other's connections.
pub(super) fn overlap(a: &str, b: &str) -> bool {
    let (Some((a, a_port)), Some((b, b_port))) = (host_and_port(a), host_and_port(b)) else {
        return a == b;
    };
    let covers = |all: &str, one: &str| all == if one.contains(':') { "::" } else { "0.0.0.0" };
    a_port == b_port && a_port != 0 && (a == b || covers(a, b) || covers(b, a))
}

/// Spells a listener's address in full. A bare port is on loopback, and `:PORT` on every interface.
pub(super) fn listen_address(text: &str) -> Result<String, BadAddress> {
    if let Some(path) = text.strip_prefix("unix:") {
        let path = Some(socket_path(path)?).filter(|path| path.starts_with('/'));
        return Ok(format!("unix:{}", path.ok_or(BadAddress::RelativeSocket)?));
    }
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Ok(address.to_string());
    }
    let (host, port) = text.rsplit_once(':').unwrap_or(("127.0.0.1", text));
    match (host, port.parse::<u16>()) {
        ("" | "*", Ok(port)) => Ok(format!("0.0.0.0:{port}")),
        (_, Ok(port)) if host == "127.0.0.1" || is_host(host) => Ok(format!("{host}:{port}")),
        _ => Err(BadAddress::NotListener),
    }
}

impl Value for Listener {
    const HINT: &'static str = "ADDRESS";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, |text| {
            let marked = text.strip_suffix(" default");
            let text = marked.unwrap_or(text).trim_end();
            let secured = text.strip_suffix(" tls").or(text.strip_suffix(" ssl"));
            let address = listen_address(secured.unwrap_or(text).trim_end())?;
            if secured.is_some() && address.starts_with("unix:") {
                return Err(BadAddress::SocketWithTls);
            }
            Ok(Self { address, tls: secured.is_some(), is_default: marked.is_some() })
        })
    }

    fn show(&self) -> serde_json::Value {
        let (tls, default) =
            (if self.tls { " tls" } else { "" }, if self.is_default { " default" } else { "" });
        format!("{}{tls}{default}", self.address).into()
    }
}

pub(super) fn url_path(text: String) -> Result<String, BadValue> {
    let is_path = text.is_ascii() && http::uri::PathAndQuery::try_from(text.as_str()).is_ok();
    if !is_path || !text.starts_with('/') {
        return Err(BadValue::NotPath(text));
    }
    Ok(text)
}
