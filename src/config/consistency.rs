//! The rules that span several settings.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionAddr, IntoConnectionInfo};

use super::address::overlap;
use super::certificate::{check_authorities, parse_pair};
use super::client_key::HASH_PREFIX;
use super::draft::Draft;
use super::{
    AdminListen, BackendSpec, ClientSpec, Discover, PlainMethod, Prices, Quota, Secret, Settings,
    StrategyName, Target, Unit, UnknownModel, devices, untagged,
};

/// Hardly an engine gives a first token sooner, so a smaller budget is likely meant in seconds.
const LEAST_LIKELY_BUDGET: Duration = Duration::from_millis(50);

pub(super) fn check(draft: &mut Draft) {
    store_certificate(draft);
    distinct_ports(draft);
    no_loop(draft);
    repeated_engines(draft);
    budget_in_seconds(draft);
    clients(draft);
    people(draft);
    quotas(draft);
    prices_of_renamed_models(draft);
    paid_backends(draft);
    kubernetes_names(draft);
    aliases(draft);
    devices::check(
        &draft.settings.devices,
        &draft.settings.backends,
        &draft.backend_origins,
        &mut draft.reader,
    );
    engines_on_demand(draft);
    hash_keys(draft);
    if draft.settings.body_size_cap_bytes > draft.settings.buffered_bytes_cap {
        let origin = draft.origin_of(&["body_size_cap_bytes", "buffered_bytes_cap"]);
        draft.reader.notice(&origin, "no body can be larger than `buffered_bytes_cap`");
    }
}

fn hash_keys(draft: &mut Draft) {
    let (at, pools) =
        (draft.origin_of(&["strategy", "plain_method"]), draft.settings.upstreams.listed());
    let each = pools.iter().zip(&draft.pools).map(|(pool, layer)| (&**pool, &layer.origin));
    for (pool, at) in each.chain(pools.is_empty().then_some((&draft.settings, &at))) {
        if (pool.strategy == StrategyName::Hash || pool.plain_method == Some(PlainMethod::Hash))
            && pool.hash_key.is_none()
        {
            draft.reader.error(at, "the `hash` strategy needs `hash_key`");
        }
    }
}

fn store_certificate(draft: &mut Draft) {
    let at = draft.origin_of(&["cluster_tls_cert", "cluster_tls_key", "cluster_tls_ca"]);
    let Draft { settings, reader, .. } = draft;
    let files = [&settings.cluster_tls_cert, &settings.cluster_tls_key, &settings.cluster_tls_ca];
    if files.iter().any(|file| file.is_some())
        && settings.cluster_url.as_ref().is_some_and(|url| !speaks_tls(url))
    {
        reader.error(&at, "a certificate for the store needs a `cluster.url` with rediss://");
    }
    if settings.cluster_tls_cert.is_some() != settings.cluster_tls_key.is_some() {
        reader.error(&at, "the store's certificate needs both `tls_cert` and `tls_key`");
    }
    let [chain, key, authorities] = files.map(|file| reader.read_file(file.as_ref()?, &at));
    if let Some((chain, key)) = chain.zip(key) {
        reader.accept(&at, parse_pair(&chain, &key));
    }
    if let Some(authorities) = authorities {
        reader.accept(&at, check_authorities(&authorities));
    }
}

fn speaks_tls(url: &Secret) -> bool {
    let info = url.expose().into_connection_info();
    info.is_ok_and(|info| matches!(info.addr(), ConnectionAddr::TcpTls { .. }))
}

fn distinct_ports(draft: &mut Draft) {
    let settings = &draft.settings;
    let data = settings.listeners().into_iter().map(|listener| ("listen", Some(listener.address)));
    let admin = match &settings.admin_listen {
        Some(AdminListen::At(address)) => Some(address.clone()),
        Some(AdminListen::Off) | None => None,
    };
    let others = [("admin_listen", admin), ("metrics_listen", settings.metrics_listen.clone())];
    let mut taken: Vec<String> = Vec::new();
    for (name, address) in data.chain(others) {
        let Some(address) = address else { continue };
        if let Some(other) = taken.iter().find(|other| overlap(other, &address)) {
            let message = format!("cannot listen on both {other} and {address}");
            draft.reader.error(&draft.origin_of(&[name]), message);
        }
        taken.push(address);
    }
}

