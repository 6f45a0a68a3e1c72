//! What a request must get past once its location is found: limits, its address, a password and
//! an outside check; and where it is sent if it does not.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use http::StatusCode;
use serde_json::Value as Json;

use super::{AddressRules, ConnectionLimit, RateLimit};
use crate::config::mapping::{Fields, shown};
use crate::config::node::{Node, NodeKind};
use crate::config::reader::Reader;
use crate::config::switchable::Switched;
use crate::config::value::{Shape, Value};
use crate::config::{Passwords, Satisfy, Template};

/// Of a location. One that is `None` is the enclosing location's, and in the end the site's.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Checks {
    pub(crate) address_rules: Option<AddressRules>,
    auth_basic: Option<Switched<AuthBasic>>,
    auth_request: Option<Switched<AuthRequest>>,
    satisfy: Option<Satisfy>,
    limit_req: Option<Vec<Arc<RateLimit>>>,
    limit_conn: Option<Vec<Arc<ConnectionLimit>>>,
    error_pages: Option<ErrorPages>,
}

/// Those in force at one place.
#[derive(Clone, Copy)]
pub(crate) struct InForce<'a> {
    pub(crate) address_rules: &'a AddressRules,
    pub(crate) auth_basic: Option<&'a Arc<AuthBasic>>,
    pub(crate) auth_request: Option<&'a Arc<AuthRequest>>,
    pub(crate) satisfy: Satisfy,
    pub(crate) limit_req: &'a [Arc<RateLimit>],
    pub(crate) limit_conn: &'a [Arc<ConnectionLimit>],
    pub(crate) error_pages: &'a ErrorPages,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AuthBasic {
    pub(crate) file: PathBuf,
    /// No password is asked for where it comes to `off`.
    pub(crate) realm: Template,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AuthRequest {
    /// On the same site.
    pub(crate) path: String,
    /// Variables to set from the answer.
    pub(crate) set: Vec<(String, Template)>,
    /// The service is sent the request's body.
    pub(crate) body: bool,
}

/// By the status of a refusal.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ErrorPages(BTreeMap<u16, Arc<ErrorPage>>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ErrorPage {
    /// A path, a location's `@name`, or a URL to redirect to.
    pub(crate) to: Template,
    pub(crate) status: PageStatus,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PageStatus {
    OfRefusal,
    OfPage,
    Fixed(StatusCode),
}

impl<'a> InForce<'a> {
    /// What is in force inside a location that has `own`.
    pub(crate) fn with(self, own: &'a Checks) -> Self {
        Self {
            address_rules: own.address_rules.as_ref().unwrap_or(self.address_rules),
            auth_basic: own.auth_basic.as_ref().map_or(self.auth_basic, Switched::get),
            auth_request: own.auth_request.as_ref().map_or(self.auth_request, Switched::get),
            satisfy: own.satisfy.unwrap_or(self.satisfy),
            limit_req: own.limit_req.as_deref().unwrap_or(self.limit_req),
            limit_conn: own.limit_conn.as_deref().unwrap_or(self.limit_conn),
            error_pages: own.error_pages.as_ref().unwrap_or(self.error_pages),
        }
    }

    pub(crate) fn asks_who(self) -> bool {
        self.auth_basic.is_some() || self.auth_request.is_some()
    }

    pub(crate) fn has_limits(self) -> bool {
        !self.limit_req.is_empty() || !self.limit_conn.is_empty()
    }
}

impl Checks {
    pub(super) const KEYS: [&str; 7] = [
        "address_rules",
        "auth_basic",
        "auth_request",
        "satisfy",
        "limit_req",
        "limit_conn",
        "error_pages",
    ];

    /// Whether a key is of a check that refuses requests. An error page only answers for a refusal,
    /// which stands without it.
    pub(in crate::config) fn keeps_out(key: &str) -> bool {
        Self::KEYS.contains(&key) && key != "error_pages"
    }

    pub(super) fn of(fields: &Fields<'_>, reader: &mut Reader) -> Self {
        let address_rules = match fields.node("address_rules") {
            Some(blank) if blank.is_null() => {
                reader.notice_blank("address_rules", &blank.origin, "no address gets in");
                Some(AddressRules::deny_all())
            }
            _ => fields.read("address_rules", reader),
        };
        Self {
            address_rules,
            auth_basic: fields.read("auth_basic", reader),
            auth_request: fields.read("auth_request", reader),
            satisfy: fields.read("satisfy", reader),
            limit_req: fields.read_unless_blank("limit_req", reader),
            limit_conn: fields.read_unless_blank("limit_conn", reader),
            error_pages: fields.read_unless_blank("error_pages", reader),
        }
    }

