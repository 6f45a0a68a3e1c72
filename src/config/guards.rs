//! Who is kept out, in enough detail to tell whether a change lets strangers in.
//!
//! A file that lost its end, as on a full disk, is often still valid. So a running gateway takes no
//! settings that guard less than its own, unless they say `allow_anonymous`.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{InForce, Location, PoolKind, Satisfy, Settings, Site, Template, UpstreamId};

/// What a request must get past, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Barrier {
    Nothing,
    Address,
    /// Or a password, a certificate or an outside check.
    Key,
    NotServed,
}

/// It holds no key, so an upgrade can hand it to the new process.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Guards {
    has_client_key: bool,
    has_admin_key: bool,
    places: Vec<GuardedPath>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct GuardedPath {
    /// A location's path, or its regular expression.
    pattern: String,
    is_regex: bool,
    barrier: Barrier,
    /// Its site's first name and listener, where there are several.
    #[serde(default)]
    site: Option<String>,
    /// The pool that it names.
    #[serde(default)]
    pool: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}; is the file whole? If that is meant, set `security.allow_anonymous`")]
pub(crate) struct LostGuard(String);

impl Settings {
    pub(crate) fn guards(&self) -> Guards {
        Guards {
            has_client_key: !self.clients.is_empty()
                || self.client_keys.iter().any(|key| !key.is_blank()),
            has_admin_key: self.admin_key.as_ref().is_some_and(|key| !key.is_blank()),
            places: self.sites.all().iter().flat_map(|site| self.guarded_paths(site)).collect(),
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
        if old.has_client_key
            && !new.has_client_key
            && (self.asks_for_keys() || weakest(&new.places) < Barrier::Key)
        {
            return lost("no client and no client key would be left".into());
        }
        let all = self.sites.all();
        let by_title: HashMap<_, _> = all.iter().map(|it| (self.title_of(it), it)).collect();
        let is_guarded = |it: &&GuardedPath| matches!(it.barrier, Barrier::Address | Barrier::Key);
        for path in old.places.iter().filter(is_guarded) {
            // A path whose site is gone may now be on any other that reaches its pool.
            let same = path.site.as_ref().and_then(|title| by_title.get(title));
            let sites = same.map_or(all, |site| std::slice::from_ref(*site));
            if sites.iter().any(|site| self.opens(site, path)) {
                let check =
                    if path.barrier == Barrier::Key { "a key or a sign-in" } else { "an address" };
                let of = path.site.as_ref().map(|it| format!(" of {it}")).unwrap_or_default();
                return lost(format!("`{}`{of} would lose its check of {check}", path.pattern));
            }
        }
        if old.has_admin_key && !new.has_admin_key {
            return lost("no `admin_key` would be left".into());
        }
        Ok(())
    }

    /// What a site is known by from one reload to the next.
    pub(crate) fn title_of(&self, site: &Site) -> String {
        let name = site.names.first().map_or("the site", |name| name.as_str());
        let listeners = self.listeners_of(site);
        format!("{name} on {}", listeners.first().map_or("", |listener| &listener.address))
    }

    /// Whether the site guards the path less than it was guarded.
    fn opens(&self, site: &Site, old: &GuardedPath) -> bool {
        let candidates = match old.is_regex {
            true => {
                let mut all = self.guarded_paths(site);
                let is_same = |it: &GuardedPath| it.is_regex && it.pattern == old.pattern;
                if all.iter().any(is_same) {
                    all.retain(is_same);
                }
                all
            }
            false => vec![self.guarded_path(site, &site.locations.find(&old.pattern).chain)],
        };
        let is_elsewhere = |new: &GuardedPath| {
            old.pool
                .as_ref()
                .zip(new.pool.as_ref())
                .is_some_and(|(a, b)| !a.eq_ignore_ascii_case(b))
        };
        candidates.iter().any(|new| new.barrier < old.barrier && !is_elsewhere(new))
    }

    fn guarded_paths(&self, site: &Site) -> Vec<GuardedPath> {
        site.chains().iter().map(|chain| self.guarded_path(site, chain)).collect()
    }

    /// `chain` is a location with those around it, from the outermost.
    fn guarded_path(&self, site: &Site, chain: &[&Location]) -> GuardedPath {
        let pool = site.pool_at(chain).and_then(|pool| Template::as_text(&pool.0));
        let is_plain = pool
            .is_some_and(|it| self.of_pool(UpstreamId::of(it)).upstream.kind == PoolKind::Plain);
        GuardedPath {
            pattern: chain.last().map_or("/", |location| location.text()).into(),
            is_regex: chain.last().is_some_and(|location| location.expression().is_some()),
            barrier: barrier(site, chain, self.asks_for_keys() && !is_plain),
            site: self.sites.are_listed.then(|| self.title_of(site)),
            pool: pool.map(Into::into),
        }
    }
}

fn weakest(paths: &[GuardedPath]) -> Barrier {
    paths.iter().map(|path| path.barrier).min().unwrap_or(Barrier::Nothing)
}

fn barrier(site: &Site, chain: &[&Location], asks_for_keys: bool) -> Barrier {
    let own_rules = chain.last().into_iter().flat_map(|location| &location.rules);
    let checks @ InForce { address_rules, satisfy, .. } = site.checks_at(chain);
    let (is_by_address, is_either) = (address_rules.denies_strangers(), satisfy == Satisfy::Any);
    if !site.serves(chain) {
        Barrier::NotServed
    // A lookup whose last key was revoked still refuses everyone, so no key need be in it.
    } else if asks_for_keys
        || site.needs_certificate()
        || site.rules.iter().chain(own_rules).any(|rule| rule.checks_key(true))
        || (checks.asks_who() && !(is_either && address_rules.allows_any()))
    {
        Barrier::Key
    } else if is_by_address || (checks.asks_who() && !address_rules.allows_everyone()) {
        Barrier::Address
    } else {
        Barrier::Nothing
    }
}
