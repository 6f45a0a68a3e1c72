//! The sets of rows that `dio bench` knows by name.

use dio_mock::{Spec, SpecFlags};
use fastrand::Rng;

use super::Row;
use super::contender::Contender;
use super::error::BadContender;
use super::faults;
use super::report::{self, Column};
use super::scenario::{Becomes, Change, Scenario, Variant, Workload};
use super::trace::Trace;
use super::traffic::{Conversation, Piece, Shape, Turn};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Suite {
    /// Latency on the main workloads
    Routing,
    /// The same with 16 and 64 engines, a small cache, and one request at a time
    Variants,
    /// Requests served in budget under overload
    Admission,
    /// Other traffic, long contexts, a burst while engines join, and two gateways
    Extra,
    /// The experiments of the DIO paper
    Paper,
    /// Fixed crowds of agents on engines fitted to GPUs; with --trace, recorded sessions too
    Crowds,
    /// Agent conversations while one engine dies, hangs, refuses or restarts
    Faults,
}

/// What the command line asks of a suite. An empty list means the suite's own choice.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) workloads: Vec<Workload>,
    pub(crate) contenders: Vec<Contender>,
    pub(crate) loads: Vec<f64>,
    /// Sizes of a crowd.
    pub(crate) agents: Vec<usize>,
    pub(crate) seeds: std::ops::Range<u64>,
    pub(crate) variant: Variant,
    pub(crate) trace: Option<Trace>,
    pub(crate) live: bool,
}

pub(crate) const NOT_HOLDING: &str = "phased,scheduler.hold=false";

const MAIN: [Workload; 6] = [
    Workload::Agents,
    Workload::AgentsMixed,
    Workload::AgentsMixedJson,
    Workload::AgentsThrottled,
    Workload::Short,
    Workload::Trace,
];

pub(super) const OVERLOADS: [Workload; 3] =
    [Workload::PrefillOverload, Workload::PrefillOverloadJson, Workload::MemoryOverload];

impl Suite {
    pub(crate) fn columns(self) -> &'static [Column] {
        use report::*;
        match self {
            Suite::Admission => ADMISSION,
            Suite::Crowds => CROWD,
            Suite::Faults => &[REQUESTS, UNSERVED, FIRST_P99, TOTAL_MEAN, TOTAL_P99, FIRST_ENGINE],
            Suite::Paper => &[TOTAL_MEAN, TOTAL_P99, FIRST_ENGINE, STICKINESS, PREDICTION_ERROR],
            _ => LATENCY,
        }
    }

    pub(crate) fn charted(self) -> &'static [Column] {
        use report::*;
        match self {
            Suite::Admission => &[IN_BUDGET, ON_TIME, SHED, FIRST_P99],
            Suite::Crowds => &CROWD[..4],
            _ => &[TOTAL_MEAN, TOTAL_P99, FIRST_MEAN, FIRST_P99],
        }
    }

    pub(crate) fn rows(self, plan: &Plan, budget_ms: f64) -> Result<Vec<Row>, BadContender> {
        let mut rows = match self {
            Suite::Routing => plan.rows(&MAIN, "", plan.variant, &plan.baselines()?),
            Suite::Variants => variants(plan)?,
            Suite::Admission => admission(plan, budget_ms)?,
            Suite::Extra => extra(plan)?,
            Suite::Paper => paper(plan)?,
            Suite::Crowds => crowds(plan)?,
            Suite::Faults => faults(plan)?,
        };
        if !plan.contenders.is_empty() {
            rows.iter_mut().for_each(|row| row.contenders.clone_from(&plan.contenders));
        }
        Ok(rows)
    }
}

impl Plan {
    fn rows(&self, usual: &[Workload], note: &str, base: Variant, with: &[Contender]) -> Vec<Row> {
        let workloads = if self.workloads.is_empty() { usual } else { &self.workloads };
        let workloads = workloads.iter().filter(|w| !w.needs_trace() || self.trace.is_some());
        let mut rows = Vec::new();
        for factor in if self.loads.is_empty() { &[1.0][..] } else { &self.loads } {
            let at = if *factor == 1.0 { String::new() } else { format!(" at {factor}x") };
            for workload in workloads.clone() {
                rows.push(self.row(&format!("{}{note}{at}", workload.name()), with, |seed| {
                    let variant = Variant { seed, load: base.load * factor, ..base };
                    workload.scenario(variant, self.trace.as_ref())
                }));
            }
        }
        rows
    }