fn no_loop(draft: &mut Draft) {
    let listeners = draft.settings.listeners();
    for (backend, origin) in draft.settings.backends.iter().zip(&draft.backend_origins) {
        if listeners.iter().any(|it| backend.address.reaches(&it.address)) {
            draft.reader.error(origin, format!("{} is the gateway's own address", backend.address));
        }
    }
}

/// Its load would be counted in two halves, and a drain of one would not empty it.
fn repeated_engines(Draft { settings, reader, backend_origins, .. }: &mut Draft) {
    let mut by_server: HashMap<String, Vec<(&str, BackendSpec)>> = HashMap::new();
    for (backend, origin) in settings.backends.iter().zip(&*backend_origins) {
        let nameless = BackendSpec { id: String::new(), places: Vec::new(), ..backend.clone() };
        let earlier = by_server.entry(backend.server()).or_default();
        if let Some((id, _)) = earlier.iter().find(|(_, other)| *other == nameless) {
            reader.notice(
                origin,
                format!("the same engine as `{id}`, so a drain would not empty it"),
            );
        }
        earlier.push((&backend.id, nameless));
    }
}

fn budget_in_seconds(draft: &mut Draft) {
    if let Some(budget) = draft.settings.slo_ms.filter(|it| *it < LEAST_LIKELY_BUDGET) {
        let ms = budget.as_millis();
        let message = format!("`slo_ms` is {ms} milliseconds; for seconds, write `{ms}s`");
        draft.reader.notice(&draft.origin_of(&["slo_ms"]), message);
    }
}

fn clients(draft: &mut Draft) {
    let settings = &draft.settings;
    if settings.client_header.is_some()
        && (settings.sites.all().iter().all(|site| site.trusted_proxies.is_empty())
            || settings.clients.is_empty())
    {
        let message =
            "`client_header` needs `clients`, and `trusted_proxies` to say who may send it";
        draft.reader.error(&draft.origin_of(&["client_header"]), message);
    }
    if settings.client_keys.iter().any(|key| key.expose().starts_with(HASH_PREFIX)) {
        let message =
            "`client_keys` takes `sha256:...` as the key itself; only `clients` has hashes";
        draft.reader.notice(&draft.origin_of(&["client_keys"]), message);
    }
}

/// Without `clients`, nobody would be asked who they are.
fn people(draft: &mut Draft) {
    let settings = &draft.settings;
    let has_proxies = settings.sites.all().iter().any(|site| !site.trusted_proxies.is_empty());
    let mistakes = [
        (
            settings.jwt.is_some() && !settings.clients.have_groups(),
            "jwt",
            "needs a client with `groups`, such as `[\"*\"]` for anybody",
        ),
        (
            settings.user_header.is_some() && (!has_proxies || settings.clients.is_empty()),
            "user_header",
            "needs `clients`, and `trusted_proxies` to say who may send it",
        ),
        (
            settings.groups_header.is_some() && settings.user_header.is_none(),
            "groups_header",
            "needs `user_header`",
        ),
    ];
    for (_, name, why) in mistakes.into_iter().filter(|(applies, ..)| *applies) {
        draft.reader.error(&draft.origin_of(&[name]), format!("`{name}` {why}"));
    }
}

/// With no price nothing costs anything, so the quota would never be reached.
fn quotas(draft: &mut Draft) {
    // A price that could not be read has had its message.
    if draft.reader.failed() {
        return;
    }
    let at = draft.origin_of(&["clients"]);
    let Draft { settings, reader, backend_origins, .. } = draft;
    let is_in_money = |quota: Option<Quota>| quota.is_some_and(|it| it.unit == Unit::Nanos);
    let has_one = |it: &Arc<ClientSpec>| {
        is_in_money(it.quota) || is_in_money(it.each_user.as_ref().and_then(|it| it.0.quota))
    };
    if let Some(client) = settings.clients.all().iter().find(|it| has_one(it))
        && all_prices(settings).all(Prices::is_empty)
    {
        reader.error(
            &at,
            format!("the quota of `{}` is a `cost`, which needs `models.prices`", client.name),
        );
    }
    for (backend, at) in
        settings.backends.iter().zip(&*backend_origins).filter(|(it, _)| is_in_money(it.quota))
    {
        let mut models = backend.models.iter().chain(backend.model_names.keys());
        if let Some(model) =
            models.find(|model| all_prices(settings).all(|it| it.find(model).is_none()))
        {
            reader.error(
                at,
                format!("its quota is a `cost`, so `{model}` needs a price in `models.prices`"),
            );
        } else if all_prices(settings).all(Prices::is_empty) {
            reader.error(at, "its quota is a `cost`, which needs `models.prices`");
        }
    }
}

