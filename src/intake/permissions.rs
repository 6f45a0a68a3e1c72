//! A client as it asks the fleet: which models it may use, and on what terms.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName};

use crate::access::Identity;
use crate::api::Problem;
use crate::config::{ClientId, ClientSpec, Passthrough, Person, Priority, Settings};
use crate::model::Millis;
use crate::routing::{Backend, Pool, Replica, RequestedBudget, Rights, Router, Sender};

const PRIORITY: HeaderName = HeaderName::from_static("x-dio-priority");
const BUDGET: HeaderName = HeaderName::from_static("x-dio-budget-ms");

#[derive(Clone, Copy)]
pub(crate) struct Permissions<'a> {
    pub(crate) router: &'a Router,
    /// Those of the pool that is asked.
    pub(crate) settings: &'a Settings,
    /// `None` is the unnamed one.
    pub(crate) client: Option<&'a ClientSpec>,
    pub(crate) person: Option<&'a Person>,
}

impl<'a> Permissions<'a> {
    pub(crate) fn new(router: &'a Router, settings: &'a Settings, who: &'a Identity) -> Self {
        Self { router, settings, client: who.client.as_deref(), person: who.person.as_deref() }
    }
}

impl Permissions<'_> {
    pub(super) fn owner(self) -> ClientId {
        self.person.map_or(Sender::of(self.client).owner, |person| person.owner)
    }

    /// Those of the request's pool, which are all that it may learn of.
    pub(crate) fn backends(self) -> Vec<Arc<Backend>> {
        self.router.backends_of(self.settings)
    }

    /// Whether there are clients to keep apart. The unnamed one is then one of them.
    pub(crate) fn is_guarded(self) -> bool {
        !self.settings.clients.is_empty()
    }

    pub(crate) fn passthrough(self) -> Passthrough {
        let usual = if self.client.is_some() { Passthrough::Known } else { Passthrough::On };
        self.settings.passthrough.unwrap_or(usual)
    }

    /// A header can lower the client's priority, and never raise it.
    pub(crate) fn sender(self, headers: &HeaderMap) -> Result<Sender, Problem> {
        let parse = |text: &str| Priority::parse(text).ok();
        let asked = parsed_header(headers, &PRIORITY, "`interactive` or `batch`", parse)?;
        let sender = Sender::of(self.client);
        Ok(Sender {
            priority: asked.map_or(sender.priority, |it| it.max(sender.priority)),
            owner: self.owner(),
            ..sender
        })
    }

    /// A header can tighten a named client's budget, and never loosen it.
    pub(super) fn budget(
        self,
        headers: &HeaderMap,
        sender: Sender,
    ) -> Result<RequestedBudget, Problem> {
        use RequestedBudget::{AtMost, Configured, Own, Unlimited};
        let asked = parsed_header(headers, &BUDGET, "milliseconds, or `none`", parse_budget)?;
        let own = match self.client.and_then(|client| client.slo_ms) {
            Some(Duration::ZERO) => Unlimited,
            Some(budget) => Own(budget.into()),
            None if sender.priority == Priority::Batch => Unlimited,
            None => Configured,
        };
        Ok(match (asked, own) {
            (Some(asked), _) if self.client.is_none() => asked,
            (Some(Own(asked)), Own(own)) => Own(asked.min(own)),
            (Some(Own(asked)), Configured) => AtMost(asked),
            (Some(Own(asked)), _) => Own(asked),
            _ => own,
        })
    }

    pub(super) fn resumes_agents(self) -> bool {
        let Settings { resume_agents, resume, retries, .. } = *self.settings;
        self.client.and_then(|client| client.resume_agents).unwrap_or(resume_agents)
            && resume
            && retries
    }

    pub(crate) fn controls_engines(self) -> bool {
        self.client.is_none_or(|client| client.allow_engine_control)
    }

    /// `pool` is what `name` means, if it means any.
    pub(crate) fn may_use(self, name: Option<&str>, pool: Option<&Arc<Pool>>) -> bool {
        self.allowed_models()
            .is_none_or(|all| all.iter().any(|it| self.is_same_model(it, name, pool)))
    }

    /// `None` is all.
    pub(super) fn allowed_models(&self) -> Option<&[String]> {
        self.client?.models.as_deref()
    }

    /// Whether the client is shown the model in a list.
    pub(crate) fn sees(self, name: &str, pool: &Arc<Pool>) -> bool {
        let is_free = |pool: &Pool| {
            pool.replicas().iter().any(|it| !it.backend.member().spec.is_marked_paid())
        };
        self.may_use(Some(name), Some(pool)) && (self.allows_paid() || is_free(pool))
    }

    pub(super) fn check_model(self, name: Option<&str>) -> Result<(), Problem> {
        let is_allowed = self.allowed_models().is_none()
            || self.may_use(name, self.router.find(name, self.settings).as_ref());
        if is_allowed { Ok(()) } else { Err(self.forbidden_model(name)) }
    }

    /// For a name that reaches an engine as it is, where a pattern's model is not the one that runs.
    pub(super) fn check_model_as_written(self, name: &str) -> Result<(), Problem> {
        match self.may_name(name) {
            true => self.check_model(Some(name)),
            false => Err(self.forbidden_model(Some(name))),
        }
    }

    /// False if only a pattern could let the client use this name.
    pub(crate) fn may_name(self, name: &str) -> bool {
        self.allowed_models()
            .is_none_or(|all| !self.is_caught_by_pattern(name) || all.iter().any(|it| it == name))
    }

    pub(super) fn is_caught_by_pattern(self, name: &str) -> bool {
        let alias = self.router.alias(Some(name), self.settings);
        alias.is_some_and(|it| it.is_pattern() && it.name != name)
    }

    /// What a name means without patterns. Through one, a client's model that is away or misspelt
    /// would stand for another.
    pub(crate) fn pool_as_written(self, name: &str) -> Option<Arc<Pool>> {
        self.router.find(Some(name), self.settings).filter(|_| !self.is_caught_by_pattern(name))
    }

    /// Leaves the replicas on which a passed request keeps to the client's models. `is_listed` is
    /// whether it names a known model, which is checked by itself.
    pub(super) fn keep_reachable(
        self,
        replicas: &mut Vec<Replica>,
        rights: &Rights,
        is_listed: bool,
    ) {
        if rights.needs_all_models() {
            let reach = self.reach();
            replicas.retain(|it| reach.has_all_of(&it.backend));
        } else if !is_listed && !rights.is_pinned() {
            let reach = self.reach();
            replicas.retain(|it| reach.has_any_of(&it.backend));
        }
    }

    /// Whether a passed request may still go to every backend that intake allowed it.
    pub(super) fn check_backends(self, pool: &Arc<Pool>, rights: &Rights) -> Result<(), Problem> {
        let mut replicas = pool.replicas();
        replicas.retain(|it| rights.includes(&it.backend));
        let all = replicas.len();
        self.keep_reachable(&mut replicas, rights, pool.is_listed);
        let has_none = self.allowed_models().is_some_and(<[_]>::is_empty);
        if replicas.len() == all && !has_none { Ok(()) } else { Err(self.forbidden_model(None)) }
    }

    pub(super) fn reach(self) -> Reach {
        Reach(self.allowed_models().map(|names| {
            let allowed =
                Vec::from_iter(names.iter().filter_map(|name| self.pool_as_written(name)));
            let numbers =
                |pool: &Arc<Pool>| pool.replicas().into_iter().map(|it| it.backend.number());
            let mut reach =
                HashMap::from_iter(allowed.iter().flat_map(numbers).map(|number| (number, true)));
            let models = self.router.models_of(self.settings);
            let others =
                models.iter().filter(|pool| !allowed.iter().any(|it| Arc::ptr_eq(it, pool)));
            for number in others.flat_map(numbers) {
                reach.entry(number).and_modify(|has_all| *has_all = false);
            }
            reach
        }))
    }

    fn forbidden_model(self, name: Option<&str>) -> Problem {
        let allowed = match self.allowed_models().unwrap_or_default() {
            [] => "none".into(),
            names => names.join(", "),
        };
        let name = name.unwrap_or("default");
        let is_on_list = self.allowed_models().unwrap_or_default().iter().any(|it| it == name);
        let why = match is_on_list && self.is_caught_by_pattern(name) {
            true => ", which no backend lists and a pattern sends to another model",
            false => "",
        };
        let message =
            format!("this client may not use the model `{name:.200}`{why}; it may use: {allowed}");
        Problem::new(403, "model_not_allowed", message)
    }

    /// The models to try after this one, of those that the client may use.
    pub(super) fn fallbacks(self, name: Option<&str>, pool: Option<&Arc<Pool>>) -> Vec<Arc<Pool>> {
        let (router, mut chains) = (self.router, self.settings.model_fallbacks.iter());
        let chain = chains.find(|(model, _)| self.is_same_model(model, name, pool));
        let usable = |name: &String| {
            let next = router.find(Some(name), self.settings)?;
            let is_other = next.is_listed && pool.is_none_or(|it| !Arc::ptr_eq(it, &next));
            let is_paid_for =
                self.allows_paid() || next.replicas().iter().any(|it| !it.backend.is_paid());
            (is_other && is_paid_for && self.may_use(Some(name), Some(&next))).then_some(next)
        };
        chain.into_iter().flat_map(|(_, names)| names).filter_map(usable).collect()
    }

    pub(super) fn allows_paid(self) -> bool {
        self.client.map_or(self.settings.allow_paid, |client| client.allow_paid)
    }

    /// By their names too, since a model whose engines are all away has no pool.
    fn is_same_model(self, configured: &str, name: Option<&str>, pool: Option<&Arc<Pool>>) -> bool {
        let (router, settings) = (self.router, self.settings);
        if let Some(pool) = pool.filter(|pool| pool.is_listed) {
            return *pool.name == *configured
                || self.pool_as_written(configured).is_some_and(|it| Arc::ptr_eq(&it, pool));
        }
        let meant = match self.is_caught_by_pattern(configured) {
            true => Some(configured),
            false => router.unaliased(Some(configured), settings),
        };
        meant.is_some() && meant == router.unaliased(name, settings)
    }
}

