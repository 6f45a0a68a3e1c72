//! The replays that answer an operator's questions, after the one that checks the model.

use std::convert::Infallible;
use std::time::Instant;

use dio_mock::Spec;
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;

use super::figures::Figures;
use super::fit::{Fitted, fit};
use super::recording::{Ending, Recording};
use super::replay::{BATCH_CLIENT, Replay, Traffic};
use crate::config::StrategyName;
use crate::tools::bench::error::BenchError;
use crate::tools::bench::{Ms, parallel, sim};

pub(super) const DEFAULT: &str = StrategyName::Phased.name();
const STRATEGIES: [&str; 3] =
    [StrategyName::RoundRobin.name(), StrategyName::LeastLoaded.name(), DEFAULT];
const FEWEST_REQUESTS: usize = 100;
const SHORTEST_RECORDING: Ms = 30e3;
/// With no budget given, a first token this much later than today's is as good. Without leeway,
/// chance would decide how many engines are needed.
pub(super) const AS_GOOD: f64 = 1.1;
const FEWEST_ON_A_BACKEND: usize = 10;
const MOST_MISSED: f64 = 0.02;
const LARGEST_TOTAL_ERROR: f64 = 0.15;
const LARGEST_FIRST_TOKEN_ERROR: f64 = 0.4;
/// A first token that is off by less is near enough, whatever the ratio.
const NEAR_ENOUGH: Ms = 50.0;
/// The requests that all backends together are fitted to, and the bounds for one.
const FITTED_TOGETHER: usize = 12_000;
const FEWEST_FITTED: usize = 300;
const MOST_FITTED: usize = 2000;
const MOST_GROWTH: usize = 8;
/// Each replay holds all its requests' figures.
const MOST_AT_ONCE: usize = 4;

