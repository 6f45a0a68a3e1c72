//! Carries out one wake or rest. Each step begins with a look, so a switch that another process left
//! half done is finished by the same code.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::hook;
use super::notes::EngineNote;
use super::output::EngineOutput;
use super::process::Process;
use super::sleep::Sleeper;
use crate::engines::{KEY_REJECTED, MODELS_PATH, Probe};
use crate::fleet::CallError;
use crate::fleet::Fleet;
use crate::fleet::observer::Observer;
use crate::routing::{Backend, Sight, Switch, SwitchEnd, SwitchFailure, SwitchStep};

/// An engine is asked again after this share of the time so far, and no sooner than this.
const POLLS_A_SWITCH: u32 = 100;
const SHORTEST_POLL: Duration = Duration::from_millis(10);
/// A container gets its address as it starts.
const POLLS_BETWEEN_LOOKUPS: u32 = 10;
/// A process's sockets close a moment before its end is known.
const END_AFTER_SILENCE: Duration = Duration::from_millis(200);
const CALL_OFF_EVERY: Duration = Duration::from_millis(100);
/// A server that sleeps whole answers the call when it is done, or just before.
const SLEEP_AFTER_ANSWER: Duration = Duration::from_secs(10);
const END_BY_ANOTHER: Duration = Duration::from_secs(3);

struct SwitchRun<'a> {
    fleet: &'a Fleet,
    switch: &'a Switch,
    began: Instant,
    /// Of its `start` or `stop`.
    output: Arc<EngineOutput>,
}

pub(super) async fn carry_out(fleet: &Fleet, switch: &Switch) -> SwitchEnd {
    let job = SwitchRun { fleet, switch, began: Instant::now(), output: Arc::default() };
    let ended = match &switch.step {
        SwitchStep::Wake { model, is_asleep, neighbours } => {
            let wake =
                job.in_time("was not ready", job.wake(model.as_deref(), *is_asleep, neighbours));
            tokio::select! {
                ended = wake => ended,
                () = job.called_off() => Ok(SwitchEnd::CalledOff),
            }
        }
        SwitchStep::Rest { is_broken, is_by_hand } => job.rest(*is_broken, *is_by_hand).await,
    };
    fleet.processes.set_note(&switch.backend.member().spec, EngineNote::Waking, false);
    job.undo_start().await;
    match ended {
        Ok(end) => end,
        Err(failure) => {
            let is_rest = matches!(switch.step, SwitchStep::Rest { .. });
            let still_serves =
                is_rest && job.look(Some(false)).await.is_ok_and(|it| it.0 == Sight::Awake);
            SwitchEnd::Failed { failure, still_serves }
        }
    }
}