    fn row(&self, label: &str, with: &[Contender], scenario: impl Fn(u64) -> Scenario) -> Row {
        let reports_cached = self.variant.reports_cached;
        let scenarios =
            self.seeds.clone().map(|seed| Scenario { reports_cached, ..scenario(seed) }).collect();
        Row { label: label.into(), scenarios, contenders: with.to_vec() }
    }

    fn baselines(&self) -> Result<Vec<Contender>, BadContender> {
        let rules = if self.live { &[][..] } else { &["lmetric", "cache_aware"] };
        parse(&[&["phased"], rules, &["least_loaded", "round_robin"]].concat())
    }
}

pub(crate) fn parse(names: &[&str]) -> Result<Vec<Contender>, BadContender> {
    names.iter().map(|name| Contender::parse(name)).collect()
}

/// Changes to the fleet, each with the load that it can carry.
pub(crate) fn fleet_variants(base: Variant) -> [(&'static str, Variant); 4] {
    let serial = SpecFlags { max_seqs: Some(1), ..base.engine };
    [
        (", 16 engines", Variant { engines: Some(16), ..base }),
        (", 64 engines", Variant { engines: Some(64), ..base }),
        (", small cache", Variant { cache_divisor: 6, ..base }),
        (", one at a time", Variant { engine: serial, load: base.load / 8.0, length: 8.0, ..base }),
    ]
}

fn variants(plan: &Plan) -> Result<Vec<Row>, BadContender> {
    let with = parse(&["phased", "lmetric"])?;
    let rows = fleet_variants(plan.variant).map(|(note, base)| plan.rows(&MAIN, note, base, &with));
    Ok(rows.into_iter().flatten().collect())
}

fn crowds(plan: &Plan) -> Result<Vec<Row>, BadContender> {
    use Workload::*;
    let with = parse(&["phased", NOT_HOLDING, if plan.live { "sticky" } else { "cache_aware" }])?;
    let rows = |workload: Workload, note: &str, base: Variant, usual: &[usize]| -> Vec<Row> {
        let sizes = if plan.agents.is_empty() { usual } else { &plan.agents };
        let row = |&agents: &usize| {
            let variant = Variant { agents: Some(agents), ..base };
            plan.rows(&[workload], &format!(", {agents} agents{note}"), variant, &with)
        };
        sizes.iter().flat_map(row).collect()
    };
    let base = plan.variant;
    if !plan.workloads.is_empty() {
        return Ok(match plan.agents.is_empty() {
            true => plan.rows(&[], "", base, &with),
            false => rows(Crowd, "", base, &[]),
        });
    }
    let large = SpecFlags { kv_tokens: base.engine.kv_tokens.or(Some(1_300_000)), ..base.engine };
    let two_large = Variant { engines: base.engines.or(Some(2)), engine: large, ..base };
    let all = [
        rows(Crowd, "", base, &[16, 42, 64]),
        rows(CrowdTrace, ", large memory", two_large, &[20, 44]),
        rows(CrowdTraceMixed, "", base, &[12]),
    ];
    Ok(all.into_iter().flatten().collect())
}

fn faults(plan: &Plan) -> Result<Vec<Row>, BadContender> {
    let with = parse(&["phased", "least_loaded", "round_robin"])?;
    let row = |(label, fault, recovers)| {
        plan.row(label, &with, |seed| {
            faults::scenario(Variant { seed, ..plan.variant }, fault, recovers)
        })
    };
    Ok(faults::FAULTS.map(row).into())
}

fn admission(plan: &Plan, budget_ms: f64) -> Result<Vec<Row>, BadContender> {
    let gate = |mode: &str, more: &str| {
        let text = format!("phased,admission.slo_ms={budget_ms},admission.mode={mode}{more}");
        Contender::parse(&text).map(|contender| contender.named(mode))
    };
    let modes = [gate("empirical", "")?, gate("strict", "")?, gate("rank_only", "")?];
    let mut rows = plan.rows(&OVERLOADS, "", plan.variant, &modes);
    if plan.workloads.is_empty() {
        for workload in OVERLOADS {
            let label = format!("{}, 0.7 of capacity", workload.name());
            rows.push(plan.row(&label, &modes[..1], |seed| {
                workload.scenario(
                    Variant { seed, load: 0.7 * workload.capacity(), ..plan.variant },
                    None,
                )
            }));
        }
        rows.push(
            plan.row("long replies", &modes[..1], |seed| long_replies(seed, plan.variant.spec())),
        );
        let doubled = |mode| gate(mode, ",scheduler.prediction_scale=2");
        let modes = [doubled("empirical")?, doubled("absolute")?, doubled("rank_only")?];
        rows.push(
            plan.row("predictions doubled", &modes, |seed| near_budget(seed, plan.variant.spec())),
        );
    }
    Ok(rows)
}

/// Healthy generations that take many times the budget.
pub(crate) fn long_replies(seed: u64, spec: Spec) -> Scenario {
    let traffic = Shape::unrelated(2.0, 500.0, 2000.0).draw(0.0..120e3, &mut Rng::with_seed(seed));
    Scenario::new(seed, traffic, vec![spec; 2])
}

/// Light traffic whose first tokens take about two thirds of a 2 s budget.
pub(crate) fn near_budget(seed: u64, spec: Spec) -> Scenario {
    let mut rng = Rng::with_seed(seed);
    let request = |index| {
        let at = f64::from(index) * 1200.0 + rng.f64() * 100.0;
        Conversation::single(at, vec![piece(&mut rng, 20_000..26_000)], piece(&mut rng, 20..200))
    };
    Scenario::new(seed, (0..100).map(request).collect(), vec![spec; 2])
}

fn extra(plan: &Plan) -> Result<Vec<Row>, BadContender> {
    let with = plan.baselines()?;
    let others = [Workload::Chat, Workload::Documents, Workload::LongContext];
    let mut rows = plan.rows(&others, "", plan.variant, &with);
    if plan.workloads.is_empty() && !plan.live {
        rows.push(plan.row("burst, engines join", &with, |seed| burst(seed, plan.variant.spec())));
        rows.push(plan.row("three unlike boxes", &with, unlike_boxes));
        let one = Contender::parse("phased")?.named("one gateway");
        let pair = [one.clone().gateways(2).named("two gateways"), one];
        let shared = [Workload::Agents, Workload::AgentsMixed, Workload::Short];
        rows.extend(plan.rows(&shared, "", plan.variant, &pair));
    }
    Ok(rows)
}

/// 2,000 JSON requests within a second on two engines; two more join after 5 and 10 s.
pub(crate) fn burst(seed: u64, spec: Spec) -> Scenario {
    let mut traffic =
        Shape::unrelated(2000.0, 400.0, 100.0).draw(0.0..2e3, &mut Rng::with_seed(seed));
    traffic.truncate(2000);
    let changes =
        [(5e3, 2), (10e3, 3)].map(|(at, engine)| Change { at, engine, to: Becomes::Joined });
    Scenario {
        stream: false,
        changes: changes.into(),
        ..Scenario::new(seed, traffic, vec![spec; 4])
    }
}

/// A GPU, a laptop and a CPU that run one request at a time, with minutes between messages.
pub(crate) fn unlike_boxes(seed: u64) -> Scenario {
    let serial = |step_ms, prefill_ms| Spec {
        step_ms,
        prefill_ms,
        max_seqs: 1,
        kv_tokens: 16_000,
        ..Spec::GPU
    };
    let shape =
        Shape { most_turns: 8, pause: 180e3, ..Shape::unrelated(1.0 / 600.0, 200.0, 300.0) };
    let traffic = shape.draw(0.0..12.0 * 3600e3, &mut Rng::with_seed(seed));
    let boxes = vec![serial(15.0, 0.3), serial(45.0, 3.0), serial(160.0, 20.0)];
    Scenario { ollama: true, ..Scenario::new(seed, traffic, boxes) }
}

/// About 3.3 s for 32 tokens, as the paper's T4s took.
const T4: Spec = Spec { step_ms: 100.0, prefill_ms: 0.5, ..Spec::GPU };

fn paper(plan: &Plan) -> Result<Vec<Row>, BadContender> {
    let pair = |seed, traffic, spec: Spec, slowdown| Scenario {
        stream: false,
        max_tokens: 32,
        ..Scenario::new(seed, traffic, vec![spec, Spec { slowdown, ..spec }])
    };
    let serial = |seed, count| sessions(seed, 1, count, 0);
    let learners = parse(&["nlms", "phased", "rls", "least_loaded", "round_robin"])?;
    let arm = |name: &str, scrape: bool, bonus: u32| {
        let settings =
            format!("scheduler.engine_metrics={scrape},scheduler.cache_bonus_ms={bonus}");
        Contender::parse(&format!("nlms,{settings}")).map(|contender| contender.named(name))
    };
    let mut sticky = vec![arm("nlms, bonus 400", true, 400)?];
    sticky.extend(parse(&["phased", "round_robin"])?);
    let mut factorial = vec![
        arm("nlms, scrape and bonus", true, 200)?,
        arm("nlms, scrape", true, 0)?,
        arm("nlms, bonus", false, 200)?,
        arm("nlms, neither", false, 0)?,
    ];
    for (name, scrape, ablation) in [
        ("phased, scrape and cache", true, "full"),
        ("phased, scrape", true, "no_cache"),
        ("phased, cache", false, "full"),
        ("phased, neither", false, "no_cache"),
    ] {
        let text =
            format!("phased,scheduler.engine_metrics={scrape},scheduler.ablation={ablation}");
        factorial.push(Contender::parse(&text)?.named(name));
    }
    factorial.extend(parse(&["round_robin"])?);
    let four_slots = Spec { max_seqs: 4, prefill_ms: 0.25, ..Spec::GPU };
    Ok(vec![
        plan.row("equal backends", &learners, |seed| pair(seed, serial(seed, 30), T4, 1.0)),
        plan.row("one 2x slower", &learners, |seed| pair(seed, serial(seed, 30), T4, 2.0)),
        plan.row("one 2x slower, 200 requests", &learners, |seed| {
            pair(seed, serial(seed, 200), T4, 2.0)
        }),
        plan.row("one 4x slower, 200 requests", &learners, |seed| {
            pair(seed, serial(seed, 200), Spec::GPU, 4.0)
        }),
        plan.row("sessions", &sticky, |seed| pair(seed, sessions(seed, 12, 4, 4), T4, 1.0)),
        plan.row("scrape x affinity", &factorial, |seed| {
            pair(seed, sessions(seed, 8, 4, 8), four_slots, 2.0)
        }),
    ])
}

/// `count` short JSON requests, `concurrency` at a time, on a fast engine and a slow one.
pub(crate) fn smoke(count: usize, concurrency: usize) -> Scenario {
    let mut clients = sessions(1, concurrency.min(count) as u64, count.div_ceil(concurrency), 0);
    for (index, client) in clients.iter_mut().enumerate() {
        client.turns.truncate((count - index).div_ceil(concurrency));
    }
    let engines = [0.6, 2.0].map(|slowdown| Spec { slowdown, ..Spec::GPU });
    Scenario { stream: false, max_tokens: 32, ..Scenario::new(1, clients, engines.into()) }
}

/// Sessions of back-to-back short questions with no history, which share `prompts` system prompts.
fn sessions(seed: u64, count: u64, turns: usize, prompts: u64) -> Vec<Conversation> {
    let mut rng = Rng::with_seed(seed);
    let session = |index: u64| Conversation {
        system: index.checked_rem(prompts).map(|id| Piece { id, tokens: 256 }),
        turns: (0..turns)
            .map(|_| Turn {
                pause: rng.f64() * 20.0,
                question: vec![piece(&mut rng, 10..70)],
                reply: piece(&mut rng, 32..33),
            })
            .collect(),
        history: false,
    };
    (0..count).map(session).collect()
}

fn piece(rng: &mut Rng, tokens: std::ops::Range<usize>) -> Piece {
    Piece { id: rng.u64(..), tokens: rng.usize(tokens) }
}
