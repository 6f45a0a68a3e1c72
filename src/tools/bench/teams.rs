//! Priority and shares among named clients, in virtual time, beside the same gateway with none.

use std::ops::Range;

use clap::ValueEnum;
use dio_mock::{Profile, Spec};
use fastrand::Rng;
use indicatif::ProgressBar;

use super::contender::Kind;
use super::crowd::Crowd;
use super::error::BenchError;
use super::measure::{Fate, Sample, medians, quantile};
use super::scenario::Scenario;
use super::traffic::{Conversation, Piece, Shape};
use super::{Ms, sim};

const ENGINES: usize = 2;
const SEEDS: Range<u64> = 1..4;
const FLOOD: usize = 500;
const BATCH_PROMPT: usize = 2000;
const CHATS: Shape = Shape::unrelated(2.0, 300.0, 200.0);
/// A flood that goes on lasts this long, and is measured after its first quarter.
const DURATION: Ms = 120e3;
const COUNTED: Range<Ms> = DURATION / 4.0..DURATION;

const NO_CLIENTS: &str = "{}";
const NIGHT_AND_DESK: &str = "clients: [{name: desk}, {name: night, priority: batch}]";

/// How 500 batch requests meet the chats.
#[derive(Clone, Copy)]
struct Flood {
    /// Each that ends is followed by another. Otherwise they come once.
    goes_on: bool,
    is_streamed: bool,
    /// From the first chat to the flood; negative if the flood comes first.
    after_chats: Ms,
}

const FLOODS: [(&str, Flood); 6] = [
    ("once, streamed", Flood { goes_on: false, is_streamed: true, after_chats: 10e3 }),
    ("once, JSON", Flood { goes_on: false, is_streamed: false, after_chats: 10e3 }),
    ("steady, streamed", Flood { goes_on: true, is_streamed: true, after_chats: 0.0 }),
    ("steady, JSON", Flood { goes_on: true, is_streamed: false, after_chats: 0.0 }),
    (
        "steady, streamed, 15 s before the chats",
        Flood { goes_on: true, is_streamed: true, after_chats: -15e3 },
    ),
    (
        "steady, JSON, 15 s before the chats",
        Flood { goes_on: true, is_streamed: false, after_chats: -15e3 },
    ),
];

