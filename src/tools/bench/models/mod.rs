//! More models than the devices hold: dio beside two other rules, each with its best fixed placement.
//!
//! A switch drops the engine's cache. dio may wake a model on any device. Its rule was tuned on
//! other seeds than the published 21 to 41.

mod placement;
#[cfg(test)]
mod tests;

use std::ops::Range;

use dio_mock::Spec;
use fastrand::Rng;
use indicatif::ProgressBar;

use super::contender::Kind;
use super::crowd::made_up_session;
use super::error::BenchError;
use super::live::Live;
use super::measure::{Fate, Sample, Spread, quantile};
use super::rivals::Rival;
use super::scenario::Scenario;
use super::swapping::Swapping;
use super::trace::Sessions;
use super::traffic::{Conversation, Piece, Turn, exponential};
use super::{Ms, parallel, sim};

const HOUR: Ms = 3600e3;

pub(crate) struct Row {
    pub(crate) label: &'static str,
    pub(crate) scenarios: Vec<Scenario>,
}

pub(crate) struct Runner {
    /// `None` is virtual time.
    pub(crate) live: Option<Live>,
    pub(crate) parallel: usize,
}

/// The waits are for a first token, or for a refusal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Figures {
    mean: Ms,
    p99: Ms,
    longest: Ms,
    agent_turns: f64,
    unserved: f64,
}

/// The traffic of one run, as it is put together.
pub(crate) struct Cast {
    seed: u64,
    scenario: Scenario,
    swapping: Swapping,
}

impl Cast {
    pub(crate) fn new(
        seed: u64,
        (devices, models): (usize, usize),
        switch: Ms,
        until: Ms,
        engine: Spec,
    ) -> Self {
        let swapping = Swapping { models, devices, switch, model_of: Vec::new(), agents: 0, until };
        Self {
            seed,
            scenario: Scenario::new(seed, Vec::new(), vec![engine; devices * models]),
            swapping,
        }
    }

    /// They take these models in turn. Call it first.
    fn agents(
        mut self,
        count: usize,
        models: Range<usize>,
        session: impl FnMut(&mut Rng) -> Conversation,
    ) -> Self {
        self.scenario = Scenario::of_crowd(
            self.seed,
            count,
            self.swapping.until,
            self.scenario.engines,
            session,
        );
        for (agent, model) in self.scenario.clients().into_iter().zip(models.cycle()) {
            self.swapping.model_of.extend(agent.map(|_| model));
        }
        self.swapping.agents = self.swapping.model_of.len();
        self
    }

    /// Sessions of 1 to 9 turns, 25 s apart on average, on models of Zipf popularity.
    pub(crate) fn people(mut self, one_every: Ms, models: Range<usize>) -> Self {
        let rng = &mut Rng::with_seed(!self.seed);
        let weights = Vec::from_iter((1..=models.len()).map(|rank| 1.0 / rank as f64));
        let mut at = exponential(rng, one_every);
        while at < self.swapping.until {
            let mut drawn = rng.f64() * weights.iter().sum::<f64>();
            let is_it = |weight: &f64| {
                drawn -= weight;
                drawn < 0.0
            };
            self.swapping.model_of.push(models.start + weights.iter().position(is_it).unwrap_or(0));
            let turns = (0..rng.usize(1..=9)).map(|turn| Turn {
                pause: if turn == 0 { at } else { exponential(rng, 25e3) },
                question: vec![Piece {
                    id: rng.u64(..),
                    tokens: 8 + exponential(rng, 150.0) as usize,
                }],
                reply: Piece { id: rng.u64(..), tokens: rng.usize(600..=750) },
            });
            let (system, index) =
                (Some(Piece { id: self.seed, tokens: 500 }), self.scenario.conversations.len());
            self.scenario.conversations.push(Conversation {
                system,
                turns: turns.collect(),
                history: true,
            });
            self.scenario.crowd.iter_mut().for_each(|crowd| crowd.agents.push(index..index + 1));
            at += exponential(rng, one_every);
        }
        self
    }

    pub(crate) fn scenario(self) -> Scenario {
        Scenario { swapping: Some(self.swapping), ..self.scenario }
    }
}

/// The last row needs recorded sessions.
pub(crate) fn rows(seeds: Range<u64>, engine: Spec, recorded: Option<&Sessions<'_>>) -> Vec<Row> {
    let row = |label, cast: &dyn Fn(u64) -> Cast| Row {
        label,
        scenarios: seeds.clone().map(|seed| cast(seed).scenario()).collect(),
    };
    let mut rows = vec![
        row("3 GPUs, 8 models, 6 s", &|seed| {
            Cast::new(seed, (3, 8), 6e3, HOUR, engine).people(20e3, 0..8)
        }),
        row("the same, 40 s, a third of the traffic", &|seed| {
            Cast::new(seed, (3, 8), 40e3, 2.0 * HOUR, engine).people(60e3, 0..8)
        }),
        row("1 GPU, 6 agents and people, 6 s", &|seed| {
            let cast = Cast::new(seed, (1, 3), 6e3, HOUR / 2.0, engine);
            cast.agents(6, 0..1, |rng| made_up_session(seed, rng)).people(100e3, 1..3)
        }),
    ];
    rows.extend(recorded.map(|sessions| {
        row("1 GPU, 2 models, 4 recorded agents, 40 s", &|seed| {
            Cast::new(seed, (1, 2), 40e3, HOUR, engine)
                .agents(4, 0..2, |rng| sessions.draw(seed, rng))
        })
    }));
    rows
}

