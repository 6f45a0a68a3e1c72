//! The checks of one request that need a count, a file or another server. The caller makes them.

use std::sync::Arc;

use super::evaluation::Evaluation;
use crate::api::Problem;
use crate::config::{AuthBasic, AuthRequest, ConnectionLimit, InForce, RateLimit, Satisfy};

/// In the order in which nginx makes them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hurdles {
    /// Each with the request's key.
    pub(crate) rates: Vec<(Arc<RateLimit>, String)>,
    pub(crate) connections: Vec<(Arc<ConnectionLimit>, String)>,
    /// With its realm.
    pub(crate) password: Option<(Arc<AuthBasic>, String)>,
    pub(crate) outside: Option<Arc<AuthRequest>>,
    satisfy: Satisfy,
}

/// What the password and the outside check have said so far.
pub(crate) struct AuthVerdict {
    satisfy: Satisfy,
    pub(crate) refusal: Option<Problem>,
    pub(crate) is_final: bool,
}

impl Hurdles {
    /// Also says whether the request's address leaves it a chance.
    pub(super) fn of(checks: InForce<'_>, evaluation: &mut Evaluation<'_>) -> (Option<Self>, bool) {
        let by_address = checks.address_rules.judge(evaluation.request.client.map(|it| it.ip()));
        if !checks.asks_who() && !checks.has_limits() {
            return (None, by_address != Some(false));
        }
        let rates = checks.limit_req.iter().map(|it| (it.clone(), evaluation.render(&it.zone.key)));
        let rates = rates.filter(|(_, key)| !key.is_empty()).collect();
        let connections =
            checks.limit_conn.iter().map(|it| (it.clone(), evaluation.render(&it.zone.key)));
        let connections = connections.filter(|(_, key)| !key.is_empty()).collect();
        let password = checks.auth_basic.map(|it| (it.clone(), evaluation.render(&it.realm)));
        let mut hurdles = Self {
            rates,
            connections,
            password: password.filter(|(_, realm)| realm != "off"),
            outside: checks.auth_request.cloned(),
            satisfy: checks.satisfy,
        };
        if by_address == Some(checks.satisfy == Satisfy::Any) {
            hurdles.keep_limits();
        }
        let has_chance = by_address != Some(false) || hurdles.asks_who();
        (Some(hurdles).filter(|it| it.asks_who() || it.has_limits()), has_chance)
    }

    /// For a request whose fate is settled, whoever sent it.
    pub(super) fn keep_limits(&mut self) {
        (self.password, self.outside) = (None, None);
    }

    pub(crate) fn verdict(&self) -> AuthVerdict {
        AuthVerdict { satisfy: self.satisfy, refusal: None, is_final: false }
    }

    /// Leaves out what a request that has cleared `own` need not do again. `None` if that is all.
    pub(super) fn beyond(mut self, own: Option<&Self>) -> Option<Self> {
        let Some(own) = own else { return Some(self) };
        self.rates.retain(|(it, _)| own.rates.iter().all(|(other, _)| other != it));
        self.connections.retain(|(it, _)| own.connections.iter().all(|(other, _)| other != it));
        if (&self.password, &self.outside, self.satisfy)
            == (&own.password, &own.outside, own.satisfy)
        {
            self.keep_limits();
        }
        Some(self).filter(|it| it.asks_who() || it.has_limits())
    }

    pub(crate) fn asks_who(&self) -> bool {
        self.password.is_some() || self.outside.is_some()
    }

    fn has_limits(&self) -> bool {
        !self.rates.is_empty() || !self.connections.is_empty()
    }
}

impl AuthVerdict {
    pub(crate) fn hear(&mut self, result: Result<(), Problem>) {
        let takes_any = self.satisfy == Satisfy::Any;
        match result {
            Ok(()) => (self.refusal, self.is_final) = (None, takes_any),
            // A client that is told 401 can still do something about it.
            Err(problem) if takes_any && problem.status == 403 => {
                _ = self.refusal.get_or_insert(problem)
            }
            Err(problem) => {
                self.is_final = !takes_any || problem.status != 401;
                self.refusal = Some(problem);
            }
        }
    }
}
