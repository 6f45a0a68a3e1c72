//! Other models to try when the one that was asked for cannot serve.

use std::collections::VecDeque;
use std::sync::Arc;

use super::ExchangeError;
use crate::model::{Instant, Outcome};
use crate::routing::{Inquiry, Pool, Refusal, Tried};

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

    /// Whether a later model has a backend that works, and that the request may use.
    pub(super) fn stand_ready(&self, inquiry: &Inquiry, now: Instant) -> bool {
        let allow_paid = inquiry.rights.may_use_paid();
        self.left.iter().any(|pool| pool.has_healthy(|it| allow_paid || !it.is_paid(), now))
    }

    /// Points `inquiry` at the next model, or gives the error that the client is to have.
    pub(super) fn next(
        &mut self,
        error: ExchangeError,
        inquiry: &mut Inquiry,
    ) -> Result<(), ExchangeError> {
        let is_unavailable = match error.outcome() {
            Outcome::NoBackend | Outcome::Shed | Outcome::Failed | Outcome::Timeout => true,
            // That a fallback does not suit the request says nothing of the next.
            _ => inquiry.tried.is_fallback && matches!(error, ExchangeError::Refused(_)),
        };
        let Some(pool) = self.left.pop_front_if(|_| is_unavailable) else {
            return Err(self.last_word(error, inquiry));
        };
        let before = std::mem::replace(&mut inquiry.pool, pool);
        self.first.get_or_insert((before, error));

        inquiry.tried = Tried { is_fallback: true, ..Tried::default() };
        Ok(())
    }

    /// If no fallback took the request, the cause lies with the model that was asked for.
    fn last_word(&mut self, error: ExchangeError, inquiry: &mut Inquiry) -> ExchangeError {
        let was_not_taken =
            matches!(&error, ExchangeError::Refused(refusal) if *refusal != Refusal::AtRateLimit);
        let Some((pool, first)) = self.first.take_if(|_| was_not_taken) else { return error };
        (inquiry.pool, inquiry.tried.is_fallback) = (pool, false);
        first
    }
}
