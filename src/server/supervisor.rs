//! The phases of a process: whose turn it is to change it, and how it stops and drains.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, kill_process};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::change_error::ChangeError;
use super::control::{self, ControlRequest, ControlSocket, RoundReply};
use super::services::Listening;
use super::state::State;
use super::systemd;
use super::upgrade::{CommandLine, EarlierProcesses};
use super::watch::ConfigWatcher;
use crate::cluster::ROUND;
use crate::config::{Inputs, Settings, Sources};
use crate::gateway::Gateway;
use crate::journal::{EventKind, Level};

/// A client that has just been answered is the one most likely to reuse its connection.
const QUIET_BEFORE_EXIT: Duration = Duration::from_millis(250);
/// By then a replaced process has had word of the engines from its successor.
const SUCCESSOR_HEARD: Duration = Duration::from_secs(3);
/// Time for busy clients to be told `Connection: close` after an upgrade.
const LINGER: Duration = Duration::from_secs(1);
const LONGEST_CUT: Duration = Duration::from_secs(2);

pub(super) struct Supervisor {
    pub(super) gateway: Arc<Gateway>,
    pub(super) sources: Sources,
    /// Without its pools: one that a reload removes stays for as long as anything holds it.
    pub(super) started_with: Settings,
    pub(super) command_line: CommandLine,
    pub(super) listening: Listening,
    pub(super) control: Option<ControlSocket>,
    pub(super) config_watcher: Mutex<ConfigWatcher>,
    pub(super) state: State,
    pub(super) earlier: EarlierProcesses,
    /// Locked by a reload, an upgrade, a drain mark or a save, so that they take turns.
    phase: tokio::sync::Mutex<ProcessPhase>,
    pub(super) replaced: Notify,
    pub(super) stop_accepting: watch::Sender<bool>,
}

#[derive(Clone, PartialEq)]
pub(super) enum ProcessPhase {
    Serving,
    Stopping,
    /// By this process, which has this control socket.
    Replaced(u32, Option<PathBuf>),
}

impl Supervisor {
    pub(super) fn new(
        gateway: Arc<Gateway>,
        state: State,
        sources: Sources,
        inputs: Inputs,
        listening: Listening,
        control: Option<ControlSocket>,
        stop_accepting: watch::Sender<bool>,
    ) -> Arc<Self> {
        Arc::new(Self {
            started_with: Settings {
                upstreams: Default::default(),
                ..(*gateway.settings()).clone()
            },
            state,
            earlier: EarlierProcesses::default(),
            gateway,
            sources,
            command_line: CommandLine::of_this_process(),
            listening,
            control,
            config_watcher: Mutex::new(ConfigWatcher::new(inputs)),
            phase: tokio::sync::Mutex::new(ProcessPhase::Serving),
            replaced: Notify::new(),
            stop_accepting,
        })
    }

