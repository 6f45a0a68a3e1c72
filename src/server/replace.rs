//! `dio upgrade`: hands this process's work to a successor, and steps down.

use std::sync::atomic::Ordering::Relaxed;

use super::change_error::ChangeError;
use super::control::Upgraded;
use super::supervisor::{ProcessPhase, Supervisor};
use super::systemd;
use super::upgrade::{Handover, start_successor};
use crate::journal::{EventKind, Level};

pub(super) async fn run(supervisor: &Supervisor) -> Result<Upgraded, ChangeError> {
    let mut phase = supervisor.turn().await?;
    let gateway = &supervisor.gateway;
    gateway.handing_over.store(true, Relaxed);
    gateway.router.switcher().stand_back(true);
    let (sockets, control) = (&supervisor.listening.sockets, supervisor.control.as_ref());
    let handover = Handover { gateway, sockets, control };
    match start_successor(&supervisor.command_line, &handover).await {
        Ok((upgraded, control)) => {
            *phase = ProcessPhase::Replaced(upgraded.pid, control);
            supervisor.step_down();
            systemd::succeeded_by(upgraded.pid);
            log::info!("upgraded: pid {} runs dio {}", upgraded.pid, upgraded.version);
            Ok(upgraded)
        }
        Err(error) => {
            gateway.handing_over.store(false, Relaxed);
            gateway.router.switcher().stand_back(false);
            gateway.note_change("upgrade", Some(error.to_string()));
            gateway.note(
                EventKind::Upgrade,
                Level::Error,
                &format!("upgrade failed, still serving: {error}"),
            );
            Err(error.into())
        }
    }
}
