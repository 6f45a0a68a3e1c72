//! Gathers what is wrong from every part of the gateway.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Gateway;
use crate::config::{Alias, Settings, untagged};
use crate::engines::Nature;
use crate::fleet::GpuReading;
use crate::journal::{Trouble, TroubleKind};
use crate::model::{Instant, Millis};
use crate::routing::BackendView;

/// The states in which a backend is meant to get nothing, or soon gets requests again.
const HARMLESS: [&str; 10] = [
    "up", "full", "starting", "drained", "disabled", "asleep", "stopped", "waking", "draining",
    "stopping",
];
const LOST_LINES_COUNT_FOR: Millis = Millis::seconds(60.0);

/// What a part has found wrong, until it says otherwise.
#[derive(Default)]
pub(crate) struct Complaints {
    standing: Mutex<BTreeMap<(TroubleKind, String), String>>,
    /// The access log's count of lost lines, and when it last rose.
    lost_lines: Mutex<(u64, Option<Instant>)>,
}

impl Complaints {
    pub(crate) fn set(&self, kind: TroubleKind, subject: &str, text: Option<String>) {
        let (mut all, key) = (self.standing.lock(), (kind, subject.to_owned()));
        match text {
            Some(text) => drop(all.insert(key, text)),
            None => drop(all.remove(&key)),
        }
    }
}

impl Gateway {
    /// Counts a reload or an upgrade. A failure is trouble until one of them succeeds.
    pub(crate) fn note_change(&self, kind: &'static str, failure: Option<String>) {
        self.telemetry.change(kind, failure.is_none());
        let text = failure
            .map(|why| format!("the last {kind} failed, so the gateway runs as before: {why}"));
        self.complaints.set(TroubleKind::Change, "", text);
    }

    /// The worst first.
    pub(crate) fn troubles(&self, backends: &[BackendView]) -> Vec<Trouble> {
        self.troubles_with(backends, &self.alias_problems(&self.settings()))
    }

    /// The same, for a caller that has the aliases' problems already.
    pub(crate) fn troubles_with(
        &self,
        backends: &[BackendView],
        alias_problems: &[String],
    ) -> Vec<Trouble> {
        let (settings, mut all) =
            (self.settings(), self.journal.troubles_of_requests(self.unix_now()));
        all.extend(Trouble::of_open(self.watched.glances().iter().map(|(open, _)| open)));
        all.extend(self.unserved(&settings, backends));
        all.extend(backends.iter().filter_map(|it| self.trouble_of(it)));
        all.extend(self.troubles_of_store());
        all.extend(Trouble::of_certificates(&settings.sites, self.unix_now()));
        let of_storage = self.storage_status().problems;
        all.extend(
            (!of_storage.is_empty())
                .then(|| Trouble::new(TroubleKind::Storage, "", &of_storage.join("; "))),
        );
        let of_config =
            alias_problems.iter().cloned().chain(self.unknown_pools(&settings, backends));
        all.extend(
            of_config
                .chain(backends.iter().filter_map(|it| mismatch(it, &settings)))
                .chain(self.register.problems())
                .chain(self.idle_price(&settings))
                .map(|text| Trouble::new(TroubleKind::Config, &text, &text)),
        );
        all.extend(self.loses_lines().then(|| {
            Trouble::new(
                TroubleKind::Log,
                "",
                "the access log is stuck or cannot be written, and loses lines",
            )
        }));
        all.extend(
            self.complaints
                .standing
                .lock()
                .iter()
                .map(|((kind, subject), text)| Trouble::new(*kind, subject, text)),
        );
        all.sort_by_key(|it| it.kind);
        all
    }

    /// How slow a backend is, if it is, and what its GPUs say to that.
    pub(crate) fn slowness(&self, id: &str) -> Option<String> {
        let slow = self.journal.slowness(id)?;
        Some(
            slow + &GpuReading::describe(&self.fleet.gpus.of(id))
                .map(|why| format!("; {why}"))
                .unwrap_or_default(),
        )
    }

    fn trouble_of(&self, backend: &BackendView) -> Option<Trouble> {
        let (id, state) = (&backend.id, backend.state());
        if HARMLESS.contains(&state) {
            let slow = self.slowness(id).filter(|_| state == "up")?;
            return Some(Trouble::new(
                TroubleKind::BackendSlow,
                id,
                &format!("backend {id} is {slow}"),
            ));
        }
        let reason =
            if backend.reason.is_empty() { String::new() } else { format!(": {}", backend.reason) };
        Some(Trouble::new(TroubleKind::BackendOut, id, &format!("backend {id} is {state}{reason}")))
    }