impl SwitchRun<'_> {
    async fn wake(
        &self,
        model: Option<&str>,
        is_asleep: bool,
        neighbours: &[Arc<Backend>],
    ) -> Result<SwitchEnd, SwitchFailure> {
        let (fleet, how) = (self.fleet, &self.switch.how);
        // Somebody else may have started one since the last look.
        let observers = Vec::from_iter(neighbours.iter().filter_map(|it| fleet.observer(&it.id)));
        let watched = observers.iter().filter(|it| !it.client.spec().down);
        join_all(watched.map(|it| fleet.look_and_report(it))).await;
        while fleet.end_orphans(&self.switch.backend.member().spec.devices) {
            self.pause().await;
        }
        let (mut believed, mut is_started, mut is_woken) =
            (is_asleep.then_some(true), false, false);
        for poll in 1.. {
            let (sight, probe) = self.look(believed).await?;
            let observer = self.observer()?;
            let sleeper = || Sleeper::of(&observer);
            let has_loaded =
                || sleeper().ok().filter(|_| how.sleep).map_or(Ok(true), |it| it.has_loaded(model));
            if let (Sight::Silent, Probe::Misconfigured(taken)) = (&sight, &probe) {
                return Err(SwitchFailure::new(taken));
            }
            let is_untouched = !is_started && !is_woken;
            match sight {
                Sight::Asleep | Sight::Silent | Sight::Exited(_)
                    if is_untouched && !fleet.router.switcher().has_room_for(self.switch) =>
                {
                    return Ok(SwitchEnd::NoRoom);
                }
                Sight::Awake if !is_woken && has_loaded().unwrap_or(true) => break,
                Sight::Awake | Sight::Asleep if !is_woken => {
                    fleet.processes.set_note(observer.client.spec(), EngineNote::Waking, true);
                    sleeper()?.wake(model, &fleet.processes).await?;
                    (believed, is_woken) = (Some(false), true);
                    continue;
                }
                Sight::Awake | Sight::Asleep if has_loaded()? && sight == Sight::Awake => break,
                Sight::Exited(exit) if is_started || is_woken => {
                    self.process().iter().for_each(|it| _ = it.take_exit());
                    return Err(exit);
                }
                Sight::Silent if is_woken => {
                    return Err(SwitchFailure::new("it stopped answering as it woke"));
                }
                Sight::Silent | Sight::Exited(_) if !is_started => {
                    self.start().await?;
                    (believed, is_started) = (Some(false), true);
                    continue;
                }
                // The process that left the mark may not have lived to run the command.
                Sight::Starting
                    if !is_started && how.start.is_some() && matches!(probe, Probe::Down(_)) =>
                {
                    let _ = self.start().await;
                    self.note_starting(true);
                    is_started = true;
                }
                _ if probe == Probe::Misconfigured(KEY_REJECTED.into()) => {
                    return Err(SwitchFailure::new(KEY_REJECTED));
                }
                _ if probe == Probe::Loading && is_woken => observer.help_recover().await,
                _ if matches!(probe, Probe::Down(_)) && poll % POLLS_BETWEEN_LOOKUPS == 0 => {
                    fleet.look_up_again(&self.switch.backend.id).await;
                }
                _ => {}
            }
            self.pause().await;
        }
        Ok(SwitchEnd::Awake)
    }

    async fn called_off(&self) {
        while !self.fleet.router.switcher().is_called_off(self.switch) && !self.has_left() {
            sleep(CALL_OFF_EVERY).await;
        }
    }

    fn has_left(&self) -> bool {
        !self.fleet.router.backends().iter().any(|it| it.is(&self.switch.backend))
    }

    /// No plan will rest an engine whose backend was removed while dio started it.
    async fn undo_start(&self) {
        let (spec, how) = (&self.switch.backend.member().spec, &self.switch.how);
        let was_started = self.fleet.processes.age_of_note(spec, EngineNote::Starting).is_some();
        if let Some(stop) = how.stop.as_ref().filter(|_| was_started && self.has_left()) {
            let stopping = hook::run(stop, "stop", spec, &self.output);
            if let Err(failure) = self.in_time("had not stopped", stopping).await {
                log::warn!("backend {} was removed as it started; {}", spec.id, failure.cause);
            }
            self.note_starting(false);
        }
    }

    async fn start(&self) -> Result<(), SwitchFailure> {
        let Switch { backend, how, .. } = self.switch;
        self.fleet.processes.set_note(&backend.member().spec, EngineNote::NeedsReload, false);
        match (&how.run, &how.start) {
            (Some(command), _) => {
                self.fleet.processes.start(backend, command).map_err(|error| SwitchFailure {
                    cause: "its process could not be started".into(),
                    output: error.to_string(),
                })
            }
            (None, Some(start)) => {
                self.note_starting(true);
                hook::run(start, "start", &backend.member().spec, &self.output)
                    .await
                    .inspect_err(|_| self.note_starting(false))
            }
            (None, None) => Err(SwitchFailure::new("it does not answer, and has no `start`")),
        }
    }

    async fn rest(&self, is_broken: bool, is_by_hand: bool) -> Result<SwitchEnd, SwitchFailure> {
        let how = &self.switch.how;
        if how.sleep && !(is_broken && how.can_stop()) {
            match self.in_time("was not asleep", self.fall_asleep(is_broken)).await {
                Ok(true) => return Ok(SwitchEnd::Asleep),
                Ok(false) if !how.can_stop() => return Ok(SwitchEnd::Stopped),
                Err(failure) if !how.can_stop() => return Err(failure),
                Ok(false) => {}
                Err(failure) => log::warn!(
                    "backend {} is stopped, as it would not sleep: {}",
                    self.switch.backend.id,
                    failure.cause
                ),
            }
        }
        self.in_time("had not stopped", self.stop(is_broken, is_by_hand)).await
    }

    /// Returns false if nothing is there to sleep.
    async fn fall_asleep(&self, is_broken: bool) -> Result<bool, SwitchFailure> {
        match self.look(Some(false)).await? {
            (_, Probe::Down(_)) => return Ok(false),
            // A wake that failed may hold memory, whatever the engine says.
            (Sight::Asleep, _) if !is_broken => return Ok(true),
            _ => {}
        }
        let observer = self.observer()?;
        let sleeper = Sleeper::of(&observer)?;
        sleeper.sleep().await?;
        let answered = Instant::now();
        let is_overdue = || !sleeper.goes_by_its_list() && answered.elapsed() > SLEEP_AFTER_ANSWER;
        loop {
            match self.look(Some(true)).await? {
                (Sight::Asleep, _) => return Ok(true),
                (_, Probe::Down(_)) => return Ok(false),
                (Sight::Awake, _) if is_overdue() => {
                    return Err(SwitchFailure::new("it agreed to sleep, but is still awake"));
                }
                _ => self.pause().await,
            }
        }
    }

    async fn stop(&self, is_broken: bool, is_by_hand: bool) -> Result<SwitchEnd, SwitchFailure> {
        let (Switch { backend, how, .. }, process) = (self.switch, self.process());
        let mut exit = None;
        if let Some(process) = &process {
            if is_broken {
                process.ends_within(END_AFTER_SILENCE).await;
            }
            process.expect_end();
            exit = process.take_exit();
        }
        let stopped = match &how.stop {
            Some(stop) => hook::run(stop, "stop", &backend.member().spec, &self.output).await,
            None => Err(SwitchFailure::new(
                "no gateway with this runtime_dir started the process at its address, and it has no `stop`",
            )),
        };
        if let Some(process) = process.filter(|it| it.runs()) {
            if !process.end().await {
                return Err(SwitchFailure {
                    cause: "its process does not end; one that leaves the foreground needs `start` and `stop`".into(),
                    output: process.output.tail(),
                });
            }
        } else if let Err(failure) = stopped {
            // Another gateway may keep its process, and be ending it.
            while how.stop.is_none()
                && self.began.elapsed() < END_BY_ANOTHER
                && self.answers().await?
            {
                self.pause().await;
            }
            // A `stop` may fail because the engine is gone already. But one that was started and has
            // never answered may be silent with its memory taken, which only the operator can tell.
            let is_unaccounted = self
                .fleet
                .processes
                .age_of_note(&backend.member().spec, EngineNote::Starting)
                .is_some();
            if self.answers().await? || (is_unaccounted && !is_by_hand) {
                return Err(failure);
            }
        }
        while self.answers().await? {
            self.pause().await;
        }
        self.note_starting(false);
        self.observer()?.note_stopped();
        Ok(exit.map_or(SwitchEnd::Stopped, SwitchEnd::Exited))
    }

    /// A proxy in front of it answers for itself.
    async fn answers(&self) -> Result<bool, SwitchFailure> {
        Ok(match self.observer()?.client.get(MODELS_PATH).await {
            Ok(reply) => !matches!(reply.status().as_u16(), 502 | 504),
            Err(error) => !matches!(error, CallError::Unreachable(_)),
        })
    }

    async fn look(&self, believed: Option<bool>) -> Result<(Sight, Probe), SwitchFailure> {
        let Switch { backend, how, .. } = self.switch;
        let found = self.fleet.look(&self.observer()?, backend, how, believed).await;
        Ok(found.unwrap_or((Sight::Unclear, Probe::Slow)))
    }

    /// `lapse` completes "it … after so long".
    async fn in_time<T>(
        &self,
        lapse: &str,
        work: impl Future<Output = Result<T, SwitchFailure>>,
    ) -> Result<T, SwitchFailure> {
        let limit = self.switch.how.start_timeout;
        timeout(limit, work).await.unwrap_or_else(|_| {
            Err(SwitchFailure {
                cause: format!("it {lapse} after {}", humantime::format_duration(limit)),
                output: self.process().map_or_else(|| self.output.tail(), |it| it.output.tail()),
            })
        })
    }

    async fn pause(&self) {
        sleep((self.began.elapsed() / POLLS_A_SWITCH).max(SHORTEST_POLL)).await;
    }

    fn note_starting(&self, is_set: bool) {
        self.fleet.processes.set_note(
            &self.switch.backend.member().spec,
            EngineNote::Starting,
            is_set,
        );
    }

    fn process(&self) -> Option<Arc<Process>> {
        self.switch.how.run.as_ref().and_then(|_| self.fleet.processes.of(&self.switch.backend))
    }

    /// A reload or a new address replaces it, and may rename the backend.
    fn observer(&self) -> Result<Arc<Observer>, SwitchFailure> {
        let id = self.switch.backend.member().spec.id.clone();
        let is_member =
            self.fleet.router.backend(&id).is_some_and(|it| it.is(&self.switch.backend));
        let observer = self.fleet.observer(&id).filter(|_| is_member);
        observer.ok_or_else(|| SwitchFailure::new("it has left the fleet"))
    }
}
