//! Guards that were left without a value, as when every entry is commented out or a template had
//! nothing to put there. Taken as unset they would let everyone in, so they are read as shut.

use super::draft::Draft;
use super::node::{Entry, Kind, Node};
use super::reader::{Origin, Reader};
use super::{AddressRules, Locations, Secret, Settings};

/// Call it once every source is read, since any of them may give the value.
pub(super) fn shut(Draft { settings, reader, blanks, .. }: &mut Draft) {
    for entry in blanks {
        if let Some(effect) = shut_one(entry, settings, reader) {
            notice(&entry.key, &entry.origin, effect, reader);
        }
    }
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
        "security.address_rules" if settings.address_rules == AddressRules::default() => {
            settings.address_rules = AddressRules::deny_all();
            Some("no address gets in")
        }
        "server.locations" if settings.locations.is_empty() => {
            settings.locations = Locations::serve_nothing();
            Some("no path is served")
        }
        // Nothing says what these would have refused.
        "server.rules" if settings.rules.is_empty() => Some("no rule applies"),
        "server.prompt_chars_cap" if settings.prompt_chars_cap == 0 => Some("there is no limit"),
        _ => None,
    }
}

fn is_written_null(value: &Node) -> bool {
    matches!(value.kind, Kind::Null)
}

pub(super) fn notice(key: &str, origin: &Origin, effect: &str, reader: &mut Reader) {
    reader.notice(
        origin,
        format!("`{key}` is empty, so {effect}; give it a value, or delete the line"),
    );
}
