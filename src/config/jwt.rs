//! `security.jwt`: whose signed tokens name people.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value as Json;
use url::Url;

use super::address::is_loopback;
use super::mapping::{Fields, shown};
use super::node::Node;
use super::reader::Reader;
use super::value::Value;

const DISCOVERY: &str = "/.well-known/openid-configuration";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Jwt {
    pub(crate) issuer: String,
    /// A token must be for one of them.
    pub(crate) audience: Vec<String>,
    pub(crate) keys: KeySource,
    pub(crate) user_claim: String,
    pub(crate) groups_claim: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum KeySource {
    /// The issuer's discovery document, which names their URL.
    Discovery(Url),
    Url(Url),
    File(PathBuf),
}

/// Whoever could change the keys on their way could sign in as anybody.
pub(crate) fn safe_url(text: &str) -> Result<Url, &'static str> {
    let is_local =
        |url: &Url| url.host_str().is_some_and(|it| is_loopback(it.trim_matches(['[', ']'])));
    let url = Url::parse(text).ok();
    url.filter(|url| url.scheme() == "https" || url.scheme() == "http" && is_local(url))
        .ok_or("keys come from an https:// URL, or from http:// on loopback")
}

impl Value for Arc<Jwt> {
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let fields =
            Fields::of(node, &["issuer", "audience", "keys", "user_claim", "groups_claim"], reader);
        let (issuer, audience) =
            (fields.required("issuer", reader), fields.required("audience", reader));
        let (at, issuer) = (&issuer?.origin, String::read(issuer?, reader)?);
        let audience = Some(Vec::<String>::read(audience?, reader)?).filter(|it| !it.is_empty());
        let audience = reader.accept(&node.origin, audience.ok_or("`audience` is empty"))?;
        let keys = match fields.node("keys").map(|it| (it, it.as_text().unwrap_or_default())) {
            None => KeySource::Discovery(
                reader.accept(at, safe_url(&[issuer.trim_end_matches('/'), DISCOVERY].concat()))?,
            ),
            Some((keys, url)) if url.contains("://") => {
                KeySource::Url(reader.accept(&keys.origin, safe_url(url))?)
            }
            Some((keys, _)) => {
                let path = PathBuf::read(keys, reader)?;
                let text = reader.read_file(&path, &keys.origin)?;
                let set =
                    serde_json::from_str::<Json>(&text).ok().filter(|it| it["keys"].is_array());
                reader.accept(&keys.origin, set.ok_or("this file is no JSON Web Key Set"))?;
                KeySource::File(path)
            }
        };
        let mut claim =
            |key, usual: &str| fields.read(key, reader).unwrap_or_else(|| usual.to_owned());
        let (user_claim, groups_claim) =
            (claim("user_claim", "sub"), claim("groups_claim", "groups"));
        Some(Self::new(Jwt { issuer, audience, keys, user_claim, groups_claim }))
    }

    fn show(&self) -> Json {
        let keys = match &self.keys {
            KeySource::Discovery(_) => None,
            KeySource::Url(url) => Some(url.as_str().into()),
            KeySource::File(path) => Some(path.show()),
        };
        shown([
            ("issuer", Some(self.issuer.show())),
            ("audience", Some(self.audience.show())),
            ("keys", keys),
            ("user_claim", Some(self.user_claim.show())),
            ("groups_claim", Some(self.groups_claim.show())),
        ])
    }
}
