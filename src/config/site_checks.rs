//! The rules that span a site's settings, or a site and the pools.

use std::collections::HashMap;

use super::certificate::{Certificate, parse_pair};
use super::draft::Draft;
use super::reader::{Origin, not_a_choice, quote};
use super::upstream::DEFAULT_POOL;
use super::{Listener, Location, PoolKind, Settings, Site, Template, UpstreamId};

/// A pair that several sites name is read once.
pub(super) fn read_certificates(sites: &mut [(Site, Origin)], draft: &mut Draft) {
    let mut known = HashMap::new();
    for (site, at) in sites {
        let at =
            if draft.sites.is_empty() { &draft.origin_of(&["tls_cert", "tls_key"]) } else { &*at };
        let key_at = draft.origins.get("tls_key").filter(|_| draft.sites.is_empty()).unwrap_or(at);
        let reader = &mut draft.reader;
        let Some(paths) = site.tls_cert.clone().zip(site.tls_key.clone()) else { continue };
        let pair = known.entry(paths).or_insert_with_key(|(chain, key)| {
            let (chain, key) = (reader.read_file(chain, at), reader.read_file(key, key_at));
            reader.accept(at, parse_pair(&chain?, &key?)).map(Certificate::of)
        });
        site.certificate = pair.clone().unwrap_or_default();
    }
}

pub(super) fn check(draft: &mut Draft) {
    tls(draft);
    pool_names(draft);
    let sites = draft.settings.sites.clone();
    for (site, at) in sites.all().iter().zip(draft.site_origins.clone()) {
        has_pools(site, &at, draft);
        lent_keys(site, &at, draft);
        if draft.takes_nginxs_place {
            own_routes(site, &at, draft);
        }
    }
}

fn tls(draft: &mut Draft) {
    let lone = draft.origin_of(&["tls_cert", "tls_key", "verify_client", "listen"]);
    let Draft { settings, reader, site_origins, .. } = draft;
    let (sockets, sites) = (settings.listeners(), settings.sites.all());
    let speaks_tls = |own: &Listener| {
        let is_its_socket = |it: &Listener| {
            it.address == own.address || super::address::overlap(&it.address, &own.address)
        };
        sockets.iter().any(|it| it.tls && is_its_socket(it))
    };
    for (site, at) in sites.iter().zip(&*site_origins) {
        let at = if settings.sites.are_listed { at } else { &lone };
        let listeners = settings.listeners_of(site);
        let secured = Vec::from_iter(listeners.iter().filter(|it| speaks_tls(it)));
        // As in nginx, a site without a certificate shows that of the listener's default site.
        let default_has_one = |listener: &&Listener| {
            let default =
                settings.sites.find(&listener.entrance(), None).and_then(|at| sites.get(at));
            default.is_some_and(|it| it.tls_cert.is_some())
        };
        let is_complete = match (&site.tls_cert, &site.tls_key) {
            (None, None) => site.tls_reject || secured.iter().all(default_has_one),
            (cert, key) => cert.is_some() && key.is_some(),
        };
        if !is_complete {
            reader.error(at, "TLS needs both `tls_cert` and `tls_key`");
        } else if site.tls_cert.is_some() && !sockets.iter().any(|it| it.tls) {
            reader.error(at, "no listener uses the certificate; write `HOST:PORT tls` in `listen`");
        } else if site.verify_client.get().is_some() && secured.is_empty() && site.proxies() {
            reader.error(at, "`verify_client` needs a listener with TLS");
        }
    }
}

fn pool_names(Draft { settings, reader, .. }: &mut Draft) {
    let listed = settings.upstreams.listed().iter().map(|pool| &*pool.upstream.name);
    let names = Vec::from_iter(
        listed.chain(settings.upstreams.listed().is_empty().then_some(DEFAULT_POOL)),
    );
    for (name, at) in std::mem::take(&mut reader.pool_names) {
        if !names.iter().any(|it| it.eq_ignore_ascii_case(&name)) {
            reader.error(&at, format!("pool: {}", not_a_choice(&name, &names)));
        }
    }
}

