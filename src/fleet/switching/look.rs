//! Finds out whether an engine on demand is awake, asleep or gone. It changes nothing there.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::notes::EngineNote;
use super::sleep::Sleeper;
use crate::config::OnDemand;
use crate::engines::{MODELS_PATH, Probe};
use crate::fleet::CallError;
use crate::fleet::Fleet;
use crate::fleet::observer::Observer;
use crate::routing::{Backend, BeingSwitched, Sight};

impl Fleet {
    /// Takes a look, and reports what it finds. Returns the probe that was a part of it.
    pub(in crate::fleet) async fn look_and_report(
        &self,
        observer: &Arc<Observer>,
    ) -> Option<Probe> {
        let backend = self.router.backend(observer.id())?;
        let (how, began) = (observer.client.spec().on_demand.as_ref()?, self.clock.now());
        let believed =
            self.router.switcher().before_look(&backend, began).map_err(|BeingSwitched| ()).ok()?;
        let (mut sight, probe) = self.look(observer, &backend, how, believed).await?;
        let waking_for = || self.processes.age_of_note(observer.client.spec(), EngineNote::Waking);
        if sight == Sight::Asleep && waking_for().is_some_and(|it| it < how.start_timeout) {
            sight = Sight::Starting;
        }
        let sight = self.processes.mismatch(&backend).unwrap_or(sight);
        let is_current =
            self.router.switcher().report_sight(&backend, sight, began, self.clock.now());
        is_current.then_some(probe)
    }

    /// `believed` is whether it sleeps, as far as is known. `None` if the gateway could not ask.
    pub(super) async fn look(
        &self,
        observer: &Arc<Observer>,
        backend: &Arc<Backend>,
        how: &OnDemand,
        believed: Option<bool>,
    ) -> Option<(Sight, Probe)> {
        // Finding its process also has its output read.
        let process = how.run.as_ref().and_then(|_| self.processes.of(backend));
        let sleeper = || Sleeper::of(observer).ok().filter(|_| how.sleep);
        let is_shy = sleeper().is_some_and(|it| it.must_not_be_probed_asleep());
        if is_shy && believed == Some(true) && observer.client.get(MODELS_PATH).await.is_ok() {
            return Some((Sight::Asleep, Probe::Up));
        }
        let probe = observer.probe().await?;
        let sight = match &probe {
            Probe::Down(_) => {
                let starting_for =
                    self.processes.age_of_note(observer.client.spec(), EngineNote::Starting);
                match process.as_ref().map(|it| (it.runs(), it.exit())) {
                    Some((true, _)) => Sight::Starting,
                    Some((false, Some(exit))) => Sight::Exited(exit),
                    _ if starting_for.is_some_and(|it| it < how.start_timeout) => Sight::Starting,
                    _ => Sight::Silent,
                }
            }
            Probe::Slow => Sight::Unclear,
            Probe::Loading if !how.sleep || believed.is_some() => Sight::Starting,
            Probe::Up | Probe::Loading | Probe::Misconfigured(_) => {
                let is_due = observer.is_stale() || probe != Probe::Up;
                if is_due || sleeper().is_some_and(|it| it.goes_by_its_list()) {
                    let found = observer.discover().await;
                    self.report(observer, None);
                    match found {
                        Err(_) if probe == Probe::Loading => return Some((Sight::Starting, probe)),
                        Err(CallError::Misconfigured(why)) => {
                            return Some((Sight::Unclear, Probe::Misconfigured(why)));
                        }
                        Err(_) => return Some((Sight::Unclear, probe)),
                        Ok(()) => {}
                    }
                }
                if how.run.is_some()
                    && process.as_ref().is_none_or(|it| !it.runs())
                    && let Some(why) = taken_port(observer)
                {
                    return Some((Sight::Silent, Probe::Misconfigured(why)));
                }
                match (if how.sleep { ask(observer, believed).await } else { Sight::Awake }, &probe)
                {
                    (Sight::Awake, Probe::Loading) => Sight::Starting,
                    (Sight::Awake, Probe::Misconfigured(_)) => Sight::Unclear,
                    (sight, _) => sight,
                }
            }
        };
        if matches!(sight, Sight::Awake | Sight::Asleep) && how.start.is_some() {
            self.processes.set_note(observer.client.spec(), EngineNote::Starting, false);
        }
        Some((sight, probe))
    }
}

/// Of a server that dio did not start. Some engines answer for any name, with the wrong model.
fn taken_port(observer: &Observer) -> Option<String> {
    let facts = observer.facts()?;
    let (_, found) = observer.client.spec().lists_other_models(&facts)?;
    Some(format!("its port is taken by another server, which lists `{found}`"))
}

/// One that cannot sleep is awake, and the operator should know before its memory is needed.
async fn ask(observer: &Observer, believed: Option<bool>) -> Sight {
    let asked = async { Sleeper::of(observer)?.sight(believed).await };
    asked.await.unwrap_or_else(|failure| {
        if !observer.is_found_sleepless.swap(true, Relaxed) {
            log::warn!("backend {} cannot sleep: {}", observer.id(), failure.cause);
        }
        Sight::Awake
    })
}
