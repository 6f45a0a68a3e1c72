//! A study in words and as a table, for the terminal and for the page.

use super::figures::Figures;
use super::study::{AS_GOOD, Conditions, DEFAULT, SmallestFleet, Study};
use crate::journal::words::span;
use crate::model::Millis;
use crate::table::{printable, table};

pub(super) const COLUMNS: [&str; 8] = [
    "Scenario",
    "First token",
    "p95",
    "Whole reply",
    "p99",
    "Cached",
    "Unserved",
    "Reply over today's",
];
/// A smaller difference than this, or than the model's own error, is not called one.
const LEAST_DIFFERENCE: f64 = 0.05;

pub(crate) fn text(study: &Study) -> String {
    let rows =
        study.rows().into_iter().map(|(cells, _)| cells.map(|it| printable(&it, 100)).into());
    let rows = Vec::from_iter([COLUMNS.map(str::to_uppercase).into()].into_iter().chain(rows));
    let lines = |lines: Vec<String>| Vec::from_iter(lines.iter().map(|line| printable(line, 1000)));
    let parts = [
        lines(study.opening()),
        table(&rows, 1),
        lines(study.findings()),
        lines(study.notes.clone()),
    ];
    let parts = parts.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
    Vec::from_iter(parts).join("\n\n")
}

impl Conditions {
    pub(super) fn label(&self, engines_today: usize) -> String {
        let mut label =
            if self.strategy == DEFAULT { "dio's default".into() } else { self.strategy.clone() };
        label.extend(
            (self.engines != engines_today).then(|| format!(", {}", engines(self.engines))),
        );
        label.extend(changes(self.memory, self.offload, self.load).map(|it| format!(", {it}")));
        label
    }
}

fn changes(memory: f64, offload: Option<f64>, load: f64) -> impl Iterator<Item = String> {
    let all = [
        (memory != 1.0).then(|| format!("KV memory × {memory}")),
        offload.map(|times| format!("host memory of {times} × the KV")),
        (load != 1.0).then(|| format!("traffic × {load}")),
    ];
    all.into_iter().flatten()
}

impl Study {
    pub(super) fn opening(&self) -> Vec<String> {
        let Conditions { strategy, engines: count, .. } = &self.replayed.conditions;
        let off = |error: f64| {
            format!("{:.1}% {}", 100.0 * error.abs(), if error < 0.0 { "below" } else { "above" })
        };
        let mut check = match self.total_error {
            Some(error) => {
                format!(
                    "Replaying that, the simulation's mean reply is {} the recorded one",
                    off(error)
                )
            }
            None => "No reply could be compared with the simulation's".into(),
        };
        check += &match self.first_token_error {
            Some(error) => format!(", and its mean first token {}.", off(error)),
            None => ". No first token was seen, so the simulated ones are not checked.".into(),
        };
        let (requests, model, length) = (self.requests, &self.model, span(Millis(self.span_ms)));
        vec![
            format!(
                "{requests} requests for {model} in {length}, under {strategy} on {}.",
                engines(*count)
            ),
            check,
        ]
    }

    /// The cells under [`COLUMNS`], each row with its figures.
    pub(super) fn rows(&self) -> Vec<([String; COLUMNS.len()], &Figures)> {
        let today = &self.replayed;
        let asked = self
            .scenarios
            .iter()
            .map(|it| (it.conditions.label(today.conditions.engines), &it.figures));
        let all = [("recorded".into(), &self.recorded), ("its replay".into(), &today.figures)];
        let row = |(index, (label, figures)): (usize, (String, &Figures))| {
            let time = |ms: Option<f64>| ms.map_or("-".into(), |ms| span(Millis(ms)));
            [
                label,
                time(figures.first_token_mean_ms),
                time(figures.first_token_p95_ms),
                time(figures.total_mean_ms),
                time(figures.total_p99_ms),
                figures.cached_share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share)),
                if figures.requests == 0 {
                    "-".into()
                } else {
                    format!("{:.1}%", 100.0 * figures.unserved_share)
                },
                self.to_today(figures)
                    .filter(|_| index > 1)
                    .map_or(String::new(), |it| format!("{it:.2}")),
            ]
        };
        let all = all.into_iter().chain(asked).enumerate();
        all.map(|(index, (label, figures))| (row((index, (label, figures))), figures)).collect()
    }

    pub(super) fn findings(&self) -> Vec<String> {
        if !self.doubts.is_empty() {
            let verdict = if self.scenarios.is_empty() {
                "No forecast is made"
            } else {
                "Do not rely on these rows"
            };
            return vec![format!("{verdict}: {}.", self.doubts.join("; and "))];
        }
        let advice = self.smallest_fleets.iter().map(smallest);
        self.gain().into_iter().chain(advice).chain(self.chosen_budget()).collect()
    }

    fn chosen_budget(&self) -> Option<String> {
        let budget = self.smallest_fleets.first().filter(|_| self.chose_budget)?.budget_ms;
        Some(format!(
            "No budget was given, so {} is the replay's p95 and {:.0}% more; --budget-ms sets another.",
            span(Millis(budget)),
            100.0 * (AS_GOOD - 1.0)
        ))
    }

    fn to_today(&self, figures: &Figures) -> Option<f64> {
        Some(figures.total_mean_ms? / self.replayed.figures.total_mean_ms?)
    }

    fn gain(&self) -> Option<String> {
        let today = &self.replayed;
        let default = Conditions { strategy: DEFAULT.into(), ..today.conditions.clone() };
        let row = self
            .scenarios
            .iter()
            .find(|row| row.conditions == default && default != today.conditions)?;
        let (change, strategy) = (self.to_today(&row.figures)? - 1.0, &today.conditions.strategy);
        let mut text = if change.abs() < self.total_error?.abs().max(LEAST_DIFFERENCE) {
            format!("On this traffic the simulation cannot tell dio's default from {strategy}")
        } else {
            let direction = if change < 0.0 { "less" } else { "more" };
            format!(
                "With dio's default, a reply would take {:.0}% {direction} time than under {strategy}",
                100.0 * change.abs()
            )
        };
        let more_unserved = row.figures.unserved_share - today.figures.unserved_share;
        text.extend((more_unserved > 0.005).then_some(", but more requests would go unserved"));
        Some(text + ".")
    }
}

fn smallest(fleet: &SmallestFleet) -> String {
    let strategy = if fleet.strategy == DEFAULT { "dio's default" } else { &fleet.strategy };
    let changes = Vec::from_iter(changes(fleet.memory, fleet.offload, fleet.load));
    let mut goal =
        format!("To give 95% of requests a first token within {}", span(Millis(fleet.budget_ms)));
    goal.extend((!changes.is_empty()).then(|| format!(" with {}", changes.join(" and "))));
    match fleet.engines.zip(fleet.total_mean_ms) {
        Some((count, ms)) => format!(
            "{goal}, {strategy} needs {}; a whole reply then takes {}.",
            engines(count),
            span(Millis(ms))
        ),
        None => format!("{goal}, {} are not enough under {strategy}.", engines(fleet.most_tried)),
    }
}

fn engines(count: usize) -> String {
    crate::journal::words::count(count as u64, "engine")
}
