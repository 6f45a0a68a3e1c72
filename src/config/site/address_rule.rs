//! `allow` and `deny`: which client addresses may ask.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value as Json;

use crate::config::node::Node;
use crate::config::reader::Reader;
use crate::config::value::{Shape, Value};

/// A set of addresses that requests come from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Addresses {
    All,
    UnixSocket,
    Network(IpNet),
}

impl Addresses {
    pub(super) fn parse(text: &str) -> Option<Self> {
        Some(match text {
            "all" => Self::All,
            "unix:" => Self::UnixSocket,
            _ => Self::Network(text.parse::<IpAddr>().map(IpNet::from).or(text.parse()).ok()?),
        })
    }

    /// `None` is a client on a unix socket.
    pub(crate) fn include(&self, client: Option<IpAddr>) -> bool {
        match (self, client) {
            (Self::All, _) | (Self::UnixSocket, None) => true,
            (Self::Network(network), Some(ip)) => network.contains(&ip.to_canonical()),
            _ => false,
        }
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::UnixSocket => f.write_str("unix:"),
            Self::Network(network) => network.fmt(f),
        }
    }
}

impl Value for Addresses {
    const HINT: &'static str = "NETWORK";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let addresses = Self::parse(node.scalar(reader)?);
        reader.accept(&node.origin, addresses.ok_or("expected an address, a network or `unix:`"))
    }

    fn show(&self) -> Json {
        self.to_string().into()
    }
}

#[derive(Clone, Debug, PartialEq)]
struct AddressRule {
    allows: bool,
    clients: Addresses,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct AddressRules(Vec<AddressRule>);

impl AddressRules {
    pub(in crate::config) fn deny_all() -> Self {
        Self(vec![AddressRule { allows: false, clients: Addresses::All }])
    }

    /// The first rule that covers the client decides. `None` if none does.
    pub(crate) fn judge(&self, client: Option<IpAddr>) -> Option<bool> {
        self.0.iter().find(|rule| rule.clients.include(client)).map(|rule| rule.allows)
    }

    /// Whether it lets in only those whom it lists, rather than barring a few.
    pub(in crate::config) fn denies_strangers(&self) -> bool {
        self.for_everyone() == Some(false)
    }

    pub(in crate::config) fn allows_everyone(&self) -> bool {
        self.for_everyone() == Some(true)
    }

    fn for_everyone(&self) -> Option<bool> {
        let is_everyone = |rule: &&AddressRule| match rule.clients {
            Addresses::All => true,
            Addresses::Network(network) => network.prefix_len() == 0,
            Addresses::UnixSocket => false,
        };
        self.0.iter().find(is_everyone).map(|rule| rule.allows)
    }

    pub(in crate::config) fn allows_any(&self) -> bool {
        self.0.iter().any(|rule| rule.allows)
    }

    pub(in crate::config) fn denies_any(&self) -> bool {
        self.0.iter().any(|rule| !rule.allows)
    }
}

impl Value for AddressRule {
    const HINT: &'static str = "RULE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let rule =
            node.scalar(reader)?.split_once(char::is_whitespace).and_then(|(verb, clients)| {
                let allows = ["allow", "deny"].contains(&verb).then_some(verb == "allow")?;
                Some(Self { allows, clients: Addresses::parse(clients.trim())? })
            });
        let expected = "expected `allow` or `deny`, then an address, a network, `unix:` or `all`";
        reader.accept(&node.origin, rule.ok_or(expected))
    }

    fn show(&self) -> Json {
        format!("{} {}", if self.allows { "allow" } else { "deny" }, self.clients).into()
    }
}

impl Value for AddressRules {
    const SHAPE: Shape = Shape::List;
    const HINT: &'static str = AddressRule::HINT;

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Vec::read(node, reader).map(Self)
    }

    fn show(&self) -> Json {
        self.0.show()
    }
}
