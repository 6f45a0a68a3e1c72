//! What clients have lately got, and whether that is trouble.
//!
//! A few seconds show a sudden change amid much traffic, and a minute shows one amid little. Either
//! window is enough, for all models together or for one.
//!
//! Batch work's successes do not count, so that a night job hides nothing. Nor do spent quotas,
//! which have their own event, or refused requests for paths that run no model, such as a scanner's.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::trouble::{Trouble, TroubleKind};
use super::{StoryFacts, UnixMs};
use crate::model::{Millis, Outcome};

const STEP: UnixMs = 2000;
const WINDOWS: [UnixMs; 2] = [8000, 60_000];
const MOST_MODELS: usize = 10_000;
/// A client that leaves sooner has changed its mind, as an editor does at each key.
const GIVES_UP_AFTER: Millis = Millis::seconds(1.0);

/// A kind is trouble from this many requests and this part of all. Then what befalls them.
const RULES: [(TroubleKind, u32, f64, &str); 5] = [
    (TroubleKind::Failing, 1, 0.02, "failed"),
    (TroubleKind::GivingUp, 3, 0.25, "were given up by their clients before any reply"),
    (TroubleKind::Late, 3, 0.25, "missed their latency budget"),
    (TroubleKind::Refused, 5, 0.5, "were refused"),
    (TroubleKind::Shedding, 1, 0.05, "were shed"),
];

#[derive(Default)]
pub(super) struct Outcomes {
    all: OutcomeCounts,
    /// So that one model's trouble is not lost among the others' requests.
    by_model: HashMap<Arc<str>, OutcomeCounts>,
}

#[derive(Default)]
struct OutcomeCounts {
    steps: VecDeque<OutcomeBucket>,
    /// Of the last request under each rule.
    causes: [Option<String>; RULES.len()],
}

#[derive(Default)]
struct OutcomeBucket {
    since: UnixMs,
    requests: u32,
    by_rule: [u32; RULES.len()],
}

/// Batch work is meant to wait, and to run into its limits.
fn kind_of(request: &StoryFacts) -> Option<TroubleKind> {
    let had_nothing = request.first_token.is_none() && request.total >= GIVES_UP_AFTER;
    match request.outcome {
        Outcome::Failed | Outcome::Timeout | Outcome::NoBackend => Some(TroubleKind::Failing),
        Outcome::ClientError | Outcome::Limited if request.is_rightly_refused => None,
        Outcome::ClientError => Some(TroubleKind::Refused),
        _ if request.is_batch => None,
        Outcome::Limited => Some(TroubleKind::Refused),
        Outcome::Shed => Some(TroubleKind::Shedding),
        Outcome::ClientLeft if had_nothing && request.status == 0 => Some(TroubleKind::GivingUp),
        Outcome::Ok | Outcome::ClientLeft => {
            (request.is_over_budget && request.has_budget).then_some(TroubleKind::Late)
        }
    }
}

impl Outcomes {
    pub(super) fn add(&mut self, request: &StoryFacts, now: UnixMs) {
        let rule = kind_of(request).and_then(|kind| RULES.iter().position(|it| it.0 == kind));
        // A night job's successes must not hide what people get.
        if request.is_batch && rule.is_none() {
            return;
        }
        self.all.add(rule, request, now);
        let Some(model) = &request.model else { return };
        if let Some(tally) = self.by_model.get_mut(model) {
            tally.add(rule, request, now);
        } else if self.by_model.len() < MOST_MODELS {
            self.by_model.entry(model.clone()).or_default().add(rule, request, now);
        }
    }

    pub(super) fn troubles(&mut self, now: UnixMs) -> Vec<Trouble> {
        self.by_model
            .retain(|_, it| it.steps.back().is_some_and(|last| now < last.since + WINDOWS[1]));
        let of_rule = |(rule, kind): (usize, TroubleKind)| {
            let of_a_model = || {
                self.by_model
                    .iter()
                    .filter_map(|(model, it)| it.judge(rule, &whose(model), now))
                    .min()
            };
            Some(Trouble::new(kind, "", &self.all.judge(rule, "", now).or_else(of_a_model)?))
        };
        RULES.iter().map(|it| it.0).enumerate().filter_map(of_rule).collect()
    }
}

