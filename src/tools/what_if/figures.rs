//! What is reported of a run, recorded or simulated.

use serde::Serialize;

use super::recording::Ending;
use super::replay::Traffic;
use crate::tools::bench::Ms;
use crate::tools::bench::measure::{Fate, Sample, quantile};

const TIMELINE_STEPS: usize = 40;

/// Of the requests that people waited for. Times are of those that were served.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Figures {
    pub(super) requests: usize,
    pub(super) unserved_share: f64,
    pub(super) first_token_mean_ms: Option<Ms>,
    /// A request that was not served counts as endless, so it is `None` if over 5% were not.
    pub(super) first_token_p95_ms: Option<Ms>,
    pub(super) total_mean_ms: Option<Ms>,
    pub(super) total_p99_ms: Option<Ms>,
    pub(super) cached_share: Option<f64>,
    /// The mean total by time of arrival.
    pub(super) timeline_ms: Vec<Option<Ms>>,
    /// The mean first token of the requests whose real one was seen.
    #[serde(skip)]
    pub(super) comparable_first_token: Option<Ms>,
}

#[derive(Clone, Copy)]
struct Seen {
    /// From the start.
    at: Ms,
    is_served: bool,
    first_token: Option<Ms>,
    is_comparable: bool,
    total: Ms,
    /// Of a prompt of so many tokens.
    cached: Option<(usize, usize)>,
}

impl Figures {
    pub(super) fn recorded(traffic: &Traffic<'_>) -> Self {
        let seen = || {
            traffic.requests().filter(|(_, request)| request.counts()).map(|(_, request)| Seen {
                at: request.arrived - traffic.span.start,
                is_served: request.ending == Ending::Served,
                first_token: request.first_token.map(f64::from),
                is_comparable: true,
                total: request.total.into(),
                cached: request.cached.map(|cached| (cached as usize, request.prompt as usize)),
            })
        };
        Self::of(traffic, seen)
    }

    pub(super) fn simulated(traffic: &Traffic<'_>, samples: &[Sample]) -> Self {
        let seen = || {
            samples.iter().filter_map(|sample| {
                let recorded = &traffic.recording.requests[sample.turn];
                recorded.counts().then(|| Seen {
                    at: sample.sent,
                    is_served: sample.fate == Fate::Served,
                    first_token: sample.first_token,
                    is_comparable: recorded.first_token.is_some(),
                    total: sample.total,
                    cached: sample.cached_tokens.map(|cached| (cached, sample.prompt_tokens)),
                })
            })
        };
        Self::of(traffic, seen)
    }

    fn of<I: Iterator<Item = Seen>>(traffic: &Traffic<'_>, seen: impl Fn() -> I) -> Self {
        let all = || seen().filter(|one| one.at >= traffic.counted_from);
        let served = || all().filter(|one| one.is_served);
        let tail = |values: Vec<Ms>, part| Some(quantile(values, part)).filter(|it| it.is_finite());
        let first_tokens =
            all().filter_map(|it| if it.is_served { it.first_token } else { Some(Ms::INFINITY) });
        let (cached, prompts) =
            served().filter_map(|it| it.cached).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        let (mut timeline, length) =
            ([(0.0, 0.0); TIMELINE_STEPS], traffic.span.end - traffic.span.start);
        for one in served() {
            if let Some(sum) = timeline.get_mut((one.at / length * TIMELINE_STEPS as f64) as usize)
            {
                *sum = (sum.0 + one.total, sum.1 + 1.0);
            }
        }
        let requests = all().count();
        Self {
            requests,
            unserved_share: (requests - served().count()) as f64 / requests.max(1) as f64,
            first_token_mean_ms: mean(served().filter_map(|one| one.first_token)),
            first_token_p95_ms: tail(first_tokens.collect(), 0.95),
            total_mean_ms: mean(served().map(|one| one.total)),
            total_p99_ms: tail(served().map(|one| one.total).collect(), 0.99),
            cached_share: (prompts > 0).then(|| cached as f64 / prompts as f64),
            timeline_ms: timeline.map(|(sum, count)| (count > 0.0).then(|| sum / count)).into(),
            comparable_first_token: mean(
                served().filter(|it| it.is_comparable).filter_map(|it| it.first_token),
            ),
        }
    }
}

fn mean(values: impl Iterator<Item = Ms>) -> Option<Ms> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}