fn prices_of_renamed_models(Draft { settings, reader, backend_origins, .. }: &mut Draft) {
    let has_price = |model: &str| all_prices(settings).any(|it| it.find(model).is_some());
    for (backend, origin) in settings.backends.iter().zip(&*backend_origins) {
        for (name, own) in &backend.model_names {
            if has_price(own) && !has_price(name) {
                let message =
                    format!("`{name}` is free; a price goes by that name, and not by `{own}`");
                reader.notice(origin, message);
            }
        }
    }
}

fn all_prices(settings: &Settings) -> impl Iterator<Item = &Prices> {
    settings.upstreams.listed().iter().map(|it| &it.prices).chain([&settings.prices])
}

fn kubernetes_names(draft: &mut Draft) {
    for (backend, origin) in draft.settings.backends.iter().zip(&draft.backend_origins) {
        let is_name = matches!(&backend.address.target, Target::Tcp { host, .. } if host.parse::<IpAddr>().is_err());
        if backend.discover != Discover::Dns && !is_name {
            draft.reader.error(origin, "with `discover`, the URL's host is NAME or NAME.NAMESPACE");
        }
    }
}

fn paid_backends(draft: &mut Draft) {
    let settings = &draft.settings;
    let is_allowed = settings.allow_paid || settings.clients.all().iter().any(|it| it.allow_paid);
    let backends = settings.backends.iter().zip(&draft.backend_origins);
    for (backend, origin) in backends.filter(|(backend, _)| backend.is_marked_paid()) {
        if backend.models.is_empty() && backend.model_names.is_empty() {
            draft.reader.error(origin, "a paid backend needs `models` or `model_names`");
        }
        if !is_allowed {
            draft.reader.notice(origin, "nobody has `allow_paid`, so this backend is never used");
        }
    }
}

/// These are notices, since a backend may have more names than the settings show.
fn aliases(draft: &mut Draft) {
    let at = draft.origin_of(&["model_aliases"]);
    let Draft { settings, reader, .. } = draft;
    let (aliases, backends) = (&settings.model_aliases, &settings.backends);
    let names_all = |backend: &BackendSpec| !backend.models.is_empty() || backend.is_marked_paid();
    let are_all_known = !backends.is_empty()
        && backends.iter().all(names_all)
        && settings.unknown_model == UnknownModel::Reject;
    let served = backends.iter().flat_map(|backend| {
        backend.models.iter().chain(backend.model_names.keys()).chain(backend.model_names.values())
    });
    for alias in aliases.iter() {
        let is_meant = |model: &String| {
            let spellings =
                [untagged(model), untagged(model).rsplit('/').next().unwrap_or_default()];
            spellings.iter().any(|it| it.eq_ignore_ascii_case(untagged(&alias.model)))
        };
        if served.clone().any(is_meant) {
            continue;
        }
        if are_all_known {
            reader.notice(&at, aliases.complaint(alias));
        } else if aliases.named(&alias.model).is_some_and(|next| next.model != alias.model) {
            let (name, model) = (&alias.name, &alias.model);
            let message = format!(
                "the alias `{name}` needs a backend that serves `{model}` by that name; \
                 one alias does not lead on to another"
            );
            reader.notice(&at, message);
        }
    }
}

fn engines_on_demand(Draft { settings, reader, backend_origins, .. }: &mut Draft) {
    for (backend, origin) in settings.backends.iter().zip(&*backend_origins) {
        let Some(on_demand) = &backend.on_demand else { continue };
        if backend.discover != Discover::Dns || backend.is_marked_paid() {
            reader.error(origin, "`on_demand` is for one engine, and not for Pods or a paid API");
        }
        if backend.models.is_empty() && backend.model_names.is_empty() {
            let why = "it has no `models`, so while it is stopped no request can start it";
            if on_demand.run.is_some() {
                reader.error(origin, why);
            } else if on_demand.start.is_some() {
                reader.notice(origin, why);
            }
        }
        let shares_address = |other: &&BackendSpec| {
            other.id != backend.id && other.address.target == backend.address.target
        };
        if on_demand.can_start() && settings.backends.iter().any(|it| shares_address(&it)) {
            reader.error(origin, "an engine that dio starts needs a port of its own");
        }
    }
}
