//! What a `Type=notify` unit is told. Without systemd each call does nothing.

use std::ffi::OsStr;
use std::io;
#[cfg(target_os = "linux")]
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;

use super::listen::workers::Workers;
use crate::gateway::Gateway;

/// A manager whose queue stays full for longer is not listening.
const SEND_LIMIT: Duration = Duration::from_secs(1);

pub(super) fn ready() {
    notify(&[NotifyState::Ready]);
}

pub(super) fn stopping() {
    notify(&[NotifyState::Stopping]);
}

pub(super) fn succeeded_by(pid: u32) {
    notify(&[NotifyState::MainPid(pid), NotifyState::Ready]);
}

fn notify(states: &[NotifyState<'_>]) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return };
    if let Err(error) = send(&socket, states) {
        log::warn!("cannot notify systemd: {error}");
    }
}

/// `sd_notify::notify` knows no abstract socket, and waits without a limit.
fn send(name: &OsStr, states: &[NotifyState<'_>]) -> io::Result<()> {
    let address = match name.as_encoded_bytes() {
        #[cfg(target_os = "linux")]
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(name)?,
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SEND_LIMIT))?;
    socket.send_to_addr(message.as_bytes(), &address).map(drop)
}

/// Each ping takes a turn on every proxy thread and a look into the router, so a hang in either
/// restarts the service.
pub(super) async fn feed_watchdog(gateway: Arc<Gateway>, workers: Arc<Workers>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        let gateway = gateway.clone();
        if workers.run_on_each(move || drop(gateway.measured_views())).await {
            notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(limit / 4).await;
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn an_abstract_socket_is_notified() {
        let name = format!("dio-test-{}", std::process::id());
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        let (manager, mut message) = (UnixDatagram::bind_addr(&address).unwrap(), [0; 64]);
        send(format!("@{name}").as_ref(), &[NotifyState::Ready]).unwrap();
        let size = manager.recv(&mut message).unwrap();
        assert_eq!(&message[..size], b"READY=1\n");
    }
}