    /// The turn to change something, which a process on its way out no longer gives.
    pub(super) async fn turn(
        &self,
    ) -> Result<tokio::sync::MutexGuard<'_, ProcessPhase>, ChangeError> {
        let phase = self.phase.lock().await;
        match *phase {
            ProcessPhase::Serving => Ok(phase),
            ProcessPhase::Stopping => Err(ChangeError::Stopping),
            ProcessPhase::Replaced(..) => Err(ChangeError::Replaced),
        }
    }

    /// Leaves new connections to the process that took over.
    pub(super) fn step_down(&self) {
        self.close_listeners();
        self.replaced.notify_one();
    }

    fn close_listeners(&self) {
        self.gateway.closing.store(true, Relaxed);
        self.stop_accepting.send_replace(true);
    }

    pub(super) async fn stop(self: &Arc<Self>) {
        self.gateway.ready.store(false, Relaxed);
        match &mut *self.phase.lock().await {
            // The signal came during an upgrade, and meant the gateway as a whole.
            ProcessPhase::Replaced(successor, _) => {
                let pid = i32::try_from(*successor).ok().and_then(Pid::from_raw);
                let _ = pid.map(|pid| kill_process(pid, rustix::process::Signal::TERM));
                return;
            }
            phase => *phase = ProcessPhase::Stopping,
        }
        systemd::stopping();
        self.gateway.announce_stop();
        self.gateway.note(EventKind::Stop, Level::Info, "stopping, on a signal");
        // In case the drain ends in a KILL.
        let this = self.clone();
        tokio::spawn(async move { this.state.save_caches().await });
        sleep(self.gateway.settings().shutdown_delay).await;
        self.remove_listener_files();
        if !self.earlier.is_awaited() {
            self.remove_control_files();
        }
        self.close_listeners();
    }

    pub(super) async fn drain(&self) {
        let phase = self.phase.lock().await.clone();
        log::info!("draining {} open requests", self.gateway.open_requests());
        let linger = if phase == ProcessPhase::Stopping { Duration::ZERO } else { LINGER };
        let quiet = async {
            let (start, mut last_busy) = (Instant::now(), Instant::now());
            while last_busy.elapsed() < QUIET_BEFORE_EXIT || start.elapsed() < linger {
                sleep(Duration::from_millis(10)).await;
                if linger > Duration::ZERO && start.elapsed() > SUCCESSOR_HEARD {
                    self.gateway.router.switcher().stand_back_for_successor();
                }
                let owes_a_switch =
                    linger > Duration::ZERO && self.gateway.router.switcher().is_switching();
                if self.gateway.open_requests() > 0 || self.earlier.is_awaited() || owes_a_switch {
                    last_busy = Instant::now();
                }
            }
            if linger.is_zero() {
                self.gateway.fleet.withdraw_processes().await;
            }
        };
        let grace = self.gateway.settings().shutdown_grace;
        let drained = tokio::select! {
            drained = timeout(grace, quiet) => drained.is_ok(),
            () = self.trade_bulletins(phase) => true,
        };
        if let (false, open @ 1..) = (drained, self.gateway.open_requests()) {
            log::warn!("shutdown_grace is over; cutting {open} open requests");
        }
    }

    /// With whichever process now answers on the control socket. A round that fails is like one
    /// that the store has missed: all counts are soon told again.
    async fn trade_bulletins(&self, phase: ProcessPhase) {
        let ProcessPhase::Replaced(successor, Some(socket)) = phase else {
            return std::future::pending().await;
        };
        loop {
            let (bulletins, stories) =
                (self.gateway.news_for(successor), self.gateway.journal.take_news());
            let request = ControlRequest::Round { pid: std::process::id(), bulletins, stories };
            if let Ok(RoundReply { bulletins, database }) =
                control::ask(&socket, &request, LINGER).await
            {
                self.gateway.hear(bulletins, None);
                if let Some(location) =
                    database.filter(|it| self.gateway.facts.health().location.as_ref() != Some(it))
                {
                    // A failure is tried again, and told at the exit.
                    let _ = self.gateway.facts.move_to(location).await;
                }
            }
            sleep(ROUND.as_duration()).await;
        }
    }

    /// Fails if facts that were to last are lost.
    pub(super) async fn finish(&self) -> io::Result<()> {
        let gateway = &self.gateway;
        // Busy means an upgrade under way, whose new process may own the files by now.
        let phase = timeout(LINGER, self.phase.lock()).await;
        if let Ok(ProcessPhase::Serving) = phase.as_deref() {
            self.remove_listener_files();
            gateway.announce_stop();
        }
        self.cut_requests().await;
        gateway.trade_stakes(true).await;
        gateway.save_events();
        // What fails here fails again below, and is told there.
        let _ = gateway.facts.flush().await;
        if let Ok(ProcessPhase::Serving | ProcessPhase::Stopping) = phase.as_deref() {
            self.remove_control_files();
            let _ = gateway.save_marks().await;
            self.state.save_caches().await;
        }
        gateway.bid_farewell().await;
        let lasting = gateway.facts.health().location.filter(|it| it.lasts);
        let closed = gateway.facts.close().await;
        gateway.fleet.end_processes().await;
        gateway.telemetry.flush();
        match lasting.zip(closed.err()) {
            Some((it, why)) => Err(io::Error::other(format!(
                "the latest usage and owners are lost: cannot write the database {}: {why}",
                it.path.display()
            ))),
            None => Ok(()),
        }
    }

    /// A request books its usage as it is dropped.
    async fn cut_requests(&self) {
        self.close_listeners();
        let start = Instant::now();
        while self.gateway.open_requests() > 0 && start.elapsed() < LONGEST_CUT {
            self.listening.workers.cut_connections();
            sleep(Duration::from_millis(5)).await;
        }
    }

    fn remove_listener_files(&self) {
        for path in self.listening.sockets.iter().filter_map(|socket| socket.unix_path()) {
            let _ = std::fs::remove_file(path);
        }
    }

    fn remove_control_files(&self) {
        if let Some(control) = self.control.as_ref().filter(|it| it.has_its_name()) {
            self.state.remove_passing();
            let _ = std::fs::remove_file(control.path());
        }
    }
}

impl Drop for Supervisor {
    /// Pingora's listeners log an error if their signal goes away without having been set.
    fn drop(&mut self) {
        self.close_listeners();
    }
}