/// Each combination of the lists' values is asked. With no list and no budget, a usual set is.
#[derive(Default)]
pub(crate) struct Questions {
    pub(crate) model: Option<String>,
    pub(crate) engines: Vec<usize>,
    pub(crate) memory: Vec<f64>,
    pub(crate) offload: Vec<f64>,
    pub(crate) load: Vec<f64>,
    pub(crate) budget: Option<Ms>,
    /// Answer even if the model is not to be trusted.
    pub(crate) force: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum StudyError {
    #[error("it has no request for {0:?}; its models are {1:?}")]
    NoModel(String, Vec<String>),
    #[error("it is too thin: no backend served {FEWEST_ON_A_BACKEND} of its requests")]
    NothingToFit,
    #[error(transparent)]
    Replay(#[from] BenchError),
}

#[derive(Serialize)]
pub(crate) struct Study {
    pub(super) model: String,
    pub(super) started: String,
    pub(super) span_ms: Ms,
    pub(super) requests: usize,
    pub(super) engines: Vec<EngineRow>,
    pub(super) recorded: Figures,
    pub(super) replayed: Row,
    /// Of the replay's means, as parts of the recorded ones.
    pub(super) total_error: Option<f64>,
    pub(super) first_token_error: Option<f64>,
    /// Why its forecasts are not to be trusted.
    pub(crate) doubts: Vec<String>,
    pub(super) notes: Vec<String>,
    pub(super) scenarios: Vec<Row>,
    pub(super) smallest_fleets: Vec<SmallestFleet>,
    /// No budget was given, so theirs is [`AS_GOOD`] times the replay's p95.
    pub(super) chose_budget: bool,
}

#[derive(Serialize)]
pub(super) struct EngineRow {
    name: String,
    fitted_to: usize,
    overhead_ms: Ms,
    #[serde(flatten)]
    spec: Spec,
}

#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Conditions {
    pub(super) strategy: String,
    pub(super) engines: usize,
    /// Multiples of what was recorded.
    pub(super) memory: f64,
    pub(super) load: f64,
    /// Host memory, as a multiple of the recorded KV memory. `None` leaves it as it was.
    pub(super) offload: Option<f64>,
}

#[derive(Clone, Serialize)]
pub(super) struct Row {
    #[serde(flatten)]
    pub(super) conditions: Conditions,
    #[serde(flatten)]
    pub(super) figures: Figures,
    replay_seconds: f64,
}

#[derive(Serialize)]
pub(super) struct SmallestFleet {
    pub(super) strategy: String,
    pub(super) memory: f64,
    pub(super) load: f64,
    pub(super) offload: Option<f64>,
    pub(super) budget_ms: Ms,
    /// `None` if none of up to `most_tried` holds it.
    pub(super) engines: Option<usize>,
    pub(super) total_mean_ms: Option<Ms>,
    pub(super) most_tried: usize,
}

pub(crate) fn study(
    recording: &Recording,
    questions: &Questions,
    progress: &ProgressBar,
) -> Result<Study, StudyError> {
    let traffic = Traffic::of(recording, choose_model(recording, questions.model.as_deref())?);
    let model = recording.models[traffic.model as usize].clone();
    progress.set_message("fitting the engines");
    let lab =
        Lab { fleet: fit_fleet(&traffic, &model)?, model: &model, traffic: &traffic, progress };
    let strategy = recording.fleet.strategy.clone();
    let today =
        Conditions { strategy, engines: lab.fleet.len(), memory: 1.0, load: 1.0, offload: None };
    let (recorded, replayed) = (Figures::recorded(&traffic), lab.replay(&today)?);
    let error = |of: fn(&Figures) -> Option<Ms>| {
        Some(of(&replayed.figures)? / of(&recorded)?.max(0.1) - 1.0)
    };
    let mut study = Study {
        started: recording.started.clone(),
        span_ms: traffic.span.end - traffic.span.start,
        requests: traffic.count,
        engines: lab.fleet.iter().map(EngineRow::of).collect(),
        total_error: error(|figures| figures.total_mean_ms),
        first_token_error: error(|figures| figures.comparable_first_token),
        doubts: Vec::new(),
        notes: lab.notes(),
        scenarios: Vec::new(),
        smallest_fleets: Vec::new(),
        chose_budget: false,
        model: model.clone(),
        recorded,
        replayed,
    };
    study.doubts = doubts(&study, recording);
    if study.doubts.is_empty() || questions.force {
        lab.answer(questions, &mut study)?;
    }
    Ok(study)
}

fn choose_model(recording: &Recording, name: Option<&str>) -> Result<u32, StudyError> {
    let mut counts = vec![0_usize; recording.models.len()];
    recording.requests.iter().for_each(|request| counts[request.model as usize] += 1);
    let chosen = match name {
        Some(name) => recording.models.iter().position(|model| model == name),
        None => (0..counts.len()).max_by_key(|&model| counts[model]),
    };
    chosen.map(|model| model as u32).ok_or_else(|| match name {
        Some(name) => {
            StudyError::NoModel(name.into(), recording.models.iter().take(20).cloned().collect())
        }
        None => StudyError::NothingToFit,
    })
}

/// The backends that served enough of the model to be fitted, in the order of their names.
fn fit_fleet(traffic: &Traffic<'_>, model: &str) -> Result<Vec<Fitted>, StudyError> {
    let recording = traffic.recording;
    let mut sent = vec![Vec::new(); recording.backends.len()];
    for (index, request) in traffic.requests() {
        let is_clean = request.ending != Ending::Unserved && !request.was_retried;
        request.backend.filter(|_| is_clean).inspect(|&backend| sent[backend as usize].push(index));
    }
    let mut used = Vec::from_iter(recording.backends.iter().zip(sent));
    used.retain(|(_, sent)| sent.len() >= FEWEST_ON_A_BACKEND);
    used.sort();
    let each = (FITTED_TOGETHER / used.len().max(1)).clamp(FEWEST_FITTED, MOST_FITTED);
    let Ok(fleet) = parallel::each(&used, parallel::cores(), |(name, sent)| {
        // A backend that came and went between two writings of the fleet is taken to be like another.
        let known = recording.replicas.get(&(model.to_owned(), name.to_string()));
        let mut replica = known.or(recording.replicas.values().next()).cloned().unwrap_or_default();
        replica.backend = name.to_string();
        Ok::<_, Infallible>(fit(recording, &replica, sent.clone(), each))
    });
    if fleet.is_empty() { Err(StudyError::NothingToFit) } else { Ok(fleet) }
}

fn doubts(study: &Study, recording: &Recording) -> Vec<String> {
    let (gateways, missed) = (recording.fleet.gateways, recording.missed);
    let served = (study.recorded.requests as f64 * (1.0 - study.recorded.unserved_share)).round();
    let first_token = study.first_token_error.zip(study.recorded.comparable_first_token);
    let is_far = study.total_error.is_none_or(|error| error.abs() > LARGEST_TOTAL_ERROR)
        || first_token.is_some_and(|(error, recorded)| {
            error.abs() > LARGEST_FIRST_TOKEN_ERROR && error.abs() * recorded > NEAR_ENOUGH
        });
    let doubts = [
        (served < FEWEST_REQUESTS as f64).then(|| {
            format!("the recording is too thin: it has {served} served requests, and {FEWEST_REQUESTS} are needed")
        }),
        (study.span_ms < SHORTEST_RECORDING)
            .then(|| format!("the recording is under {} s long", SHORTEST_RECORDING / 1e3)),
        is_far.then(|| {
            "the simulation is too far from what was recorded; engines that failed, changed speed or had \
             other traffic can cause that"
                .into()
        }),
        (missed as f64 > MOST_MISSED * recording.requests.len() as f64).then(|| format!("the recorder missed {missed} requests")),
        (gateways > 1).then(|| format!("the recording has the traffic of one gateway of {gateways}")),
    ];
    doubts.into_iter().flatten().collect()
}

impl EngineRow {
    fn of(Fitted { name, spec, habits, requests }: &Fitted) -> Self {
        Self { name: name.clone(), fitted_to: *requests, overhead_ms: habits.overhead, spec: *spec }
    }
}

struct Lab<'a> {
    traffic: &'a Traffic<'a>,
    model: &'a str,
    fleet: Vec<Fitted>,
    progress: &'a ProgressBar,
}

