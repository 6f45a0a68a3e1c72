//! Turns a backend's redirect to itself into one to the gateway, as nginx's `proxy_redirect` does.

use http::header::{HeaderName, HeaderValue, REFRESH};

use crate::api::encode_path;
use crate::config::{Address, ApiRoot};

/// How the start of the client's path was replaced on the way, as by `/backends/ID` or a location.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Prefixes {
    client: String,
    backend: String,
}

impl Prefixes {
    /// Both paths are normalised.
    pub(super) fn between(mut client: &str, mut backend: &str) -> Self {
        if client == backend {
            return Self::default();
        }
        while let (Some((client_start, ours)), Some((backend_start, theirs))) =
            (client.rsplit_once('/'), backend.rsplit_once('/'))
            && ours == theirs
        {
            (client, backend) = (client_start, backend_start);
        }
        let prefix = |path: &str| encode_path(path.trim_end_matches('/')).into();
        Self { client: prefix(client), backend: prefix(backend) }
    }

    /// The value of `Location` or `Refresh` for the client, if it must change.
    pub(super) fn for_client(
        &self,
        name: &HeaderName,
        value: &HeaderValue,
        backend: &Address,
    ) -> Option<String> {
        let text = str::from_utf8(value.as_bytes()).ok()?;
        if name == REFRESH { self.refresh(text, backend) } else { self.location(text, backend) }
    }

    /// The value of `Location` for the client. `None` if it does not lead to this backend.
    fn location(&self, url: &str, backend: &Address) -> Option<String> {
        let rest = ["http://", "https://"].iter().find_map(|scheme| after(url, scheme))?;
        let rest = under(after(rest, &backend.authority())?, &backend.base_path)?;
        let is_in_api = backend.api_root == ApiRoot::AtBase && rest.starts_with('/');
        let rest = &*[if is_in_api { "/v1" } else { "" }, rest].concat();
        let (prefix, rest) = under(rest, &self.backend).map_or(("", rest), |it| (&self.client, it));
        let path = [prefix, rest].concat();
        Some(match path.as_bytes() {
            // A browser would take what follows for a host.
            [b'/', b'/' | b'\\' | b'\t', ..] => format!("/.{path}"),
            [b'/', ..] => path,
            _ => format!("/{path}"),
        })
    }

    /// The same for `Refresh`, whose form is `5; url=URL`.
    fn refresh(&self, value: &str, backend: &Address) -> Option<String> {
        let (start, url) = value.split_at(value.to_ascii_lowercase().find("url=")? + "url=".len());
        Some(format!("{start}{}", self.location(url, backend)?))
    }
}

fn after<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    let (found, rest) = text.split_at_checked(start.len())?;
    found.eq_ignore_ascii_case(start).then_some(rest)
}

/// What follows `prefix`, if that is made of whole segments.
fn under<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_backend_is_rewritten() {
        let (plain, based) = ("http://gpu:80", "http://gpu:81/base");
        for (backend, asked, sent, url, expected) in [
            (plain, "/a", "/a", "http://GPU/a/?b#c", Some("/a/?b#c")),
            (plain, "/a", "/a", "https://gpu?b", Some("/?b")),
            (plain, "/a", "/a", "http://gpu//other.example", Some("/.//other.example")),
            (plain, "/a", "/a", "http://gpu:8000/a", None),
            (plain, "/a", "/a", "http://gpu.example/a", None),
            (plain, "/a", "/a", "/b", None),
            (plain, "/backends/b0/docs", "/docs", "http://gpu/docs/", Some("/backends/b0/docs/")),
            (plain, "/backends/b0", "/", "http://gpu/ui", Some("/backends/b0/ui")),
            (plain, "/my llm/a", "/v1/a", "http://gpu/v1/b", Some("/my%20llm/b")),
            (plain, "/llm/a", "/v1/a", "http://gpu/v10", Some("/v10")),
            (based, "/a", "/a", "http://gpu:81/base/b", Some("/b")),
            (based, "/a", "/a", "http://gpu:81/basement", None),
            ("http://api/v4", "/v1/a", "/v1/a", "http://api/v4/b?c", Some("/v1/b?c")),
            ("http://api/v4", "/llm/a", "/v1/a", "http://api/v4/b", Some("/llm/b")),
        ] {
            let (prefixes, backend) =
                (Prefixes::between(asked, sent), Address::parse(backend).unwrap());
            assert_eq!(prefixes.location(url, &backend).as_deref(), expected, "{url}");
            let refresh = prefixes.refresh(&format!("5; URL={url}"), &backend);
            assert_eq!(refresh, expected.map(|path| format!("5; URL={path}")));
        }
    }
}
