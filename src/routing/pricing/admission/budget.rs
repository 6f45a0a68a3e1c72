//! The latency that a request is allowed.

use crate::config::{AdmissionMode, Settings};
use crate::model::{Millis, Work};
use crate::routing::request::{Request, RequestedBudget};

/// Reported against when none is set, as in the DIO paper's implementation.
const DEFAULT_BUDGET: Millis = Millis(5000.0);

#[derive(Clone, Copy, Debug)]
pub(crate) struct LatencyBudget {
    /// `None` when the request asked for none.
    pub(crate) limit: Option<Millis>,
    /// Whether a request that would miss it is refused, and not only counted.
    pub(crate) enforced: bool,
}

impl LatencyBudget {
    pub(crate) fn of(request: &Request, model: &str, settings: &Settings) -> Self {
        let configured = settings.model_slo_ms.get(model).copied().or(settings.slo_ms);
        let usual = configured.map_or(DEFAULT_BUDGET, Millis::from);
        let is_set = configured.is_some() || settings.admission_mode.is_some();
        let (limit, asked) = match request.budget {
            _ if request.work == Work::Opaque => (None, false),
            RequestedBudget::Unlimited => (None, false),
            RequestedBudget::Own(budget) => (Some(budget), true),
            RequestedBudget::AtMost(budget) if is_set => (Some(budget.min(usual)), true),
            RequestedBudget::AtMost(budget) => (Some(budget), true),
            RequestedBudget::Configured => (Some(usual), is_set),
        };
        Self { limit, enforced: asked && Self::can_be_enforced(settings) }
    }

    pub(crate) fn can_be_enforced(settings: &Settings) -> bool {
        !settings.admission_off && mode(settings) != AdmissionMode::RankOnly
    }

    /// The model's budget, whatever a request asks for.
    pub(crate) fn configured(model: &str, settings: &Settings) -> Millis {
        settings.model_slo_ms.get(model).map_or(configured_budget(settings), |&limit| limit.into())
    }

    pub(crate) fn enforced_limit(self) -> Option<Millis> {
        self.limit.filter(|_| self.enforced)
    }
}

pub(crate) fn mode(settings: &Settings) -> AdmissionMode {
    settings.admission_mode.unwrap_or(AdmissionMode::Empirical)
}

pub(crate) fn configured_budget(settings: &Settings) -> Millis {
    settings.slo_ms.map_or(DEFAULT_BUDGET, Millis::from)
}