    pub(super) fn fields(&self) -> [(&'static str, Option<Json>); 7] {
        [
            ("address_rules", self.address_rules.as_ref().map(Value::show)),
            ("auth_basic", self.auth_basic.as_ref().map(Value::show)),
            ("auth_request", self.auth_request.as_ref().map(Value::show)),
            ("satisfy", self.satisfy.as_ref().map(Value::show)),
            ("limit_req", self.limit_req.as_ref().map(Value::show)),
            ("limit_conn", self.limit_conn.as_ref().map(Value::show)),
            ("error_pages", self.error_pages.as_ref().map(Value::show)),
        ]
    }
}

/// A list stands for `address_rules` alone.
impl Value for Checks {
    const HINT: &'static str = "YAML";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(match node.kind {
            NodeKind::Map(_) => Self::of(&Fields::of(node, &Self::KEYS, reader), reader),
            _ => Self { address_rules: Some(AddressRules::read(node, reader)?), ..Self::default() },
        })
    }

    fn show(&self) -> Json {
        match self.fields() {
            [(_, Some(rules)), rest @ ..] if rest.iter().all(|(_, it)| it.is_none()) => rules,
            fields => shown(fields),
        }
    }
}

impl Value for AuthBasic {
    const HINT: &'static str = "FILE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (file, fields) = Fields::led_by("file", node, &["realm"], reader)?;
        let path = PathBuf::read(file, reader)?;
        let (passwords, unusable) = Passwords::parse(&reader.read_file(&path, &file.origin)?);
        for line in unusable {
            let message = format!(
                "{}:{line} has no hash that dio knows, so it lets nobody in",
                path.display()
            );
            reader.notice(&file.origin, message);
        }
        if passwords.is_empty() {
            reader
                .notice(&file.origin, format!("{} has no user, so nobody gets in", path.display()));
        }
        let usual = Node::text(&node.origin, "Restricted");
        let realm = Template::read_header_value(fields.node("realm").unwrap_or(&usual), reader)?;
        Some(Self { file: path, realm })
    }

    fn show(&self) -> Json {
        shown([("file", Some(self.file.show())), ("realm", Some(self.realm.show()))])
    }
}

impl Value for AuthRequest {
    const HINT: &'static str = "PATH";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (path, fields) = Fields::led_by("path", node, &["set", "body"], reader)?;
        let text =
            Some(path.scalar(reader)?).filter(|it| it.starts_with('/') && !it.contains(['?', '$']));
        let text = reader.accept(
            &path.origin,
            text.ok_or("expected the plain path of a location, such as /_auth"),
        )?;
        let entries = fields.node("set").map_or(&[][..], |set| set.entries(reader));
        let set = entries.iter().filter_map(|entry| {
            let name = Template::define(&entry.key, &entry.origin, reader)?;
            Some((name, Template::read_in_rule(&entry.value, false, reader)?))
        });
        Some(Self {
            path: text.into(),
            set: set.collect(),
            body: fields.read("body", reader).unwrap_or(false),
        })
    }

    fn show(&self) -> Json {
        let set = self.set.iter().map(|(name, value)| (name, value.show()));
        shown([
            ("path", Some(self.path.show())),
            ("set", (!self.set.is_empty()).then(|| set.collect())),
            ("body", self.body.then_some(true.into())),
        ])
    }
}

impl ErrorPages {
    pub(crate) fn get(&self, status: u16) -> Option<&Arc<ErrorPage>> {
        self.0.get(&status)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn status(text: &str) -> Option<StatusCode> {
    text.parse().ok().filter(|it: &StatusCode| !it.is_informational())
}

impl Value for ErrorPage {
    const HINT: &'static str = "PATH";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (to, fields) = Fields::led_by("to", node, &["status"], reader)?;
        let status = match fields.node("status").map(|it| (it, it.as_text().unwrap_or_default())) {
            None => PageStatus::OfRefusal,
            Some((_, "page")) => PageStatus::OfPage,
            Some((node, text)) => {
                let status = status(text).ok_or("expected a status, or `page` for the page's own");
                PageStatus::Fixed(reader.accept(&node.origin, status)?)
            }
        };
        Some(Self { to: Template::read_header_value(to, reader)?, status })
    }

    fn show(&self) -> Json {
        let status = match self.status {
            PageStatus::OfRefusal => return self.to.show(),
            PageStatus::OfPage => "page".into(),
            PageStatus::Fixed(status) => status.as_u16().into(),
        };
        shown([("to", Some(self.to.show())), ("status", Some(status))])
    }
}

impl Value for ErrorPages {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "STATUS=PATH";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let pages = node.entries(reader).iter().filter_map(|entry| {
            let refusal = status(&entry.key).map(|it| it.as_u16()).filter(|&it| it >= 400);
            let refusal =
                reader.accept(&entry.origin, refusal.ok_or("expected a status from 400 on"))?;
            Some((refusal, Arc::new(ErrorPage::read(&entry.value, reader)?)))
        });
        Some(Self(pages.collect()))
    }

    fn show(&self) -> Json {
        self.0.iter().map(|(status, page)| (status.to_string(), page.show())).collect()
    }
}