/// For each backend, by its number, whether the client may use all of its models, if it may use any.
/// `None` is every model.
pub(super) struct Reach(Option<HashMap<usize, bool>>);

impl Reach {
    pub(super) fn has_any_of(&self, backend: &Backend) -> bool {
        self.0.as_ref().is_none_or(|reach| reach.contains_key(&backend.number()))
    }

    fn has_all_of(&self, backend: &Backend) -> bool {
        self.0.as_ref().is_none_or(|reach| reach.get(&backend.number()) == Some(&true))
    }
}

pub(super) fn parsed_header<T>(
    headers: &HeaderMap,
    name: &HeaderName,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Problem> {
    let invalid = || Problem::new(400, "invalid_header", format!("{name} must be {expected}"));
    headers
        .get(name)
        .map(|value| value.to_str().ok().and_then(|text| parse(text.trim())).ok_or_else(invalid))
        .transpose()
}

fn parse_budget(text: &str) -> Option<RequestedBudget> {
    if text == "0" || text.eq_ignore_ascii_case("none") {
        return Some(RequestedBudget::Unlimited);
    }
    let ms = text.parse().ok().filter(|ms: &f64| *ms > 0.0 && ms.is_finite())?;
    Some(RequestedBudget::Own(Millis(ms)))
}
