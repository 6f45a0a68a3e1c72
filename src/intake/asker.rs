//! A client as it asks the fleet: which models and stored things it may use, and on what terms.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use super::prepare::{off_thread_if_large, parsed_header};
use crate::api::{Problem, find_attached};
use crate::config::{ClientSpec, Priority, Settings};
use crate::gateway::Gateway;
use crate::model::Millis;
use crate::routing::{Pool, RequestedBudget, Sender, is_default};

const PRIORITY: HeaderName = HeaderName::from_static("x-dio-priority");
const BUDGET: HeaderName = HeaderName::from_static("x-dio-budget-ms");

#[derive(Clone, Copy)]
pub(crate) struct Asker<'a> {
    pub(crate) gateway: &'a Gateway,
    pub(crate) settings: &'a Settings,
    /// `None` is the unnamed one.
    pub(crate) client: Option<&'a ClientSpec>,
}

impl Asker<'_> {
    /// A header can lower the client's priority, and never raise it.
    pub(crate) fn sender(self, headers: &HeaderMap) -> Result<Sender, Problem> {
        let parse = |text: &str| Priority::parse(text).ok();
        let asked = parsed_header(headers, &PRIORITY, "`interactive` or `batch`", parse)?;
        let sender = Sender::of(self.client);
        Ok(Sender {
            priority: asked.map_or(sender.priority, |it| it.max(sender.priority)),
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

    pub(super) fn forbidden_model(self, name: Option<&str>) -> Problem {
        let allowed = self.allowed_models().unwrap_or_default().join(", ");
        let name = name.unwrap_or("default");
        let message =
            format!("this client may not use the model `{name:.200}`; it may use: {allowed}");
        Problem::new(403, "model_not_allowed", message)
    }

    /// The models to try after this one, of those that the client may use.
    pub(super) fn fallbacks(self, name: Option<&str>, pool: Option<&Arc<Pool>>) -> Vec<Arc<Pool>> {
        let (router, mut chains) = (&self.gateway.router, self.settings.model_fallbacks.iter());
        let chain = chains.find(|(model, _)| self.is_same_model(model, name, pool));
        let usable = |name: &String| {
            let next = router.resolve(Some(name), self.settings).ok()?;
            let is_other = router.is_listed(&next) && pool.is_none_or(|it| !Arc::ptr_eq(it, &next));
            let is_paid_for =
                self.allows_paid() || next.replicas().iter().any(|it| !it.backend.is_paid());
            (is_other && is_paid_for && self.may_use(Some(name), Some(&next))).then_some(next)
        };
        chain.into_iter().flat_map(|(_, names)| names).filter_map(usable).collect()
    }

    /// Refuses a request for what another client has stored, as if there were no such thing.
    pub(super) fn check_not_anothers(self, id: &str) -> Result<(), Problem> {
        let own = Sender::of(self.client).client;
        match self.gateway.router.stored.owner(id) {
            Some(owner) if owner != own => Err(no_such_object(id)),
            _ => Ok(()),
        }
    }

    /// The same for what a prompt draws on. It costs a second pass over the body.
    pub(super) async fn check_attachments(self, body: &Bytes) -> Result<(), Problem> {
        if self.settings.clients.is_empty() || self.gateway.router.stored.is_empty() {
            return Ok(());
        }
        let own = Sender::of(self.client).client;
        let (router, body) = (self.gateway.router.clone(), body.clone());
        off_thread_if_large(body.len(), move || {
            let is_anothers = |id: &str| router.stored.owner(id).is_some_and(|owner| owner != own);
            find_attached(&body, is_anothers).map_or(Ok(()), |id| Err(no_such_object(&id)))
        })
        .await
    }

    /// A response that the gateway has forgotten may be anybody's, so a named client cannot have it.
    pub(super) async fn check_own_response(self, id: &str) -> Result<(), Problem> {
        self.gateway.store.until_heard(|| self.gateway.router.stored.owner(id).is_some()).await;
        if self.client.is_some() && self.gateway.router.stored.owner(id).is_none() {
            return Err(no_such_object(id));
        }
        self.check_not_anothers(id)
    }

    pub(super) fn allows_paid(self) -> bool {
        self.client.map_or(self.settings.allow_paid, |client| client.allow_paid)
    }

    /// By their names too, since a model whose engines are all away has no pool.
    fn is_same_model(self, configured: &str, name: Option<&str>, pool: Option<&Arc<Pool>>) -> bool {
        let (router, settings) = (&self.gateway.router, self.settings);
        if let Some(pool) = pool.filter(|pool| router.is_listed(pool)) {
            return *pool.name == *configured
                || router
                    .resolve(Some(configured), settings)
                    .is_ok_and(|it| Arc::ptr_eq(&it, pool));
        }
        let unaliased =
            |name: &str| settings.model_aliases.get(name).map_or(name, String::as_str).to_owned();
        let name = name.filter(|name| !is_default(name)).or(settings.default_model.as_deref());
        name.is_some_and(|name| unaliased(name) == unaliased(configured))
    }
}

fn no_such_object(id: &str) -> Problem {
    Problem::new(
        404,
        "not_found",
        format!("this client has stored nothing with the id `{id:.200}`"),
    )
}

fn parse_budget(text: &str) -> Option<RequestedBudget> {
    if text == "0" || text.eq_ignore_ascii_case("none") {
        return Some(RequestedBudget::Unlimited);
    }
    let ms = text.parse().ok().filter(|ms: &f64| *ms > 0.0 && ms.is_finite())?;
    Some(RequestedBudget::Own(Millis(ms)))
}
