//! The old process's side of an upgrade.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pingora::server::Fds;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::messages::{HandedState, LimitsSoFar, Offer, UpgradeStep};
use super::program::CommandLine;
use crate::gateway::Gateway;
use crate::server::control::{Channel, ControlSocket, Upgraded};
use crate::server::listen::sockets::Socket;
use crate::server::state::{FileFormat, SavedState};

const TIME_LIMIT: Duration = Duration::from_secs(60);
/// Pingora's transfer has room for no more.
const MOST_SOCKETS: usize = 32;

/// What this process passes on.
pub(in crate::server) struct Handover<'a> {
    pub(in crate::server) gateway: &'a Gateway,
    pub(in crate::server) sockets: &'a [Socket],
    pub(in crate::server) control: Option<&'a ControlSocket>,
}

/// Returns once the new process is ready, with its control socket.
pub(in crate::server) async fn start_successor(
    program: &CommandLine,
    handover: &Handover<'_>,
) -> io::Result<(Upgraded, Option<PathBuf>)> {
    let old_pid = std::process::id();
    let transfer = match handover.control {
        _ if old_pid == 1 => Err(
            "dio is process 1, so its exit would end the container; replace the container instead",
        ),
        _ if handover.sockets.len() > MOST_SOCKETS => {
            Err("more than 32 listeners cannot be handed over")
        }
        None => Err("there is no folder for the hand-over; set runtime_dir"),
        Some(control) => Ok(control.sibling("up")),
    };
    let transfer = transfer.map_err(io::Error::other)?;
    let _ = std::fs::remove_file(&transfer);
    let (ours, theirs) = UnixStream::pair()?;
    let mut channel = Channel::from_std(ours)?;
    let mut child = program.start(theirs, &transfer)?;

    let handed = hand_over(handover, child.id(), &mut channel, &transfer);
    let error = match timeout(TIME_LIMIT, handed).await {
        Ok(Ok((version, control))) => {
            return Ok((Upgraded { old_pid, pid: child.id(), version }, control));
        }
        Ok(Err(error)) => error,
        Err(_) => io::Error::other(format!("the new process was not ready after {TIME_LIMIT:?}")),
    };
    let _ = child.kill();
    let status = spawn_blocking(move || child.wait()).await??;
    let _ = std::fs::remove_file(&transfer);
    Err(match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            io::Error::other(format!("the new process ended ({status})"))
        }
        _ => error,
    })
}

async fn hand_over(
    handover: &Handover<'_>,
    pid: u32,
    channel: &mut Channel,
    transfer: &Path,
) -> io::Result<(String, Option<PathBuf>)> {
    let Handover { gateway, sockets, .. } = *handover;
    loop {
        match channel.receive().await? {
            UpgradeStep::Hello { has_database: false } => {
                let message = "that release cannot read the database; to go back, stop the gateway and start it";
                return Err(io::Error::other(message));
            }
            UpgradeStep::Hello { .. } => {
                send_sockets(sockets, transfer).await?;
                let sockets = sockets.iter().map(|socket| socket.name.clone()).collect();
                let (added, guards) = (gateway.added_backends(), Some(gateway.settings().guards()));
                channel.send(&Offer { sockets, added, guards }).await?;
            }
            UpgradeStep::WantState => channel.send(&snapshot(gateway, pid).await?).await?,
            UpgradeStep::Ready { version, control } => return Ok((version, control)),
            UpgradeStep::Failed { reason } => return Err(io::Error::other(reason)),
        }
    }
}

async fn snapshot(gateway: &Gateway, pid: u32) -> io::Result<HandedState> {
    let database = gateway.facts.health().location;
    if let Some(location) = database.clone() {
        // Its file may have been deleted. A place that cannot be used shows in the status.
        let _ = gateway.facts.move_to(location).await;
    }
    // What waits in memory would end with this process.
    if let Err(error) = gateway.facts.flush().await {
        return Err(io::Error::other(format!("cannot write the database: {error}")));
    }
    let state = block_in_place(|| SavedState::of(gateway).encode())?;
    let history = block_in_place(|| gateway.journal.hand_over().encode())?;
    let bulletins = gateway.news_for(pid);
    let recent = gateway.clients.limits.recent_use(gateway.now());
    let limits = LimitsSoFar { recent, lineage: gateway.store.lineage.load(Relaxed), usage: None };
    Ok(HandedState { state, history, bulletins, loads: Vec::new(), limits, database })
}

async fn send_sockets(sockets: &[Socket], transfer: &Path) -> io::Result<()> {
    let mut fds = Fds::new();
    for (index, fd) in sockets.iter().enumerate().filter_map(|(i, socket)| Some((i, socket.fd?))) {
        fds.add(index.to_string(), fd);
    }
    // Pingora would wait too, but a second at a time.
    for _ in (0..100).take_while(|_| !transfer.exists()) {
        sleep(Duration::from_millis(5)).await;
    }
    let sent = block_in_place(|| fds.send_to_sock(transfer.to_string_lossy().as_ref()));
    sent.map(drop).map_err(|error| io::Error::other(format!("cannot send the sockets: {error}")))
}
