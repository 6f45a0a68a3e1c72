//! Guards that were left without a value, as when every entry is commented out or a template had
//! nothing to put there. Taken as unset they would let everyone in, so they are read as shut. Where
//! nothing can stand in (a password, an outside check, `verify_client`, `jwt`), that is an error.
//!
//! A client's and a backend's keys follow the same rule where they are read: an empty limit or
//! `models` leaves a client no model, an empty `priority` is `batch`, and an empty `paid` is paid.

use std::sync::Arc;

use super::node::{Entry, Node, NodeKind};
use super::reader::Reader;
use super::{AddressRules, Locations, Secret, Settings};

/// Returns whether the key guards anything.
pub(super) fn shut(entry: &Entry, settings: &mut Settings, reader: &mut Reader) -> bool {
    let effect = shut_one(entry, settings, reader);
    effect.inspect(|effect| reader.notice_blank(&entry.key, &entry.origin, effect)).is_some()
}

/// `clients` is not among them: the example file has it with every entry commented out.
fn shut_one(entry: &Entry, settings: &mut Settings, reader: &mut Reader) -> Option<&'static str> {
    let Entry { key, origin, value } = entry;
    match key.as_str() {
        "security.client_keys" if !settings.asks_for_keys() && !settings.allow_anonymous => {
            settings.client_keys.extend(Secret::for_blank(origin, reader));
            Some("nobody gets in")
        }
        // `dio config` prints `null` for a key that is not set.
        "security.admin_key" if settings.admin_key.is_none() && !is_written_null(value) => {
            settings.admin_key = Secret::for_blank(origin, reader);
            Some("the dashboard and the debug routes are shut")
        }
        "security.address_rules" if settings.site.address_rules == AddressRules::default() => {
            Arc::make_mut(&mut settings.site).address_rules = AddressRules::deny_all();
            Some("no address gets in")
        }
        "server.locations" if settings.site.locations.is_empty() => {
            Arc::make_mut(&mut settings.site).locations = Locations::serve_nothing();
            Some("no path is served")
        }
        "security.auth_basic" | "security.auth_request" | "security.verify_client" => {
            reader.accept(origin, Err(format!("`{key}` is empty; give it a value, or write `off`")))
        }
        "security.jwt" if !is_written_null(value) => reader
            .accept(origin, Err("`security.jwt` is empty; give it a value, or delete the line")),
        "sites" => reader.accept(origin, Err("`sites` is empty; list some, or delete the line")),
        // Nothing says what these would have refused.
        "server.rules" if settings.site.rules.is_empty() => Some("no rule applies"),
        "security.limit_req" if settings.site.limit_req.is_empty() => Some("there is no limit"),
        "security.limit_conn" if settings.site.limit_conn.is_empty() => Some("there is no limit"),
        "server.prompt_chars_cap" if settings.prompt_chars_cap == 0 => Some("there is no limit"),
        _ => None,
    }
}

fn is_written_null(value: &Node) -> bool {
    matches!(value.kind, NodeKind::Null)
}