impl Questions {
    fn is_usual(&self) -> bool {
        let lists = [&self.memory, &self.offload, &self.load];
        self.engines.is_empty() && lists.iter().all(|it| it.is_empty()) && self.budget.is_none()
    }

    /// Each combination of memory, offloading and traffic.
    fn settings(&self, base: &Conditions) -> Vec<Conditions> {
        let all = vary(vec![base.clone()], &self.load, |it, load| it.load = load);
        let all = vary(all, &self.memory, |it, memory| it.memory = memory);
        vary(all, &self.offload, |it, times| it.offload = Some(times))
    }

    fn scenarios(&self, default: &Conditions) -> Vec<Conditions> {
        let under = |strategy: &str| Conditions { strategy: strategy.into(), ..default.clone() };
        let mut all = Vec::from(STRATEGIES.map(under));
        let combined = |asked: &Self| {
            vary(asked.settings(default), &asked.engines, |it, engines| it.engines = engines)
        };
        if self.is_usual() {
            let usual = [
                Self { engines: vec![default.engines - 1, default.engines + 1], ..Self::default() },
                Self { memory: vec![2.0], ..Self::default() },
                Self { offload: vec![3.0], ..Self::default() },
                Self { load: vec![1.5, 2.0], ..Self::default() },
            ];
            all.extend(usual.iter().flat_map(combined));
        } else {
            all.extend(combined(self));
        }
        all.retain(|it| it.engines > 0);
        distinct(all)
    }
}