/// Each place that proxies must say where to, and each outside check must have a place to ask.
fn has_pools(site: &Site, at: &Origin, Draft { settings, reader, .. }: &mut Draft) {
    let pools = settings.upstreams.listed();
    let has_usual =
        pools.len() <= 1 || pools.iter().any(|it| it.upstream.id == UpstreamId::default());
    let always_answers = |rules: &[super::Rule]| rules.iter().any(super::Rule::always_returns);
    for chain in site.chains().iter().filter(|_| !always_answers(&site.rules)) {
        let proxies = chain.last().is_none_or(|it| it.serve && !always_answers(&it.rules));
        if proxies && !has_usual && site.pool_at(chain).is_none() {
            let what = chain.last().map_or("this site".into(), |it| quote(it.text()));
            reader.error(at, format!("{what} needs a `pool`, since there are several"));
        }
        // An engine answers 200 to much, and would let everyone in.
        if let Some(asked) = site.checks_at(chain).auth_request
            && site.locations.find(&asked.path).chain.is_empty()
        {
            reader.error(
                at,
                format!("`auth_request` asks {}, which has no location", quote(&asked.path)),
            );
        }
    }
}

/// A gateway that adds a backend's key to anyone's request undoes that key.
fn lent_keys(site: &Site, at: &Origin, draft: &mut Draft) {
    let settings = &draft.settings;
    if settings.allow_anonymous || settings.asks_for_keys() || site.checks_clients() {
        return;
    }
    let Some(open) = settings.listeners_of(site).into_iter().find(|it| !it.is_local()) else {
        return;
    };
    let is_reached = |id: UpstreamId| {
        let may_lead_there = |chain: &Vec<&Location>| match site.pool_at(chain) {
            Some(pool) => pool.0.as_text().is_none_or(|name| UpstreamId::of(name) == id),
            None => id == UpstreamId::default() || !settings.has_several_pools(),
        };
        site.chains().iter().any(|chain| site.serves(chain) && may_lead_there(chain))
    };
    let keyed = settings.backends.iter().position(|backend| {
        backend.api_key.is_some()
            && backend.all_places().iter().any(|it| is_reached(it.upstream.id))
    });
    let own = |name| if settings.sites.are_listed { at.clone() } else { draft.origin_of(&[name]) };
    let origin = match keyed.and_then(|index| draft.backend_origins.get(index)) {
        Some(origin) => origin.clone(),
        None if site.set_headers.values().any(Template::holds_key) => own("set_headers"),
        None if site.chains().iter().any(|chain| site.serves(chain) && sets_key(chain)) => {
            own("locations")
        }
        None => return,
    };
    let message = format!(
        "anyone who reaches {} would get to use the backend's key; \
         set `client_keys`, or `allow_anonymous` if that is meant",
        open.address
    );
    // Whoever guards some paths has chosen to leave the others open.
    if site.checks_some_clients() {
        draft.reader.notice(&origin, "paths without an access rule also get the backend's key");
    } else {
        draft.reader.error(&origin, message);
    }
}

fn sets_key(chain: &[&Location]) -> bool {
    let headers = chain.iter().rev().find_map(|location| location.set_headers.as_ref());
    headers.is_some_and(|headers| headers.values().any(Template::holds_key))
}

/// nginx sent these to a backend.
fn own_routes(site: &Site, at: &Origin, Draft { settings, reader, .. }: &mut Draft) {
    let settings: &Settings = settings;
    let changes = [
        ("/health", "tells the health of the whole pool"),
        ("/metrics", "gives its own metrics, and 401 without `admin_key`"),
    ];
    for (path, change) in changes {
        let chain = site.locations.find(path).chain;
        let Some(location) = chain.last().filter(|_| site.serves(&chain)) else { continue };
        let pool = site.pool_at(&chain).map(|pool| pool.0.as_text().map(UpstreamId::of));
        let condition = match pool.map(|id| id.map(|id| settings.of_pool(id).upstream.kind)) {
            Some(Some(PoolKind::Plain)) => continue,
            None | Some(Some(PoolKind::Engines)) => "",
            Some(_) => "if its pool is made of engines, ",
        };
        let location = quote(location.text());
        reader.notice(at, format!("location {location} proxies {path}; {condition}the gateway answers that itself, and {change}"));
    }
}
