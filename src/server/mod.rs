//! The life of a gateway process: start, reload, upgrade and drain.
//!
//! Pingora's own signal handling dies on HUP and leaves no listener when an upgrade fails, so its
//! server only runs the services here, and the [`Supervisor`] decides when the process ends.
//!
//! The folders know nothing of the supervisor. `upgrade` uses the other three, and `control` uses
//! `listen`.

mod change_error;
mod commands;
mod control;
mod duties;
mod listen;
mod recording;
mod reload;
mod replace;
mod services;
mod state;
mod supervisor;
mod systemd;
mod upgrade;
mod watch;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use pingora::server::{RunArgs, Server, ShutdownSignal, ShutdownSignalWatch};
use tokio::sync::Notify;

use crate::config::{Port, Settings, Sources};
use crate::gateway::Gateway;
use crate::routing::{Backend, Policy};
use crate::telemetry::console;
use control::ControlSocket;
pub(crate) use control::{AdminChoice, ControlRequest, Feed, GatewayChoice, Reloaded, Upgraded};
use duties::Signals;
use listen::sockets::{self, Socket, SocketSource};
use listen::tls::Tls;
use listen::workers::Workers;
use services::Listening;
pub(crate) use services::mount;
pub(crate) use state::check_state_file;
use state::{Handed, State};
use supervisor::Supervisor;
use upgrade::{HandedState, Inheritance, Predecessor};

/// Runs a gateway until a signal ends the process. It returns only when the gateway cannot start.
pub(crate) fn serve(sources: Sources) -> Result<(), Box<dyn Error>> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).thread_name("dio lifecycle").enable_all().build()?;
    let (server, supervised, running) = runtime.block_on(async {
        let signals = Signals::catch()?;
        let mut predecessor = Predecessor::from_env()?;
        let (server, supervisor) = match prepare(sources, predecessor.as_mut()).await {
            Ok(prepared) => prepared,
            Err(error) => {
                if let Some(predecessor) = &mut predecessor {
                    predecessor.report_failure(&error.to_string()).await;
                }
                return Err(error);
            }
        };
        let running = Arc::new(Notify::new());
        let services_run = running.clone();
        let supervised = tokio::spawn(async move {
            services_run.notified().await;
            supervisor.run(signals, predecessor).await
        });
        Ok((server, supervised, running))
    })?;
    let run = move || server.run(RunArgs { shutdown_signal: Box::new(NeverStop(running)) });
    let server = runtime.spawn_blocking(run);
    let ended = runtime.block_on(async {
        tokio::select! {
            ended = supervised => ended.map_err(Into::into).and_then(|ended| ended),
            _ = server => Err(std::io::Error::other("the server stopped by itself")),
        }
    });
    runtime.shutdown_background();
    Ok(ended?)
}

async fn prepare(
    sources: Sources,
    mut predecessor: Option<&mut Predecessor>,
) -> Result<(Server, Arc<Supervisor>), Box<dyn Error>> {
    let loaded = sources.load()?;
    for notice in &loaded.notices {
        log::warn!("{notice}");
    }
    let (settings, files) = (Arc::new(loaded.settings), loaded.inputs);
    let tls = Tls::new(&settings)?;
    listen::descriptors::raise_limit();

    let inheritance = match &mut predecessor {
        Some(predecessor) => predecessor.inherit().await?,
        None => Inheritance::default(),
    };
    if let Some(old) = &inheritance.guards {
        settings.check_keeps(old)?;
    }
    let sockets = sockets::open(&settings, SocketSource::Bind(inheritance.sockets.clone()))?;
    inheritance.close_unused(&sockets);
    warn_of_open_access(&settings, &sockets);
    let control = ControlSocket::prepare(&settings, &sockets)?;

    let mut server = Server::new_with_opt_and_conf(None, services::server_conf(&settings));
    let gateway = Gateway::new(settings.clone(), Policy::default())?;
    if let Some((folder, name)) = control.as_ref().and_then(ControlSocket::engines_home) {
        gateway.fleet.processes.set_home(folder, name);
    }
    gateway.router.switcher().stand_back(predecessor.is_some());
    let (stop, stopped) = tokio::sync::watch::channel(false);
    let workers = Workers::new(server.configuration.threads);
    let listening = Listening { sockets, tls, stop: Some(stopped), workers };
    services::assemble(&mut server, &gateway, &listening)?;
    let passing = control.as_ref().map(ControlSocket::passing_database);
    let state = State::new(&gateway, listening.sockets.first(), passing)?;
    let supervisor = Supervisor::new(gateway, state, sources, files, listening, control, stop);
    match predecessor {
        Some(predecessor) => succeed(&supervisor, predecessor, &inheritance).await?,
        None => supervisor.state.load().await,
    }
    Ok((server, supervisor))
}

