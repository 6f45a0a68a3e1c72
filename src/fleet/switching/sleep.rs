//! The calls by which an engine's own routes rest and wake it. `engines` says what they are.

use std::time::Duration;

use super::notes::EngineNote;
use super::output::tail;
use super::processes::Processes;
use crate::config::{BackendSpec, untagged};
use crate::engines::{self, Asking, Loading, ModelFacts, ModelSleep, Post, Sleep};
use crate::fleet::CallError;
use crate::fleet::client::EngineCall;
use crate::fleet::observer::Observer;
use crate::routing::{Sight, SwitchFailure};

/// An engine that is awake has made a token by then, even behind a long prompt.
const TRIAL_PATIENCE: Duration = Duration::from_secs(15);

pub(super) struct Sleeper<'a> {
    observer: &'a Observer,
    routes: &'static Sleep,
}

impl<'a> Sleeper<'a> {
    /// Call once it has been discovered.
    pub(super) fn of(observer: &'a Observer) -> Result<Self, SwitchFailure> {
        let engine = observer.engine().unwrap_or_default();
        let routes = engine.profile().sleep.as_ref();
        let cause =
            || format!("dio knows no routes by which the engine `{}` sleeps", engine.name());
        Ok(Self { observer, routes: routes.ok_or_else(|| SwitchFailure::new(cause()))? })
    }

    /// It holds a health check that generates until it wakes, and then counts itself as failed.
    pub(super) fn must_not_be_probed_asleep(&self) -> bool {
        matches!(self.routes, Sleep::Server(it) if matches!(it.ask, Asking::Trial(_)))
    }

    /// Its list says what is loaded, and so must be fresh.
    pub(super) fn goes_by_its_list(&self) -> bool {
        matches!(self.routes, Sleep::Models(_))
    }

    /// `believed` is whether it sleeps, as far as is known. The error says that it cannot sleep.
    pub(super) async fn sight(&self, believed: Option<bool>) -> Result<Sight, SwitchFailure> {
        let client = &self.observer.client;
        let server = match self.routes {
            Sleep::Server(server) => server,
            Sleep::Models(routes) => {
                let states = self.states(routes)?;
                let is_any = |state| states.iter().any(|(_, it)| *it == state);
                return Ok(match (is_any(Loading::Loaded), is_any(Loading::UnderWay)) {
                    (true, _) => Sight::Awake,
                    (false, true) => Sight::Starting,
                    (false, false) => Sight::Asleep,
                });
            }
        };
        Ok(match (&server.ask, believed) {
            (Asking::Page(path), _) => match client.get(path).await {
                Ok(reply) if reply.status() == 404 => return Err(self.lacks_routes()),
                Ok(reply) => {
                    engines::json(&reply)["is_sleeping"].as_bool().map_or(Sight::Unclear, sight_of)
                }
                Err(_) => Sight::Unclear,
            },
            (Asking::Trial(_), Some(is_asleep)) => sight_of(is_asleep),
            (Asking::Trial(path), None) => {
                match client
                    .call(&EngineCall { timeout: TRIAL_PATIENCE, ..EngineCall::get(path) })
                    .await
                {
                    Ok(reply) if reply.status().is_success() => Sight::Awake,
                    Ok(_) => Sight::Starting,
                    Err(CallError::TimedOut) => Sight::Asleep,
                    Err(_) => Sight::Unclear,
                }
            }
        })
    }

    pub(super) async fn sleep(&self) -> Result<(), SwitchFailure> {
        match self.routes {
            Sleep::Server(server) => self.post(&server.sleep, server.sleep.body).await,
            Sleep::Models(routes) => {
                for (model, state) in self.states(routes)? {
                    if matches!(state, Loading::Loaded | Loading::UnderWay) {
                        self.post(&routes.unload, &routes.unload.body_for(&model)).await?;
                    }
                }
                Ok(())
            }
        }
    }

    /// `wanted` is a model that it has.
    pub(super) async fn wake(
        &self,
        wanted: Option<&str>,
        processes: &Processes,
    ) -> Result<(), SwitchFailure> {
        let (client, spec) = (&self.observer.client, self.observer.client.spec());
        let server = match self.routes {
            Sleep::Server(server) => server,
            Sleep::Models(routes) => {
                for (model, state) in self.to_load(routes, wanted)? {
                    if matches!(state, Loading::NotLoaded | Loading::Failed) {
                        self.load(routes, &model).await?;
                    }
                }
                return Ok(());
            }
        };
        let mut steps = std::slice::from_ref(&server.wake);
        if let Some((is_deep, way_back)) = server.deep {
            let page = client.get(spec.metrics_path.as_deref().unwrap_or("/metrics")).await;
            if page.is_ok_and(|page| is_deep(&page))
                || processes.age_of_note(spec, EngineNote::NeedsReload).is_some()
            {
                processes.set_note(spec, EngineNote::NeedsReload, true);
                steps = way_back;
            }
        }
        for step in steps {
            self.post(step, step.body).await?;
        }
        processes.set_note(spec, EngineNote::NeedsReload, false);
        Ok(())
    }