fn whose(model: &str) -> String {
    format!(" for {}", if model == crate::routing::OTHER { "unlisted models" } else { model })
}

impl OutcomeCounts {
    fn add(&mut self, rule: Option<usize>, request: &StoryFacts, now: UnixMs) {
        if self.steps.back().is_none_or(|last| now >= last.since + STEP) {
            self.steps.retain(|step| now < step.since + WINDOWS[1]);
            self.steps.push_back(OutcomeBucket { since: now, ..OutcomeBucket::default() });
        }
        let Some(step) = self.steps.back_mut() else { return };
        step.requests += 1;
        if let Some(rule) = rule {
            step.by_rule[rule] += 1;
            self.causes[rule] =
                request.cause.as_ref().map(|cause| format!("{}: {cause}", request.status));
        }
    }

    fn judge(&self, rule: usize, whose: &str, now: UnixMs) -> Option<String> {
        let (_, least, part, fate) = RULES[rule];
        WINDOWS.into_iter().rev().find_map(|window| {
            let steps = self.steps.iter().filter(|step| now < step.since + window);
            let (all, bad) =
                steps.fold((0, 0), |(all, bad), it| (all + it.requests, bad + it.by_rule[rule]));
            (bad >= least && f64::from(bad) >= part * f64::from(all)).then(|| {
                let cause = self.causes[rule]
                    .as_ref()
                    .map(|it| format!(", the last with {it}"))
                    .unwrap_or_default();
                format!(
                    "{bad} of {all} requests{whose} in the last {} s {fate}{cause}",
                    window / 1000
                )
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(outcomes: &mut Outcomes, now: UnixMs) -> Vec<TroubleKind> {
        outcomes.troubles(now).iter().map(|it| it.kind).collect()
    }

    #[test]
    fn each_bad_outcome_shows_within_ten_seconds_of_a_busy_hour_and_then_ends() {
        let ended = |outcome, status| StoryFacts {
            outcome,
            status,
            total: Millis(3000.0),
            ..StoryFacts::default()
        };
        for (bad, kind) in [
            (ended(Outcome::Timeout, 504), TroubleKind::Failing),
            (ended(Outcome::ClientLeft, 0), TroubleKind::GivingUp),
            (
                StoryFacts { is_over_budget: true, has_budget: true, ..ended(Outcome::Ok, 200) },
                TroubleKind::Late,
            ),
            (ended(Outcome::ClientError, 404), TroubleKind::Refused),
            (ended(Outcome::Limited, 429), TroubleKind::Refused),
            (ended(Outcome::Shed, 503), TroubleKind::Shedding),
        ] {
            let mut outcomes = Outcomes::default();
            (0..100_000).step_by(10).for_each(|at| outcomes.add(&ended(Outcome::Ok, 200), at));
            assert_eq!(kinds(&mut outcomes, 100_000), []);
            (100_000..110_000).step_by(1000).for_each(|at| outcomes.add(&bad, at));
            assert_eq!(
                [kinds(&mut outcomes, 110_000), kinds(&mut outcomes, 170_000)],
                [vec![kind], vec![]]
            );
        }
    }

    #[test]
    fn one_models_failures_show_among_the_others_requests_and_a_night_jobs_limits_do_not() {
        let mut outcomes = Outcomes::default();
        let of = |model: &str, outcome, is_batch| StoryFacts {
            model: Some(model.into()),
            outcome,
            is_batch,
            ..StoryFacts::default()
        };
        for at in 0..1000 {
            outcomes.add(&of("busy", Outcome::Ok, false), at);
            (0..5).for_each(|_| outcomes.add(&of("busy", Outcome::Limited, true), at));
        }
        assert_eq!(kinds(&mut outcomes, 1000), []);
        outcomes.add(&of("rare", Outcome::Failed, false), 1000);
        assert_eq!(
            outcomes.troubles(1000)[0].text,
            "1 of 1 requests for rare in the last 60 s failed"
        );
    }
}
