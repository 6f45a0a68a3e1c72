//! Why one value cannot be used. No message repeats more of a value than [`quote`] shows, since the
//! rest may be a key.

use serde_json::Value as Json;

use super::reader::{not_a_choice, quote};

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BadValue {
    #[error("the value is empty")]
    Empty,
    #[error("it holds a control character")]
    Control,
    #[error("{} is neither true nor false", quote(.0))]
    NotBool(String),
    #[error("{} is not a number", quote(.0))]
    NotNumber(String),
    #[error("{} has a comma; write numbers as 5000 or 0.5", quote(.0))]
    Comma(String),
    #[error("{} is not a whole number from 0 to {most}", quote(text))]
    NotWhole { text: String, most: u64 },
    #[error("{} is not a time from 0 to 30 days, such as 250ms or 5s", quote(.0))]
    NotTime(String),
    #[error("{} is not a part from 0% to 100%, such as 5%", quote(.0))]
    NotPart(String),
    #[error("{} is not an amount of memory with its unit, such as 24GiB", quote(.0))]
    NotMemory(String),
    #[error("{value} is not between {least} and {most}")]
    OutOfRange { value: Box<Json>, least: Box<Json>, most: Box<Json> },
    #[error("must be at least {ms}ms")]
    TooShort { ms: u64 },
    #[error("{} is not an IP address or a host name; the port is set apart", quote(.0))]
    NotHost(String),
    #[error("{} is not a header name", quote(.0))]
    NotHeaderName(String),
    #[error("{} is not a path such as /health", quote(.0))]
    NotPath(String),
    #[error("{0:?} is neither a GPU's index nor a UUID that starts with GPU-")]
    NotGpu(String),
    #[error("{}", not_a_choice(.0, .1))]
    NotChoice(String, &'static [&'static str]),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BadAddress {
    #[error("the URL must start with http://, https:// or unix:")]
    Scheme,
    #[error("the URL lacks the colon of `://`")]
    SchemeWithoutColon,
    #[error("the URL cannot hold a user or a password; set `api_key` instead")]
    Credentials,
    #[error("the URL cannot hold a space, `\\`, `?` or `#`")]
    Character,
    #[error("the URL cannot have a `?` or a `#`")]
    Query,
    #[error("expected a host and a port, as in http://127.0.0.1:8000")]
    Incomplete,
    #[error("an IPv6 address needs brackets, as in http://[::1]:8000")]
    BareIpv6,
    #[error("not a URL: {0}")]
    Url(url::ParseError),
    #[error("the URL's host is not a name or an IP address")]
    Host,
    #[error("a backend's port cannot be 0")]
    PortZero,
    #[error(transparent)]
    Path(BadValue),
    #[error("a socket's path is 1 to {longest} printable bytes")]
    SocketPath { longest: usize },
    #[error("a listening socket needs an absolute path")]
    RelativeSocket,
    #[error("a unix socket cannot speak TLS")]
    SocketWithTls,
    #[error("expected HOST:PORT, [IPV6]:PORT or unix:PATH")]
    NotListener,
}