    /// Whether a wake has loaded all that it was to. A server that sleeps whole has.
    pub(super) fn has_loaded(&self, wanted: Option<&str>) -> Result<bool, SwitchFailure> {
        let Sleep::Models(routes) = self.routes else { return Ok(true) };
        let states = self.to_load(routes, wanted)?;
        match states.iter().any(|(_, state)| *state == Loading::Failed) {
            true => Err(SwitchFailure::new("it could not load its model")),
            false => Ok(states.iter().all(|(_, state)| *state == Loading::Loaded)),
        }
    }

    async fn load(&self, routes: &ModelSleep, model: &str) -> Result<(), SwitchFailure> {
        let mut first_failure = None;
        for route in routes.load {
            match self.post(route, &route.body_for(model)).await {
                Ok(()) => return Ok(()),
                Err(failure) => _ = first_failure.get_or_insert(failure),
            }
        }
        first_failure.map_or(Ok(()), Err)
    }

    /// The models that the config names, or else the wanted one.
    fn to_load(
        &self,
        routes: &ModelSleep,
        wanted: Option<&str>,
    ) -> Result<Vec<(String, Loading)>, SwitchFailure> {
        let mut states = self.states(routes)?;
        if own_names(self.observer.client.spec()).next().is_none() {
            let at = states
                .iter()
                .position(|(name, _)| wanted.is_none_or(|it| untagged(it) == untagged(name)));
            states = Vec::from_iter(at.map(|at| states.swap_remove(at)));
        }
        if states.is_empty() {
            Err(SwitchFailure::new("it does not list its model"))
        } else {
            Ok(states)
        }
    }

    /// Of this backend's models, since another backend may have the others at the same address.
    fn states(&self, routes: &ModelSleep) -> Result<Vec<(String, Loading)>, SwitchFailure> {
        let (facts, spec) =
            (self.observer.facts().unwrap_or_default(), self.observer.client.spec());
        let is_own = |model: &&ModelFacts| {
            let is_it = |own: &String| {
                let mut names = model.aliases.iter().chain([&model.name]);
                names.any(|name| untagged(name).eq_ignore_ascii_case(untagged(own)))
            };
            own_names(spec).next().is_none() || own_names(spec).any(is_it)
        };
        let state = |model: &ModelFacts| Some((model.name.clone(), (routes.state)(model)?));
        let states = facts.models.iter().flatten().filter(is_own).map(state);
        states.collect::<Option<_>>().ok_or_else(|| self.lacks_routes())
    }

    async fn post(&self, route: &Post, body: &str) -> Result<(), SwitchFailure> {
        // The switch as a whole has a timeout.
        let call =
            EngineCall { timeout: Duration::MAX, ..EngineCall::post(route.path, body.as_bytes()) };
        let path = route.path.split('?').next().unwrap_or_default();
        match self.observer.client.call(&call).await {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) if reply.status() == 404 && !self.goes_by_its_list() => {
                Err(self.lacks_routes())
            }
            Ok(reply) => Err(SwitchFailure {
                cause: format!("{path} answers {}", reply.status()),
                output: tail(&String::from_utf8_lossy(reply.body())),
            }),
            Err(error) => Err(SwitchFailure::new(format!("{path} got no answer ({error})"))),
        }
    }

    fn lacks_routes(&self) -> SwitchFailure {
        let options = match self.routes {
            Sleep::Server(it) => it.options,
            Sleep::Models(it) => it.options,
        };
        SwitchFailure::new(format!("it has no routes for sleep; start it with {options}"))
    }
}

fn sight_of(is_asleep: bool) -> Sight {
    if is_asleep { Sight::Asleep } else { Sight::Awake }
}

/// What the config says that it serves, by the engine's own names.
fn own_names(spec: &BackendSpec) -> impl Iterator<Item = &String> {
    let named = spec.models.iter().map(|name| spec.model_names.get(name).unwrap_or(name));
    named.chain(spec.model_names.values().filter(|_| spec.models.is_empty()))
}
