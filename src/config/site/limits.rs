//! `limit_req` and `limit_conn`: how often, and how many at once, for each value of a key.

use std::sync::Arc;

use http::StatusCode;
use serde_json::Value as Json;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::Template;
use crate::config::mapping::{Fields, shown};
use crate::config::node::Node;
use crate::config::reader::Reader;
use crate::config::value::{Value, parsed};

const KEYS: [&str; 3] = ["key", "zone", "status"];

/// What both kinds of limit have.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Zone {
    /// Limits with the same count together.
    pub(crate) id: u64,
    name: Option<String>,
    /// A request for which it is empty is not counted.
    pub(crate) key: Template,
    pub(crate) status: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RateLimit {
    pub(crate) zone: Zone,
    pub(crate) rate: Rate,
    /// The requests beyond the rate that are let in.
    pub(crate) burst: u32,
    /// Those of them that do not wait for their turn.
    pub(crate) at_once: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ConnectionLimit {
    pub(crate) zone: Zone,
    pub(crate) most: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rate {
    requests: u32,
    is_per_minute: bool,
}

impl Rate {
    pub(crate) fn per_second(self) -> f64 {
        f64::from(self.requests) / if self.is_per_minute { 60.0 } else { 1.0 }
    }
}

impl Value for Rate {
    const HINT: &'static str = "RATE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, |text| {
            let (count, unit) = text.split_once('/').unwrap_or((text, ""));
            let requests = count.trim().trim_end_matches('r').parse().ok().filter(|&it| it > 0);
            match (requests, unit.trim()) {
                (Some(requests), "s" | "sec" | "second") => {
                    Ok(Self { requests, is_per_minute: false })
                }
                (Some(requests), "m" | "min" | "minute") => {
                    Ok(Self { requests, is_per_minute: true })
                }
                _ => Err("expected a rate such as 5/s or 20/m"),
            }
        })
    }

    fn show(&self) -> Json {
        format!("{}/{}", self.requests, if self.is_per_minute { "m" } else { "s" }).into()
    }
}

impl Zone {
    /// With no name, limits count together if they have the same key and `amount`.
    fn of(node: &Node, fields: &Fields<'_>, amount: &Json, reader: &mut Reader) -> Option<Self> {
        let usual = Node::text(&node.origin, "$remote_addr");
        let key = Template::read_in_rule(fields.node("key").unwrap_or(&usual), false, reader)?;
        let (name, status) =
            (fields.read::<String>("zone", reader), fields.read("status", reader).unwrap_or(429));
        if !StatusCode::from_u16(status)
            .is_ok_and(|it| it.is_client_error() || it.is_server_error())
        {
            reader.error(&node.origin, "a limit's `status` is from 400 to 599");
        }
        let id =
            xxh3_64(name.clone().unwrap_or_else(|| format!("{} {amount}", key.show())).as_bytes());
        Some(Self { id, name, key, status })
    }

    fn fields(&self) -> [(&'static str, Option<Json>); 3] {
        [
            ("key", Some(self.key.show())),
            ("zone", self.name.as_ref().map(Value::show)),
            ("status", (self.status != 429).then(|| self.status.into())),
        ]
    }
}

impl Value for Arc<RateLimit> {
    const HINT: &'static str = "RATE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (rate, fields) =
            Fields::led_by("rate", node, &[&KEYS[..], &["burst", "at_once"]].concat(), reader)?;
        let rate = Rate::read(rate, reader)?;
        // With none, two requests that come together would be too many at any rate.
        let burst = fields.read("burst", reader).unwrap_or(rate.requests - 1);
        let at_once = fields.read("at_once", reader).unwrap_or(burst).min(burst);
        Some(Self::new(RateLimit {
            zone: Zone::of(node, &fields, &rate.show(), reader)?,
            rate,
            burst,
            at_once,
        }))
    }

    fn show(&self) -> Json {
        let own = [
            ("rate", Some(self.rate.show())),
            ("burst", Some(self.burst.into())),
            ("at_once", (self.at_once != self.burst).then(|| self.at_once.into())),
        ];
        shown(own.into_iter().chain(self.zone.fields()))
    }
}

impl Value for Arc<ConnectionLimit> {
    const HINT: &'static str = "N";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (most, fields) = Fields::led_by("most", node, &KEYS, reader)?;
        let count = Some(u32::read(most, reader)?).filter(|&it| it > 0);
        let most = reader.accept(&most.origin, count.ok_or("`most` is at least 1"))?;
        Some(Self::new(ConnectionLimit {
            zone: Zone::of(node, &fields, &most.into(), reader)?,
            most,
        }))
    }

    fn show(&self) -> Json {
        shown([("most", Some(self.most.into()))].into_iter().chain(self.zone.fields()))
    }
}
