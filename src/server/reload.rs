//! Applies the config files to the running process: all of the change, or none of it.

use std::io;
use std::sync::Arc;

use super::change_error::ChangeError;
use super::control::Reloaded;
use super::listen::tls::Acceptors;
use super::supervisor::Supervisor;
use crate::config::{Listener, Loaded, Port, Settings, Template};
use crate::disk;
use crate::journal::{EventKind, Level};

pub(super) async fn run(supervisor: &Arc<Supervisor>) -> Result<Reloaded, ChangeError> {
    let _turn = supervisor.turn().await?;
    let result = apply(supervisor).await;
    supervisor.gateway.note_change("reload", result.as_ref().err().map(ToString::to_string));
    match &result {
        Ok(Reloaded { summary, notices }) => {
            notices.iter().for_each(|notice| log::warn!("{notice}"));
            supervisor.gateway.note(
                EventKind::Reload,
                Level::Info,
                &format!("reloaded: {summary}"),
            );
        }
        Err(reason) => {
            let text = format!("reload failed, nothing changed: {reason}");
            supervisor.gateway.note(EventKind::Reload, Level::Error, &text);
        }
    }
    result
}

async fn apply(supervisor: &Arc<Supervisor>) -> Result<Reloaded, ChangeError> {
    let gateway = &supervisor.gateway;
    let old = gateway.settings();
    // It changes nothing that serves, since it may end after the reload has been given up.
    let read = {
        let (supervisor, old) = (supervisor.clone(), old.clone());
        move || {
            supervisor.config_watcher.lock().mark_tried();
            let Loaded { mut settings, notices, inputs } = supervisor.sources.load()?;
            supervisor.config_watcher.lock().set_inputs(inputs);
            Arc::make_mut(&mut settings.sites).succeed(&old.sites);
            check_listeners(&supervisor.started_with, &old, &settings)?;
            if opens_old_listeners(&supervisor, &old, &settings) {
                return Err(ChangeError::OpensListeners);
            }
            settings.check_keeps(&old.guards()).map_err(io::Error::other)?;
            settings.check_is_whole(&old).map_err(io::Error::other)?;
            let acceptors = Acceptors::of(&settings)?;
            let log = supervisor.gateway.telemetry.open_log(&settings)?;
            Ok((Arc::new(settings), notices, acceptors, log))
        }
    };
    let (settings, mut notices, acceptors, log) = disk::run(read).await??;
    for key in supervisor.started_with.needs_upgrade(&settings) {
        notices.push(format!("{key} changes only with `dio upgrade` or a restart"));
    }
    if old.asks_for_keys() && !settings.asks_for_keys() {
        notices.push("no client and no key is left, so requests now need no key".into());
    }
    gateway.telemetry.use_log(log);
    supervisor.listening.tls.replace(acceptors);
    gateway.fleet.apply(&settings).await;
    gateway.set_settings(settings.clone());
    supervisor.state.place().await;
    notices.extend(gateway.storage_status().problems);
    if settings.checks_clients() != old.checks_clients() {
        super::warn_of_open_access(&settings, &supervisor.listening.sockets);
    }
    Ok(Reloaded { summary: summary(&old, &settings), notices })
}

/// A reload opens no listener, so a site that moves to a new one would be served nowhere.
fn check_listeners(
    started_with: &Settings,
    old: &Settings,
    new: &Settings,
) -> Result<(), ChangeError> {
    let (open, wanted) = (started_with.listeners(), new.listeners());
    let serves =
        |settings: &Settings, it: &Listener| settings.sites.find(&it.entrance(), None).is_some();
    let closed = open.iter().find(|it| serves(old, it) && !serves(new, it));
    match closed.zip(wanted.iter().find(|it| open.iter().all(|open| open.address != it.address))) {
        Some((closed, wanted)) => Err(ChangeError::MovesListener {
            closed: closed.address.clone(),
            wanted: wanted.address.clone(),
        }),
        None => Ok(()),
    }
}

fn headers(settings: &Settings) -> impl Iterator<Item = (&String, &Template)> {
    settings.sites.all().iter().flat_map(|site| &site.set_headers)
}

/// The new settings were checked against listeners that a reload does not open. Their keys may not
/// be safe on those that stay.
fn opens_old_listeners(supervisor: &Supervisor, old: &Settings, new: &Settings) -> bool {
    let lends_keys = new.backends.iter().any(|backend| backend.api_key.is_some())
        || headers(new).ne(headers(old));
    supervisor.started_with.listeners() != new.listeners()
        && supervisor
            .listening
            .sockets
            .iter()
            .any(|s| s.port == Port::Data && s.is_beyond_loopback())
        && !new.checks_clients()
        && (old.checks_clients() || lends_keys && !new.allow_anonymous)
}

fn summary(old: &Arc<Settings>, new: &Arc<Settings>) -> String {
    let count = |number: usize, noun| crate::journal::words::count(number as u64, noun);
    let backends = |it: &Settings| Vec::from_iter(it.backends.iter().map(|spec| spec.id.clone()));
    let pools = |it: &Arc<Settings>| {
        Vec::from_iter(it.pools().iter().map(|pool| pool.upstream.name.to_string()))
    };
    let mut text = count(new.backends.len(), "backend") + &changes(&backends(old), &backends(new));
    if old.has_several_pools() || new.has_several_pools() {
        text +=
            &format!("; {}{}", count(new.pools().len(), "pool"), changes(&pools(old), &pools(new)));
    }
    text
}

fn changes(old: &[String], new: &[String]) -> String {
    let only_in = |(verb, these, those): (&str, &[String], &[String])| {
        let missing =
            Vec::from_iter(these.iter().filter(|it| !those.contains(it)).map(String::as_str));
        (!missing.is_empty()).then(|| format!("; {verb} {}", missing.join(", ")))
    };
    [("added", new, old), ("removed", old, new)].into_iter().filter_map(only_in).collect()
}