/// Two Markdown tables, each of the medians of three seeds.
pub(crate) fn tables(progress: &ProgressBar) -> Result<String, BenchError> {
    let mut floods =
        "| profile | flood | the first chat's first token, ms | p95 | with no clients | chat's ms a token \
        | with no clients | batch keeps | batch alone |\n|---|---|--:|--:|--:|--:|--:|--:|--:|\n"
            .to_owned();
    let mut shares =
        "| profile | priority | served, 3 to 1 | with no clients |\n|---|---|--:|--:|\n".to_owned();
    progress.set_length((Profile::value_variants().len() * (FLOODS.len() + 2)) as u64);
    for profile in Profile::value_variants() {
        let name =
            profile.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
        for (label, flood) in FLOODS {
            let [earliest, first, first_before, pace, pace_before, keeps, alone] =
                medians(SEEDS, |seed| flood.figures(profile.spec(), seed))?;
            floods += &format!(
                "| {name} | {label} | {earliest:.0} | {first:.0} | {first_before:.0} | {pace:.0} | {pace_before:.0} | {keeps:.2} | {alone:.2} |\n"
            );
            progress.inc(1);
        }
        for priority in ["interactive", "batch"] {
            let [ratio, before] =
                medians(SEEDS, |seed| share_figures(profile.spec(), priority, seed))?;
            shares += &format!("| {name} | {priority} | {ratio:.2} | {before:.2} |\n");
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    Ok(format!(
        "Two simulated engines, in virtual time; median of seeds 1 to 3.\n\n{floods}\n{shares}"
    ))
}

impl Flood {
    /// The first chat's first token. Then chats' first token and pace, each with clients and without. Then batch work's throughput
    /// beside the chats and alone, both over what it gets alone with no clients.
    fn figures(self, engine: Spec, seed: u64) -> Result<[f64; 7], BenchError> {
        let (mixed, alone) =
            (self.scenario(engine, seed, true), self.scenario(engine, seed, false));
        let (with, without) = (play(&mixed, NIGHT_AND_DESK)?, play(&mixed, NO_CLIENTS)?);
        let best = self.throughput(&alone, &play(&alone, NO_CLIENTS)?);
        let (chats, before) = (chat_figures(&mixed, &with), chat_figures(&mixed, &without));
        let by_itself = self.throughput(&alone, &play(&alone, NIGHT_AND_DESK)?);
        Ok([
            chats.earliest,
            chats.p95,
            before.p95,
            chats.pace,
            before.pace,
            self.throughput(&mixed, &with) / best,
            by_itself / best,
        ])
    }

    fn scenario(self, engine: Spec, seed: u64, has_chats: bool) -> Scenario {
        let (mut cast, start) = (Cast::new(seed), self.after_chats.max(0.0));
        cast.add_workers(
            "night",
            FLOOD,
            if self.goes_on { rounds(engine, FLOOD) } else { 1 },
            start,
        );
        let unstreamed = 0..if self.is_streamed { 0 } else { cast.conversations.len() };
        if has_chats {
            cast.add_chats("desk", (-self.after_chats).max(0.0));
        }
        Scenario { unstreamed, ..cast.scenario(engine) }
    }

    /// Prompt and output tokens a millisecond.
    fn throughput(self, scenario: &Scenario, samples: &[Sample]) -> f64 {
        let span = if self.goes_on { COUNTED } else { flood_span(scenario, samples) };
        tokens_within(scenario, samples, "night", &span) / (span.end - span.start)
    }
}

/// What a client of share 3 is served over one of share 1 that keeps twice as many requests open,
/// with clients and without.
fn share_figures(engine: Spec, priority: &str, seed: u64) -> Result<[f64; 2], BenchError> {
    let mut cast = Cast::new(seed);
    cast.add_workers("large", FLOOD, rounds(engine, FLOOD), 0.0);
    cast.add_workers("small", 2 * FLOOD, rounds(engine, FLOOD), 0.0);
    let scenario = cast.scenario(engine);
    let ratio = |settings: &str| {
        let samples = play(&scenario, settings)?;
        let [large, small] =
            ["large", "small"].map(|team| tokens_within(&scenario, &samples, team, &COUNTED));
        Ok::<_, BenchError>(large / small)
    };
    let clients = format!(
        "clients: [{{name: large, share: 3, priority: {priority}}}, {{name: small, priority: {priority}}}]"
    );
    Ok([ratio(&clients)?, ratio(NO_CLIENTS)?])
}

/// Who sends what.
struct Cast {
    seed: u64,
    rng: Rng,
    conversations: Vec<Conversation>,
    agents: Vec<Range<usize>>,
    teams: Vec<(&'static str, Range<usize>)>,
}

impl Cast {
    fn new(seed: u64) -> Self {
        let (conversations, agents, teams) = Default::default();
        Self { seed, rng: Rng::with_seed(seed), conversations, agents, teams }
    }

    /// Each worker sends its next request when its last has ended. Replies have 100 to 300 tokens.
    fn add_workers(&mut self, team: &'static str, workers: usize, rounds: usize, start: Ms) {
        let first = self.conversations.len();
        for round in (0..workers).flat_map(|_| 0..rounds) {
            let question = vec![Piece { id: self.rng.u64(..), tokens: BATCH_PROMPT }];
            let reply = Piece { id: self.rng.u64(..), tokens: self.rng.usize(100..=300) };
            let pause = if round == 0 { start + 100.0 * self.rng.f64() } else { 0.0 };
            self.conversations.push(Conversation::single(pause, question, reply));
        }
        self.agents.extend((0..workers).map(|it| first + it * rounds..first + (it + 1) * rounds));
        self.teams.push((team, first..self.conversations.len()));
    }

    fn add_chats(&mut self, team: &'static str, start: Ms) {
        let first = self.conversations.len();
        self.conversations.extend(CHATS.draw(start..DURATION, &mut self.rng));
        self.agents.extend((first..self.conversations.len()).map(|it| it..it + 1));
        self.teams.push((team, first..self.conversations.len()));
    }

    fn scenario(self, engine: Spec) -> Scenario {
        let (crowd, teams) = (Some(Crowd { agents: self.agents, until: DURATION }), self.teams);
        Scenario {
            crowd,
            teams,
            ..Scenario::new(self.seed, self.conversations, vec![engine; ENGINES])
        }
    }
}

/// More requests than each of these workers can get through.
fn rounds(engine: Spec, workers: usize) -> usize {
    let most = ENGINES as f64 * DURATION / (engine.prefill_ms * BATCH_PROMPT as f64);
    2 + (2.0 * most / workers as f64) as usize
}

fn play(scenario: &Scenario, settings: &str) -> Result<Vec<Sample>, BenchError> {
    sim::run(scenario, &Kind::Dio { settings: settings.into(), gateways: 1 })
}

fn of_team<'a>(
    scenario: &'a Scenario,
    samples: &'a [Sample],
    team: &'a str,
) -> impl Iterator<Item = &'a Sample> {
    samples.iter().filter(move |sample| scenario.team_of(sample.conversation) == Some(team))
}

fn flood_span(scenario: &Scenario, samples: &[Sample]) -> Range<Ms> {
    let flood = || of_team(scenario, samples, "night");
    flood().map(|it| it.sent).fold(Ms::MAX, Ms::min)
        ..flood().map(|it| it.sent + it.total).fold(0.0, Ms::max)
}

fn tokens_within(scenario: &Scenario, samples: &[Sample], team: &str, span: &Range<Ms>) -> f64 {
    let ended = |it: &&Sample| {
        it.fate == Fate::Served && (span.start..=span.end).contains(&(it.sent + it.total))
    };
    of_team(scenario, samples, team)
        .filter(ended)
        .map(|it| (it.prompt_tokens + it.output_tokens) as f64)
        .sum()
}

/// Of the chats that came during the flood.
struct ChatFigures {
    /// The earliest's first token.
    earliest: Ms,
    /// Of their first tokens.
    p95: Ms,
    /// The mean time a token.
    pace: Ms,
}

fn chat_figures(scenario: &Scenario, samples: &[Sample]) -> ChatFigures {
    let flood = flood_span(scenario, samples);
    let chats = || of_team(scenario, samples, "desk").filter(|chat| flood.contains(&chat.sent));
    let first_token = |chat: &Sample| chat.first_token.unwrap_or(Ms::INFINITY);
    let decoding: Ms = chats().map(|chat| chat.total - first_token(chat)).sum();
    let tokens: usize = chats().map(|chat| chat.output_tokens - 1).sum();
    let earliest = chats().next().map_or(0.0, first_token);
    ChatFigures {
        earliest,
        p95: quantile(chats().map(first_token).collect(), 0.95),
        pace: decoding / tokens as f64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENGINE: Spec = Profile::TwoH100With32B.spec();

    #[test]
    fn chats_pass_a_flood_and_the_flood_keeps_its_pace() {
        for (label, flood) in &FLOODS[..2] {
            let figures @ [_, first, before, _, _, keeps, alone] =
                flood.figures(ENGINE, 1).unwrap();
            assert!(first <= 500.0 && before > 5000.0, "{label}: {figures:?}");
            // Until the first JSON reply ends, the flood is paced by a guessed speed.
            let least_alone = if flood.is_streamed { 0.95 } else { 0.9 };
            assert!(keeps >= 0.85 && alone >= least_alone, "{label}: {figures:?}");
        }
    }

    #[test]
    fn the_first_chat_finds_room_in_a_flood_that_had_the_fleet_to_itself() {
        for ((label, flood), engine) in FLOODS[4..].iter().zip([Profile::H100With8B.spec(), ENGINE])
        {
            let figures @ [earliest, p95, .., alone] = flood.figures(engine, 1).unwrap();
            assert!(earliest <= 1000.0 && p95 <= 500.0 && alone >= 0.95, "{label}: {figures:?}");
        }
    }

    #[test]
    fn service_follows_shares_and_not_what_is_sent() {
        let [ratio, before] = share_figures(Profile::L40SWith8B.spec(), "batch", 1).unwrap();
        assert!((2.7..=3.3).contains(&ratio) && before < 0.6, "{ratio}, {before}");
    }
}
