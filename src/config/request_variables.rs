//! The variables that describe a request, under nginx's names.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use base64::Engine as _;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use percent_encoding::percent_decode_str;

/// What a [`Template`](super::Template) can say about a request.
#[derive(Clone, Copy)]
pub(crate) struct Variables<'a> {
    pub(crate) method: &'a http::Method,
    pub(crate) headers: &'a http::HeaderMap,
    pub(crate) uri: &'a http::Uri,
    /// As the rules have changed it so far.
    pub(crate) query: Option<&'a str>,
    pub(crate) version: http::Version,
    /// The other end of the connection.
    pub(crate) peer: Option<SocketAddr>,
    /// As a trusted proxy tells it, if the request came through one.
    pub(crate) client: Option<SocketAddr>,
    pub(crate) is_from_trusted_proxy: bool,
    pub(crate) server_port: Option<u16>,
    pub(crate) tls: bool,
    pub(crate) certificate: Option<&'a ClientCertificate>,
    pub(crate) request_id: &'a str,
    /// The chosen backend's authority; empty before one is chosen.
    pub(crate) proxy_host: &'a str,
}

/// One that the site's authorities have signed, in the spellings of nginx's variables.
#[derive(Debug)]
pub(crate) struct ClientCertificate {
    pub(crate) subject: String,
    pub(crate) issuer: String,
    pub(crate) serial: String,
    pub(crate) fingerprint: String,
    pub(crate) escaped_pem: String,
}

/// Gives a variable's value; the text is what follows a family's prefix.
pub(super) type Getter = fn(&Variables<'_>, &str) -> String;

/// A name that ends in `_` is the prefix of a family.
static VARIABLES: &[(&str, Getter)] = &[
    ("host", |v, _| host_name(&v.header("host")).into()),
    ("remote_user", |v, _| basic_credentials(v.headers).map(|(user, _)| user).unwrap_or_default()),
    ("realip_remote_addr", |v, _| Variables { client: v.peer, ..*v }.client_address()),
    ("server_protocol", |v, _| format!("{:?}", v.version)),
    ("ssl_client_verify", |v, _| match (v.certificate, v.tls) {
        (Some(_), _) => "SUCCESS".into(),
        (None, true) => "NONE".into(),
        (None, false) => String::new(),
    }),
    ("ssl_client_s_dn", |v, _| v.of_certificate(|it| &it.subject)),
    ("ssl_client_i_dn", |v, _| v.of_certificate(|it| &it.issuer)),
    ("ssl_client_serial", |v, _| v.of_certificate(|it| &it.serial)),
    ("ssl_client_fingerprint", |v, _| v.of_certificate(|it| &it.fingerprint)),
    ("ssl_client_escaped_cert", |v, _| v.of_certificate(|it| &it.escaped_pem)),
    ("remote_addr", |v, _| v.client_address()),
    ("binary_remote_addr", |v, _| v.client_address()),
    ("remote_port", |v, _| v.client.map(|client| client.port().to_string()).unwrap_or_default()),
    ("server_port", |v, _| v.server_port.map(|port| port.to_string()).unwrap_or_default()),
    ("request_method", |v, _| v.method.to_string()),
    ("scheme", |v, _| if v.tls { "https" } else { "http" }.into()),
    ("https", |v, _| if v.tls { "on" } else { "" }.into()),
    ("request_id", |v, _| v.request_id.into()),
    ("request_uri", |v, _| v.uri.path_and_query().map_or("/", |uri| uri.as_str()).into()),
    // Its two parts, whatever the rules have changed.
    ("sent_path", |v, _| percent_decode_str(v.uri.path()).decode_utf8_lossy().into()),
    ("sent_args", |v, _| v.uri.query().unwrap_or_default().into()),
    // For `hash_key`. Rules and headers get the path decoded, and as rewritten so far.
    ("uri", |v, _| v.uri.path().into()),
    ("args", |v, _| v.query.unwrap_or_default().into()),
    ("query_string", |v, _| v.query.unwrap_or_default().into()),
    ("is_args", |v, _| if v.query.is_some() { "?" } else { "" }.into()),
    ("content_type", |v, _| v.header("content-type")),
    ("content_length", |v, _| v.header("content-length")),
    ("proxy_host", |v, _| v.proxy_host.into()),
    ("proxy_add_x_forwarded_for", |v, _| match v.header("x-forwarded-for").as_str() {
        "" => v.client_address(),
        earlier => format!("{earlier}, {}", v.client_address()),
    }),
    ("http_", |v, name| match v.header(&name.replace('_', "-")) {
        value if value.is_empty() => v.header(name),
        value => value,
    }),
    ("arg_", |v, name| named(v.query.unwrap_or_default().split('&'), name)),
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

    fn of_certificate(&self, part: fn(&ClientCertificate) -> &String) -> String {
        self.certificate.map(part).cloned().unwrap_or_default()
    }

    fn client_address(&self) -> String {
        let ip = self.client.map(|client| client.ip().to_canonical());
        ip.as_ref().map_or_else(|| "unix:".into(), IpAddr::to_string)
    }
}

/// In lower case, and with neither a port nor a final dot.
pub(crate) fn host_name(authority: &str) -> Cow<'_, str> {
    let after_brackets =
        authority.find(']').filter(|_| authority.starts_with('[')).map(|at| at + 1);
    let end = after_brackets.or_else(|| authority.find(':')).unwrap_or(authority.len());
    let host = authority[..end].trim_end_matches('.');
    if host.bytes().any(|it| it.is_ascii_uppercase()) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}

