//! Who is kept out, in enough detail to tell whether a change lets strangers in.
//!
//! A file that lost its end, as on a full disk, is often still valid. So a running gateway takes no
//! settings that guard less than its own, unless they say `allow_anonymous`.

use serde::{Deserialize, Serialize};

use super::Location;
use crate::config::Settings;

/// What a request must get past, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Barrier {
    Nothing,
    Address,
    Key,
    NotServed,
}

/// It holds no key, so an upgrade can hand it to the new process.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Guards {
    has_client_key: bool,
    has_admin_key: bool,
    places: Vec<Place>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Place {
    /// A location's path, or its regular expression.
    pattern: String,
    is_regex: bool,
    barrier: Barrier,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}; is the file whole? If that is meant, set `security.allow_anonymous`")]
pub(crate) struct LostGuard(String);

impl Settings {
    pub(crate) fn guards(&self) -> Guards {
        let mut places: Vec<_> = (self.locations.chains().iter())
            .filter_map(|chain| {
                let location = chain.last()?;
                let is_regex = location.expression().is_some();
                Some(Place {
                    pattern: location.text().into(),
                    is_regex,
                    barrier: self.barrier(chain),
                })
            })
            .collect();
        if places.is_empty() {
            places.push(Place { pattern: "/".into(), is_regex: false, barrier: self.barrier(&[]) });
        }
        Guards {
            has_client_key: !self.clients.is_empty()
                || self.client_keys.iter().any(|key| !key.is_blank()),
            has_admin_key: self.admin_key.as_ref().is_some_and(|key| !key.is_blank()),
            places,
        }
    }

    /// Whether these settings may replace those of a running gateway, which had the `old` guards.
    pub(crate) fn check_keeps(&self, old: &Guards) -> Result<(), LostGuard> {
        if self.allow_anonymous {
            return Ok(());
        }
        let new = self.guards();
        let lost = |what: String| Err(LostGuard(what));
        // A rule may take over from the keys, but a blank list of them may not.
        let weakest =
            new.places.iter().map(|place| place.barrier).min().unwrap_or(Barrier::Nothing);
        if old.has_client_key
            && !new.has_client_key
            && (self.asks_for_keys() || weakest < Barrier::Key)
        {
            return lost("no client and no client key would be left".into());
        }
        for place in old.places.iter().filter(|place| place.barrier != Barrier::NotServed) {
            let barrier = if place.is_regex {
                let same = new.places.iter().find(|it| it.is_regex && it.pattern == place.pattern);
                same.map_or(weakest, |it| it.barrier)
            } else {
                self.barrier(&self.locations.find(&place.pattern).chain)
            };
            if barrier < place.barrier {
                let check = if place.barrier == Barrier::Key { "a key" } else { "an address" };
                return lost(format!("`{}` would lose its check of {check}", place.pattern));
            }
        }
        if old.has_admin_key && !new.has_admin_key {
            return lost("no `admin_key` would be left".into());
        }
        Ok(())
    }

    /// `chain` is a location with those around it, from the outermost.
    fn barrier(&self, chain: &[&Location]) -> Barrier {
        let own_rules = chain.last().into_iter().flat_map(|location| &location.rules);
        let addresses = chain.iter().rev().find_map(|location| location.address_rules.as_ref());
        if !chain.last().map_or(self.locations.is_empty(), |location| location.serve) {
            Barrier::NotServed
        // A lookup whose last key was revoked still refuses everyone, so no key need be in it.
        } else if self.asks_for_keys()
            || self.rules.iter().chain(own_rules).any(|rule| rule.checks_key(true))
        {
            Barrier::Key
        } else if addresses.unwrap_or(&self.address_rules).denies_strangers() {
            Barrier::Address
        } else {
            Barrier::Nothing
        }
    }
}