async fn succeed(
    supervisor: &Supervisor,
    predecessor: &mut Predecessor,
    inheritance: &Inheritance,
) -> Result<(), Box<dyn Error>> {
    let gateway = &supervisor.gateway;
    // Resolving names can take a while, so the learned state is asked for after it, as fresh as can be.
    state::start_fleet(gateway, &inheritance.added).await;
    // The old process still has its last list, which this one would lose.
    if let Some(failure) = gateway.fleet.unlisted().first() {
        return Err(format!("the Pods cannot be listed now ({failure})").into());
    }
    let HandedState { state, history, bulletins, loads, limits, database } =
        predecessor.state().await?;
    let has_no_database = limits.usage.is_some();
    supervisor
        .state
        .take_over(Handed {
            database,
            state,
            history,
            usage: limits.usage,
            added: inheritance.added.clone(),
        })
        .await?;
    gateway.store.lineage.store(limits.lineage, Relaxed);
    gateway.note_change("upgrade", None);
    gateway.hear(bulletins, None);
    for (pid, load) in loads {
        // The marks came from them.
        supervisor.earlier.trade_load(gateway, pid, &load, Backend::is_drained);
    }
    gateway.clients.limits.restore(limits.recent, gateway.now());
    if has_no_database && let Some(control) = &supervisor.control {
        upgrade::ask_for_gateways(gateway, control.path()).await;
    }
    Ok(())
}

/// Pingora asks for the shutdown signal once its services run.
struct NeverStop(Arc<Notify>);

#[async_trait]
impl ShutdownSignalWatch for NeverStop {
    async fn recv(&self) -> ShutdownSignal {
        self.0.notify_one();
        std::future::pending().await
    }
}

fn warn_of_open_access(settings: &Settings, sockets: &[Socket]) {
    for socket in sockets.iter().filter(|socket| socket.is_beyond_loopback()) {
        let url = socket.url();
        match socket.port {
            Port::Data if !settings.checks_clients_on(&socket.name.wanted) => {
                log::warn!(
                    "{url} is beyond loopback and client_keys is not set, nor clients: anyone who reaches it can use the backends"
                );
            }
            Port::Admin if settings.admin_key.is_none() => {
                log::warn!(
                    "admin_listen {url} is beyond loopback: anyone who reaches it can read the dashboard and metrics"
                );
            }
            Port::Data | Port::Admin | Port::Metrics => {}
        }
    }
}

/// Scripts read these lines, so their form stays.
fn announce(sockets: &[Socket], control: Option<&ControlSocket>) {
    let mut text = String::new();
    for socket in sockets {
        let role = match socket.port {
            Port::Data => "listening",
            Port::Admin => "admin",
            Port::Metrics => "metrics",
        };
        text += &format!("{role} on {}\n", socket.url());
    }
    if let Some(control) = control {
        text += &format!("control on {}\n", control.path().display());
    }
    text += &format!("ready, pid {}\n", std::process::id());
    tokio::task::block_in_place(|| console::print(&text));
}
