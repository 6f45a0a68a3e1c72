//! Other models to try when the one that was asked for cannot serve.
//!
//! A fallback that refuses the request or has too little context is skipped. A request that names a
//! stored thing falls back only to a model that made it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{ExchangeError, Failure};
use crate::model::{Instant, Outcome};
use crate::routing::{BackendQuery, Pool, Refusal, Tried};

#[derive(Default)]
pub(crate) struct Fallbacks {
    left: VecDeque<Arc<Pool>>,
    /// The first model that was tried, and why it did not serve.
    first: Option<(Arc<Pool>, ExchangeError)>,
}

impl Fallbacks {
    pub(crate) fn new(pools: Vec<Arc<Pool>>) -> Self {
        Self { left: pools.into(), first: None }
    }

    pub(super) fn retain(&mut self, is_kept: impl Fn(&Arc<Pool>) -> bool) {
        self.left.retain(is_kept);
    }

    pub(super) fn are_left(&self) -> bool {
        !self.left.is_empty()
    }

    /// Whether a later model has a backend that works, and that the request may use.
    pub(super) fn stand_ready(&self, query: &BackendQuery, now: Instant) -> bool {
        let allow_paid = query.rights.may_use_paid();
        self.left.iter().any(|pool| pool.has_available(|it| allow_paid || !it.is_paid(), now))
    }

    /// The header names the model, so no other may answer once it is out.
    pub(super) fn on_header_sent(&mut self) {
        self.left.clear();
    }

    /// Points `query` at the next model, or gives the error that the client is to have.
    /// `seemed_too_long` says that the prompt looked too long for the last backend's context.
    pub(super) fn next(
        &mut self,
        error: ExchangeError,
        seemed_too_long: bool,
        query: &mut BackendQuery,
    ) -> Result<(), ExchangeError> {
        let is_unavailable = match error.outcome() {
            Outcome::NoBackend | Outcome::Shed | Outcome::Failed | Outcome::Timeout => true,
            // That a fallback does not suit the request says nothing of the next.
            _ => query.tried.is_fallback && !matches!(error, ExchangeError::KillsEngines),
        };
        let Some(pool) = self.left.pop_front_if(|_| is_unavailable) else {
            // If no fallback took the request, the cause lies with the model that was asked for.
            let Some((pool, first)) =
                self.first.take_if(|_| was_not_taken(&error, seemed_too_long))
            else {
                return Err(error);
            };
            (query.pool, query.tried.is_fallback) = (pool, false);
            return Err(first);
        };
        let before = std::mem::replace(&mut query.pool, pool);
        self.first.get_or_insert((before, error));

        query.tried = Tried { is_fallback: true, ..Tried::default() };
        Ok(())
    }
}

/// Whether a model turned the request down for a reason of its own, and not of the request's.
fn was_not_taken(error: &ExchangeError, seemed_too_long: bool) -> bool {
    match error {
        ExchangeError::Refused(refusal) => *refusal != Refusal::AtRateLimit,
        ExchangeError::Attempt {
            failure: Failure::Unsendable(_) | Failure::Untranslatable(_),
            ..
        } => true,
        ExchangeError::Attempt { failure: Failure::Answered(answer), .. } => {
            error.outcome() == Outcome::ClientError
                && (seemed_too_long || answer.error.says_too_long())
        }
        _ => false,
    }
}
