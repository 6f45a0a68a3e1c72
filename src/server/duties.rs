//! What a serving process does: it answers signals and commands, and does its chores, until it ends.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use super::supervisor::Supervisor;
use super::upgrade::Predecessor;
use super::{commands, reload, replace, systemd};
use crate::disk;
use crate::journal::{EventKind, Level};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// Signals that would otherwise kill a process that is still starting.
pub(super) struct Signals {
    reload: Signal,
    reopen: Signal,
    upgrade: Signal,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        // With this caught, a write beyond the limit on a file's size fails as on a full disk.
        let _ = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        Ok(Self {
            reload: signal(SignalKind::hangup())?,
            reopen: signal(SignalKind::user_defined1())?,
            upgrade: signal(SignalKind::user_defined2())?,
        })
    }
}

impl Supervisor {
    /// Returns when the process should exit.
    pub(super) async fn run(
        self: Arc<Self>,
        signals: Signals,
        predecessor: Option<Predecessor>,
    ) -> io::Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let (mut terminate, mut quit) =
            (signal(SignalKind::terminate())?, signal(SignalKind::quit())?);
        self.gateway.ready.store(true, Relaxed);
        if let Some(socket) = &self.control {
            tokio::spawn(commands::serve(self.clone(), socket.publish()?));
        }
        super::announce(&self.listening.sockets, self.control.as_ref());
        let this = format!("dio {}, pid {}", env!("CARGO_PKG_VERSION"), std::process::id());
        if let Some(predecessor) = predecessor {
            self.gateway.note(EventKind::Upgrade, Level::Info, &format!("{this}, has taken over"));
            predecessor.take_over(self.control.as_ref()).await;
            self.gateway.router.switcher().stand_back(false);
            let _turn = self.turn().await;
            self.state.finish_take_over().await;
        } else {
            if self.gateway.journal.shows_a_crash() {
                self.gateway.note(
                    EventKind::Stop,
                    Level::Warn,
                    "the last process crashed or was killed",
                );
            }
            self.gateway.note(EventKind::Start, Level::Info, &format!("{this}, has started"));
            systemd::ready();
        }
        let workers = self.listening.workers.clone();
        let watchdog = tokio::spawn(systemd::feed_watchdog(self.gateway.clone(), workers));
        tokio::spawn(self.clone().answer_signals(signals));
        tokio::spawn(self.clone().forget_the_silent());
        tokio::spawn(self.clone().watch_files());
        tokio::spawn(self.clone().save_regularly());
        tokio::spawn(self.clone().keep_facts_saved());

        let orderly = async {
            tokio::select! {
                biased;
                () = self.replaced.notified() => watchdog.abort(),
                _ = terminate.recv() => self.stop().await,
                _ = quit.recv() => self.stop().await,
            }
            self.drain().await;
        };
        tokio::select! {
            () = orderly => {}
            _ = interrupt.recv() => self.gateway.note(EventKind::Stop, Level::Info, "interrupted"),
        }
        self.finish().await
    }

    async fn answer_signals(self: Arc<Self>, mut signals: Signals) {
        loop {
            // Both log their own results.
            tokio::select! {
                _ = signals.reload.recv() => drop(reload::run(&self).await),
                _ = signals.upgrade.recv() => drop(replace::run(&self).await),
                _ = signals.reopen.recv() => {
                    let gateway = self.gateway.clone();
                    let reopened = disk::run(move || gateway.telemetry.reopen_logs()).await;
                    if let Err(error) = reopened.flatten() {
                        log::error!("cannot reopen the log: {error}");
                    }
                }
            }
        }
    }

    async fn forget_the_silent(self: Arc<Self>) {
        loop {
            sleep(LOOK_INTERVAL).await;
            self.gateway.forget_the_silent();
        }
    }

    async fn watch_files(self: Arc<Self>) {
        loop {
            sleep(LOOK_INTERVAL).await;
            if self.gateway.settings().watch && !*self.stop_accepting.borrow() {
                let changed =
                    tokio::task::block_in_place(|| self.config_watcher.lock().has_changed());
                if changed {
                    let _ = reload::run(&self).await;
                }
            }
        }
    }

    async fn save_regularly(self: Arc<Self>) {
        loop {
            sleep(SAVE_INTERVAL).await;
            // A scrape does this too, but there may be none.
            self.gateway.drop_stale_series();
            if let Ok(_turn) = self.turn().await {
                self.state.save_caches().await;
            }
        }
    }

    /// Marks also come from other gateways, and go with a backend. And what could not be saved is
    /// tried again.
    async fn keep_facts_saved(self: Arc<Self>) {
        loop {
            sleep(LOOK_INTERVAL).await;
            // It takes no turn, since a slow disk must not hold up a reload.
            if !self.gateway.handing_over.load(Relaxed) {
                // A failure shows in the status.
                let _ = self.gateway.save_marks().await;
            }
            if self.state.is_unsettled()
                && let Ok(_turn) = self.turn().await
            {
                self.state.place().await;
            }
        }
    }
}
