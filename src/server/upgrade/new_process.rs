//! The new process's side of an upgrade.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, RawFd};

use pingora::server::Fds;

use super::messages::{HandedState, Offer, TRANSFER_VARIABLE, UpgradeStep};
use crate::config::Guards;
use crate::gateway::AddedBackend;
use crate::server::control::{Channel, ControlSocket};
use crate::server::listen::sockets::{Socket, SocketName};

/// The process that this one replaces.
pub(in crate::server) struct Predecessor {
    channel: Channel,
    transfer: String,
}

#[derive(Default)]
pub(in crate::server) struct Inheritance {
    pub(in crate::server) sockets: Vec<(SocketName, RawFd)>,
    pub(in crate::server) added: Vec<AddedBackend>,
    pub(in crate::server) guards: Option<Guards>,
}

impl Predecessor {
    pub(in crate::server) fn from_env() -> io::Result<Option<Self>> {
        let Some(transfer) = std::env::var_os(TRANSFER_VARIABLE) else { return Ok(None) };
        let channel = Channel::from_std(io::stdin().as_fd().try_clone_to_owned()?.into())?;
        Ok(Some(Self { channel, transfer: transfer.to_string_lossy().into_owned() }))
    }

    pub(in crate::server) async fn inherit(&mut self) -> io::Result<Inheritance> {
        self.channel.send(&UpgradeStep::Hello { has_database: true }).await?;
        let mut fds = Fds::new();
        fds.get_from_sock(self.transfer.as_str())
            .map_err(|error| io::Error::other(format!("cannot receive the sockets: {error}")))?;
        let Offer { sockets, added, guards } = self.channel.receive().await?;
        let sockets = sockets.into_iter().enumerate();
        let sockets = sockets.filter_map(|(i, name)| Some((name, *fds.get(&i.to_string())?)));
        Ok(Inheritance { sockets: sockets.collect(), added, guards })
    }

    pub(in crate::server) async fn state(&mut self) -> io::Result<HandedState> {
        self.channel.send(&UpgradeStep::WantState).await?;
        self.channel.receive().await.map_err(|error| {
            io::Error::other(format!("cannot take over the state ({error}); restart instead"))
        })
    }

    pub(in crate::server) async fn take_over(mut self, control: Option<&ControlSocket>) {
        let version = env!("CARGO_PKG_VERSION").into();
        let control = control.map(|socket| socket.path().to_owned());
        if self.channel.send(&UpgradeStep::Ready { version, control }).await.is_err() {
            log::warn!("the old process is gone already");
        }
    }

    pub(in crate::server) async fn report_failure(&mut self, reason: &str) {
        let _ = self.channel.send(&UpgradeStep::Failed { reason: reason.into() }).await;
    }
}

impl Inheritance {
    /// Connections to a listener that the new config dropped would otherwise wait for ever.
    pub(in crate::server) fn close_unused(&self, used: &[Socket]) {
        let mut unused = Fds::new();
        for (name, fd) in &self.sockets {
            if used.iter().all(|socket| socket.fd != Some(*fd)) {
                unused.add(name.bound.clone(), *fd);
            }
        }
        unused.close_unclaimed(&HashSet::new());
    }
}