impl Runner {
    /// A Markdown table of medians, with dio's figures over the rivals' below each row.
    pub(crate) fn table(&self, rows: &[Row], progress: &ProgressBar) -> Result<String, BenchError> {
        let mut table = "| fleet, and a switch's time | rule | mean wait, s | p99 | longest | agents' turns | not served |\n\
            |---|---|--:|--:|--:|--:|--:|\n"
            .to_owned();
        for (row, [own, llama_swap, in_order]) in rows.iter().zip(self.medians(rows, progress)?) {
            let has_agents = own.agent_turns + llama_swap.agent_turns > 0.0;
            let named = [
                ("dio", own),
                (Rival::LlamaSwap.name(), llama_swap),
                (Rival::InOrder.name(), in_order),
            ];
            for (name, it) in named {
                let (label, [mean, p99, longest]) = (
                    if name == "dio" { row.label } else { "" },
                    [it.mean, it.p99, it.longest].map(|ms| ms / 1e3),
                );
                let turns = if has_agents { it.agent_turns.to_string() } else { String::new() };
                table += &format!(
                    "| {label} | {name} | {mean:.1} | {p99:.1} | {longest:.1} | {turns} | {} |\n",
                    it.unserved
                );
            }
            let over_best = |of: fn(&Figures) -> f64| of(&own) / of(&llama_swap).min(of(&in_order));
            let [mean, p99, longest] =
                [over_best(|it| it.mean), over_best(|it| it.p99), over_best(|it| it.longest)];
            let turns = has_agents.then(|| {
                format!("{:.2}", own.agent_turns / llama_swap.agent_turns.max(in_order.agent_turns))
            });
            table += &format!(
                "| | dio over the better | {mean:.2} | {p99:.2} | {longest:.2} | {} | |\n",
                turns.unwrap_or_default()
            );
        }
        Ok(table)
    }

    /// For each row: dio's, llama-swap's rule's, and first come, first served's.
    fn medians(
        &self,
        rows: &[Row],
        progress: &ProgressBar,
    ) -> Result<Vec<[Figures; 3]>, BenchError> {
        let scenarios = rows.iter().flat_map(|row| &row.scenarios);
        let rules = [None, Some(Rival::LlamaSwap), Some(Rival::InOrder)];
        let runs =
            Vec::from_iter(scenarios.flat_map(|scenario| rules.map(|rule| (scenario, rule))));
        progress.set_length(runs.iter().map(|(scenario, _)| scenario.requests() as u64).sum());
        // Before any timed run begins.
        let runs = parallel::each(&runs, parallel::cores(), |&(scenario, rule)| {
            let kind = match rule {
                Some(rival) => placement::best(scenario, rival)?,
                None => Kind::Dio { settings: "{}".into(), gateways: 1 },
            };
            Ok::<_, BenchError>((scenario, kind))
        })?;
        let figures = parallel::each(&runs, self.parallel, |(scenario, kind)| {
            let samples = match &self.live {
                Some(live) => live.play(scenario, kind, progress)?,
                None => sim::run(scenario, kind)
                    .inspect(|_| progress.inc(scenario.requests() as u64))?,
            };
            Ok::<_, BenchError>(Figures::of(scenario, &samples))
        })?;
        progress.finish_and_clear();
        let mut left = &figures[..];
        let medians = |row: &Row| {
            let own = left.split_off(..rules.len() * row.scenarios.len()).unwrap_or_default();
            std::array::from_fn(|rule| Figures::median(own.iter().skip(rule).step_by(rules.len())))
        };
        Ok(rows.iter().map(medians).collect())
    }
}

impl Figures {
    fn of(scenario: &Scenario, samples: &[Sample]) -> Self {
        let (agents, until) =
            scenario.swapping.as_ref().map_or((0, 0.0), |it| (it.agents, it.until));
        let waits = || samples.iter().map(|it| it.first_token.unwrap_or(it.total));
        let Spread { mean, p99, .. } = Spread::of(waits()).unwrap_or_default();
        let served = || samples.iter().filter(|it| it.fate == Fate::Served);
        Self {
            mean,
            p99,
            longest: waits().fold(0.0, Ms::max),
            agent_turns: served()
                .filter(|it| it.conversation < agents && it.sent + it.total < until)
                .count() as f64,
            unserved: (samples.len() - served().count()) as f64,
        }
    }

    /// But for `unserved`, which is the sum.
    fn median<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let of = |figure: fn(&Self) -> f64| quantile(all.clone().map(figure).collect(), 0.5);
        Self {
            mean: of(|it| it.mean),
            p99: of(|it| it.p99),
            longest: of(|it| it.longest),
            agent_turns: of(|it| it.agent_turns),
            unserved: all.clone().map(|it| it.unserved).sum(),
        }
    }
}