/// Each of `all` with each of `values`, if there are any.
fn vary<T: Copy>(
    all: Vec<Conditions>,
    values: &[T],
    set: impl Fn(&mut Conditions, T),
) -> Vec<Conditions> {
    if values.is_empty() {
        return all;
    }
    let pairs = all.iter().flat_map(|it| values.iter().map(|&value| (it.clone(), value)));
    let varied = pairs.map(|(mut it, value)| {
        set(&mut it, value);
        it
    });
    varied.collect()
}

fn distinct(all: Vec<Conditions>) -> Vec<Conditions> {
    let firsts = all.iter().enumerate().filter(|(at, it)| !all[..*at].contains(it));
    firsts.map(|(_, it)| it.clone()).collect()
}

impl Lab<'_> {
    fn answer(&self, questions: &Questions, study: &mut Study) -> Result<(), BenchError> {
        let today = study.replayed.conditions.clone();
        let default = Conditions { strategy: DEFAULT.into(), ..today.clone() };
        let (asked, threads) = (questions.scenarios(&default), parallel::cores().min(MOST_AT_ONCE));
        study.scenarios =
            parallel::each(&asked, threads, |it| self.recall(it, &[&study.replayed]))?;

        let as_today = study.replayed.figures.first_token_p95_ms.filter(|_| questions.is_usual());
        let Some(budget) = questions.budget.or(as_today.map(|ms| AS_GOOD * ms)) else {
            return Ok(());
        };
        study.chose_budget = questions.budget.is_none();
        let known = Vec::from_iter(study.scenarios.iter().chain([&study.replayed]));
        let searches = distinct([default, today].map(|it| questions.settings(&it)).concat());
        let found = parallel::each(&searches, threads, |it| self.smallest(it, budget, &known))?;
        for (fleet, row) in found {
            study.smallest_fleets.push(fleet);
            if study.scenarios.iter().all(|it| it.conditions != row.conditions) {
                study.scenarios.push(row);
            }
        }
        Ok(())
    }

    /// Also gives that fleet's row, or else that of the largest that was tried. More engines are
    /// not always faster, so the search starts above every `known` fleet that misses the budget.
    fn smallest(
        &self,
        setting: &Conditions,
        budget_ms: Ms,
        known: &[&Row],
    ) -> Result<(SmallestFleet, Row), BenchError> {
        let sized = |engines| Conditions { engines, ..setting.clone() };
        let holds = |row: &Row| row.figures.first_token_p95_ms.is_some_and(|p95| p95 <= budget_ms);
        let sizes = |that_hold: bool| {
            let alike = known.iter().filter(|row| row.conditions == sized(row.conditions.engines));
            alike.filter(move |row| holds(row) == that_hold).map(|row| row.conditions.engines)
        };
        let in_proportion = (setting.engines as f64 * setting.load.max(1.0)).ceil() as usize;
        let mut too_few = sizes(false).max().unwrap_or(0);
        let most = (MOST_GROWTH * setting.engines).max(2 * in_proportion).max(too_few);
        let first = sizes(true).filter(|&size| size > too_few).min();
        let mut enough = first.unwrap_or(setting.engines.max(2 * too_few).min(most));
        let mut best = self.recall(&sized(enough), known)?;
        while !holds(&best) && enough < most {
            (too_few, enough) = (enough, most.min(2 * enough));
            best = self.recall(&sized(enough), known)?;
        }
        let most_tried = enough;
        while holds(&best) && enough - too_few > 1 {
            // From above, since a fleet that is far too small is slow to simulate.
            let tried = enough - (enough - too_few).div_ceil(4);
            match self.recall(&sized(tried), known)? {
                row if holds(&row) => (enough, best) = (tried, row),
                _ => too_few = tried,
            }
        }
        let Conditions { strategy, memory, load, offload, .. } = setting.clone();
        let fleet = SmallestFleet {
            strategy,
            memory,
            load,
            offload,
            budget_ms,
            engines: holds(&best).then_some(enough),
            total_mean_ms: best.figures.total_mean_ms.filter(|_| holds(&best)),
            most_tried,
        };
        Ok((fleet, best))
    }

    fn recall(&self, conditions: &Conditions, known: &[&Row]) -> Result<Row, BenchError> {
        let row = known.iter().find(|row| row.conditions == *conditions);
        row.map_or_else(|| self.replay(conditions), |&row| Ok(row.clone()))
    }

    fn replay(&self, conditions: &Conditions) -> Result<Row, BenchError> {
        let (traffic, began) = (self.traffic, Instant::now());
        self.progress.inc_length((traffic.count as f64 * conditions.load) as u64);
        self.progress.set_message(conditions.label(self.fleet.len()));
        let mut settings = json!({"scheduler": {"strategy": conditions.strategy},
            "clients": [{"name": BATCH_CLIENT, "keys": ["unused"], "priority": "batch"}]});
        if let Some(budget) = traffic.recording.fleet.budgets_ms.get(self.model) {
            settings["admission"] = json!({"slo_ms": budget});
        }
        let fleet =
            self.resized(conditions.engines).into_iter().map(|Fitted { spec, habits, .. }| {
                let times = |factor: f64| (spec.kv_tokens as f64 * factor) as usize;
                let host_tokens = conditions.offload.map_or(spec.host_tokens, times);
                (Spec { kv_tokens: times(conditions.memory), host_tokens, ..*spec }, *habits)
            });
        let script = Replay { traffic, load: conditions.load, progress: self.progress };
        let samples = sim::replay(&script, fleet.collect(), &settings.to_string())?;
        let figures = Figures::simulated(traffic, &samples);
        Ok(Row {
            conditions: conditions.clone(),
            figures,
            replay_seconds: began.elapsed().as_secs_f64(),
        })
    }

    /// The slowest leave first, and those that join are like the middle one.
    fn resized(&self, size: usize) -> Vec<&Fitted> {
        let time = |it: &Fitted| it.time_for(self.traffic.mean_prompt, self.traffic.mean_output);
        let mut fleet = Vec::from_iter(&self.fleet);
        fleet.sort_by(|a, b| time(a).total_cmp(&time(b)));
        fleet.resize(size, fleet[fleet.len() / 2]);
        fleet.sort_by_key(|engine| &engine.name);
        fleet
    }

    fn notes(&self) -> Vec<String> {
        let (traffic, recording) = (self.traffic, self.traffic.recording);
        let others = recording.requests.len() - traffic.count;
        let is_fitted = |name: &String| self.fleet.iter().any(|engine| engine.name == *name);
        let listed = recording.fleet.replicas.iter().filter(|replica| replica.model == self.model);
        let unused = listed.filter(|replica| !is_fitted(&replica.backend)).count();
        let unknown = self.fleet.iter().filter(|engine| !engine.knows_its_memory()).count();
        let batch = traffic.requests().filter(|(_, request)| request.is_batch).count();
        let notes = [
            (recording.missed > 0).then(|| format!("Requests that the recorder missed: {}.", recording.missed)),
            (others > 0).then(|| format!("Requests for other models are left out: {others}. --model chooses one.")),
            (unused > 0).then(|| format!("Backends that served too little to be fitted are left out: {unused}.")),
            (unknown > 0).then(|| {
                format!("{unknown} of its engines neither reported nor showed a limit to their KV memory, so a heavier load may do worse than is forecast.")
            }),
            (batch > 0).then(|| format!("Batch requests are replayed, but not counted in the times: {batch}.")),
            (traffic.counted_from > 0.0).then(|| {
                format!("The first {:.0} s fill the caches, and are not counted.", traffic.counted_from / 1e3)
            }),
        ];
        recording.notes.iter().cloned().chain(notes.into_iter().flatten()).collect()
    }
}