    fn unserved(&self, settings: &Arc<Settings>, backends: &[BackendView]) -> Vec<Trouble> {
        let (router, now) = (&self.router, self.now());
        let trouble =
            |subject: &str, text: String| Trouble::new(TroubleKind::NoBackend, subject, &text);
        if !backends.iter().any(|it| it.can_serve) {
            return vec![trouble("", "no backend can serve".into())];
        }
        let models = router.backends_by_model(now).into_iter().filter(|(_, count)| *count == 0);
        let models = models.map(|(model, _)| {
            trouble(&model.full_name(), format!("no backend can serve {}", model.full_name()))
        });
        let is_empty = |pool: &&Arc<Settings>| {
            router.models_of(pool).is_empty()
                && !router.everyone(pool).replicas().iter().any(|it| it.is_serving(now))
        };
        let pools = settings.pools().iter().filter(is_empty).map(|pool| &pool.upstream.name);
        models
            .chain(
                pools.map(|name| trouble(name, format!("no backend of the pool {name} can serve"))),
            )
            .collect()
    }

    fn unknown_pools(&self, settings: &Arc<Settings>, backends: &[BackendView]) -> Vec<String> {
        let has_answered = |id: &str| backends.iter().any(|it| *it.id == *id && it.state() == "up");
        let is_unknown = |pool: &&Arc<Settings>| {
            self.router.nature_of(pool) == Nature::Unknown
                && self.router.backends_of(pool).iter().any(|it| has_answered(&it.id))
        };
        let text = |pool: &Arc<Settings>| {
            format!(
                "the pool {} shows nothing without a key, so it is treated as engines; set its `kind` to `engines` or `plain`",
                pool.upstream.name
            )
        };
        settings.pools().iter().filter(is_unknown).map(text).collect()
    }

    /// A misspelt name makes its model free.
    fn idle_price(&self, settings: &Arc<Settings>) -> Option<String> {
        let models = self.router.models();
        let is_served = |name: &str| models.iter().any(|it| untagged(&it.name) == name);
        let idle = settings
            .pools()
            .iter()
            .flat_map(|pool| pool.prices.models())
            .find(|it| !is_served(it))?;
        let free = models
            .iter()
            .find(|it| settings.of_pool(it.upstream.id).prices.find(&it.name).is_none())?;
        Some(format!(
            "{idle} has a price, but no backend serves a model of that name; {} has none, and is free",
            free.name
        ))
    }

    fn troubles_of_store(&self) -> Vec<Trouble> {
        let Some(cluster) = self.store.status() else { return Vec::new() };
        let store =
            self.settings().cluster_url.as_ref().map(super::store::address_of).unwrap_or_default();
        if !cluster.shared {
            let alone = |why| format!("this gateway is alone, as the store {store} failed: {why}");
            return Vec::from_iter(
                cluster.reason.map(|why| Trouble::new(TroubleKind::Store, "", &alone(why))),
            );
        }
        let lost = cluster.lost.iter().map(|name| {
            Trouble::new(
                TroubleKind::GatewayLost,
                name,
                &format!("gateway {name} has died, or lost the store"),
            )
        });
        lost.chain(
            cluster
                .warning
                .map(|it| Trouble::new(TroubleKind::Store, &store, &format!("at {store}, {it}"))),
        )
        .collect()
    }

    fn loses_lines(&self) -> bool {
        let (lost, now, known) =
            (self.telemetry.lost_lines(), self.now(), &mut *self.complaints.lost_lines.lock());
        if lost > known.0 {
            *known = (lost, Some(now));
        }
        known.1.is_some_and(|at| now - at < LOST_LINES_COUNT_FOR)
    }

    /// An alias at the top of the file is every pool's, and need only have a use in one.
    pub(crate) fn alias_problems(&self, settings: &Arc<Settings>) -> Vec<String> {
        let router = &self.router;
        let of_engines =
            settings.pools().iter().filter(|pool| router.nature_of(pool) != Nature::Plain);
        let each = Vec::from_iter(of_engines.map(|pool| (pool, router.aliases_to_nothing(pool))));
        let has_use = |alias: &Arc<Alias>| {
            let is_used_in = |(pool, idle): &(&Arc<Settings>, Vec<_>)| {
                pool.model_aliases.iter().any(|it| it == alias) && !idle.contains(&alias)
            };
            each.iter().any(is_used_in)
        };
        let mut problems = Vec::new();
        for (pool, idle) in &each {
            let new = idle
                .iter()
                .filter(|alias| !has_use(alias))
                .map(|alias| pool.model_aliases.complaint(alias));
            problems.extend(Vec::from_iter(new.filter(|it| !problems.contains(it))));
        }
        problems
    }
}

/// A backend that is up, and whose settings keep it from serving.
fn mismatch(backend: &BackendView, settings: &Settings) -> Option<String> {
    let (id, facts) = (&backend.id, backend.facts.as_ref().filter(|_| backend.state() == "up")?);
    // Where dio asks for no key, a client may send the engine's.
    if backend.lacks_key() && settings.asks_for_keys() {
        return Some(format!("backend {id} wants a key, and has no `api_key`"));
    }
    if !facts.engine.quirks().checks_model_name {
        return None;
    }
    let (wanted, found) = backend.member.spec.lists_other_models(facts)?;
    Some(format!("backend {id} is to serve `{wanted}`, but lists `{found}`; mend its `models`"))
}