/// The user and the password of `Authorization: Basic`.
pub(crate) fn basic_credentials(headers: &http::HeaderMap) -> Option<(String, Vec<u8>)> {
    const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_padding_mode(base64::engine::DecodePaddingMode::Indifferent),
    );
    let (scheme, encoded) =
        headers.get(http::header::AUTHORIZATION)?.as_bytes().split_at_checked("basic ".len())?;
    let decoded = ANY_PADDING
        .decode(encoded.trim_ascii())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case(b"basic "))?;
    let colon = memchr::memchr(b':', &decoded).filter(|&at| at > 0)?;
    Some((String::from_utf8_lossy(&decoded[..colon]).into(), decoded[colon + 1..].into()))
}

/// Whether it is one of those that describe the answer to an `auth_request`.
pub(crate) fn is_of_answer(name: &str) -> bool {
    name == "upstream_status"
        || name.starts_with("upstream_http_")
        || name.starts_with("upstream_cookie_")
}

fn named<'a>(pairs: impl Iterator<Item = &'a str>, name: &str) -> String {
    let mut pairs = pairs.filter_map(|pair| pair.trim().split_once('='));
    pairs.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value).into()
}

/// The variable of a name in lower case, and what follows its family's prefix.
pub(super) fn find(name: &str) -> Option<(Getter, &str)> {
    VARIABLES.iter().find_map(|&(known, getter)| {
        let rest = name.strip_prefix(known)?;
        (known.ends_with('_') != rest.is_empty()).then_some((getter, rest))
    })
}

/// Whether a client may have put a key there. Any header may hold one, but for a few that are known.
pub(super) fn may_hold_credential(name: &str) -> bool {
    const PLAIN_HEADERS: &str = "origin host referer user_agent accept content_type content_length \
        upgrade connection x_forwarded_for x_forwarded_proto x_forwarded_host x_real_ip \
        access_control_request_method access_control_request_headers";
    match name.strip_prefix("http_") {
        Some(header) => PLAIN_HEADERS.split(' ').all(|plain| plain != header),
        None => ["arg_", "args", "sent_args", "query_string", "cookie_"]
            .iter()
            .any(|it| name.starts_with(it)),
    }
}
