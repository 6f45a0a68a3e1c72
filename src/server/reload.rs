//! Applies the config files to the running process: all of the change, or none of it.

use std::io;
use std::sync::Arc;

use super::change_error::ChangeError;
use super::control::Reloaded;
use super::listen::tls::Certificate;
use super::supervisor::Supervisor;
use crate::config::{BackendSpec, Loaded, Port, Settings};
use crate::disk;
use crate::journal::{Kind, Level};

pub(super) async fn run(supervisor: &Arc<Supervisor>) -> Result<Reloaded, ChangeError> {
    let _turn = supervisor.turn().await?;
    let result = apply(supervisor).await;
    supervisor.gateway.telemetry.change("reload", result.is_ok());
    match &result {
        Ok(Reloaded { summary, notices }) => {
            notices.iter().for_each(|notice| log::warn!("{notice}"));
            supervisor.gateway.note(Kind::Reload, Level::Info, &format!("reloaded: {summary}"));
        }
        Err(reason) => {
            let text = format!("reload failed, nothing changed: {reason}");
            supervisor.gateway.note(Kind::Reload, Level::Error, &text);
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
            let Loaded { settings, notices, inputs } = supervisor.sources.load()?;
            supervisor.config_watcher.lock().set_inputs(inputs);
            if opens_old_listeners(&supervisor, &old, &settings) {
                return Err(ChangeError::OpensListeners);
            }
            settings.check_keeps(&old.guards()).map_err(io::Error::other)?;
            settings.check_is_whole(&old).map_err(io::Error::other)?;
            let pair = Certificate::read(&settings)?;
            let log = supervisor.gateway.telemetry.open_log(&settings)?;
            Ok((Arc::new(settings), notices, pair, log))
        }
    };
    let (settings, mut notices, pair, log) = disk::run(read).await??;
    for key in supervisor.started_with.needs_upgrade(&settings) {
        notices.push(format!("{key} changes only with `dio upgrade` or a restart"));
    }
    if old.asks_for_keys() && !settings.asks_for_keys() {
        notices.push("no client and no key is left, so requests now need no key".into());
    }
    gateway.telemetry.use_log(log);
    supervisor.listening.certificate.replace(pair);
    gateway.fleet.apply(&settings).await;
    gateway.set_settings(settings.clone());
    supervisor.state.place().await;
    notices.extend(gateway.storage_status().problems);
    if settings.checks_clients() != old.checks_clients() {
        super::warn_of_open_access(&settings, &supervisor.listening.sockets);
    }
    Ok(Reloaded { summary: summary(&old.backends, &settings.backends), notices })
}

/// The new settings were checked against listeners that a reload does not open. Their keys may not
/// be safe on those that stay.
fn opens_old_listeners(supervisor: &Supervisor, old: &Settings, new: &Settings) -> bool {
    let lends_keys = new.backends.iter().any(|backend| backend.api_key.is_some())
        || new.set_headers != old.set_headers;
    supervisor.started_with.listeners() != new.listeners()
        && supervisor
            .listening
            .sockets
            .iter()
            .any(|s| s.port == Port::Data && s.is_beyond_loopback())
        && !new.checks_clients()
        && (old.checks_clients() || lends_keys && !new.allow_anonymous)
}

fn summary(old: &[BackendSpec], new: &[BackendSpec]) -> String {
    let only_in = |these: &[BackendSpec], those: &[BackendSpec]| {
        let missing = these.iter().filter(|spec| those.iter().all(|other| other.id != spec.id));
        missing.map(|spec| spec.id.as_str()).collect::<Vec<_>>().join(", ")
    };
    let mut text = format!("{} backend{}", new.len(), if new.len() == 1 { "" } else { "s" });
    for (verb, ids) in [("added", only_in(new, old)), ("removed", only_in(old, new))] {
        if !ids.is_empty() {
            text += &format!("; {verb} {ids}");
        }
    }
    text
}
