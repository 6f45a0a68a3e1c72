//! Fits a simulated engine to what one backend did.
//!
//! Its requests are played to the engine model at the times when they were sent. The model's
//! constants start from the gateway's learned rates, and move by Gauss-Newton steps on their
//! logarithms until the simulated latencies meet the recorded ones. A constant of which the
//! recording says nothing stays near its start.

use dio_mock::{Engine, Job, Spec};

use super::recording::{Ending, Recorded, Recording};
use crate::engines;
use crate::tools::bench::Ms;
use crate::tools::bench::sim::Habits;
use crate::tools::bench::traffic::{blocks, mix};
use crate::trace::TracedReplica;

/// The step, a prompt token, its attention, a decoding sequence, its context, and the time that a
/// request spends outside the engine.
type Constants = [f64; COUNT];
const COUNT: usize = 6;

/// Latencies are compared as ratios, after this is added to both.
const NOISE: Ms = 20.0;
/// An error beyond this, as a logarithm, counts only in proportion: it is a stall that no model has.
const OUTLIER: f64 = 0.25;
/// How hard a constant is pulled back to its start.
const PULL: f64 = 0.05;
const PROBE: f64 = 0.1;
const MOST_ROUNDS: usize = 12;
/// The first requests meet an empty engine, as the real ones did not.
const WARM_UP: f64 = 0.1;
const UNLIMITED_MEMORY: usize = 1 << 24;
const UNLIMITED_SEQUENCES: usize = 256;
/// A limit is believed if it takes this much off the error.
const CLEARLY_BETTER: f64 = 0.95;

#[derive(Clone)]
pub(super) struct Fitted {
    pub(super) name: String,
    pub(super) spec: Spec,
    pub(super) habits: Habits,
    /// The recorded requests that it was fitted to.
    pub(super) requests: usize,
}

impl Fitted {
    pub(super) fn knows_its_memory(&self) -> bool {
        self.spec.kv_tokens != UNLIMITED_MEMORY
    }

    /// For a request of these lengths, alone.
    pub(super) fn time_for(&self, prompt: f64, output: f64) -> Ms {
        self.spec.prefill_ms * prompt + self.spec.step_ms * output
    }
}

/// `sent` are the requests that the backend got, of which the busiest `most` in a row are used.
pub(super) fn fit(
    recording: &Recording,
    replica: &TracedReplica,
    mut sent: Vec<usize>,
    most: usize,
) -> Fitted {
    let sent_at = |&index: &usize| sent_at(&recording.requests[index]);
    sent.sort_by(|a, b| sent_at(a).total_cmp(&sent_at(b)));
    let span = |run: &[usize]| run.last().map_or(0.0, sent_at) - run.first().map_or(0.0, sent_at);
    let runs = sent.windows(most.min(sent.len()).max(1));
    let busiest = runs.min_by(|a, b| span(a).total_cmp(&span(b))).unwrap_or_default();
    let evidence = Evidence::new(recording, busiest);

    let limits = limits(replica, &evidence);
    let from = |start| (evidence.descend(Model { constants: start, limits }, &start), start);
    let [first, second] = starts(replica).map(from);
    let loss = |(model, _): &(Model, _)| loss(&evidence.errors(model, true));
    let (mut model, start) =
        if loss(&second) < CLEARLY_BETTER * loss(&first) { second } else { first };
    for candidates in [Limit::Sequences, Limit::Batch, Limit::Memory] {
        model = evidence.try_limits(model, candidates, replica, &start);
    }
    let (spec, overhead) = model.spec();
    let habits = Habits {
        engine: engines::Engine::named(&replica.engine).unwrap_or_default(),
        weight: replica.weight.clamp(1, 10_000),
        max_conns: replica.max_conns,
        slots: Some(spec.max_seqs).filter(|&slots| slots < UNLIMITED_SEQUENCES),
        has_metrics: replica.has_metrics,
        reported_memory: replica.kv_tokens.map(|_| 1.0),
        reports_cached: evidence.requests.iter().any(|(request, _)| request.cached.is_some()),
        overhead,
    };
    Fitted { name: replica.backend.clone(), spec, habits, requests: busiest.len() }
}

fn sent_at(request: &Recorded) -> Ms {
    request.arrived + f64::from(request.queued)
}

/// As a GPU, whose step takes about as long for many sequences as for one; and as a CPU, on which
/// each has its own cost. The descent does not get from the one to the other.
fn starts(replica: &TracedReplica) -> [Constants; 2] {
    let step = replica.decode_ms.clamp(0.05, 1e4);
    let prefill = replica.prefill_ms.clamp(1e-3, 500.0);
    let context = step / replica.decode_doubling.clamp(500.0, 2e6);
    let attention = prefill / replica.prefill_doubling.clamp(500.0, 2e6);
    let overhead = replica.fixed_ms.clamp(1.0, 20.0);
    [(step, 1000.0 * context), (step / 8.0, step / 3.0)].map(|(step, sequence)| {
        [step, prefill, attention, sequence, context, overhead].map(f64::ln)
    })
}

fn limits(replica: &TracedReplica, evidence: &Evidence) -> Spec {
    let kv_tokens =
        replica.kv_tokens.map_or(UNLIMITED_MEMORY, |tokens| tokens.min(1 << 30) as usize);
    let max_seqs = replica.slots.unwrap_or(UNLIMITED_SEQUENCES);
    Spec {
        kv_tokens,
        host_tokens: replica.host_tokens.unwrap_or(0).min(1 << 30) as usize,
        restore_ms: replica.restore_ms.map_or(Spec::GPU.restore_ms, |ms| ms.clamp(0.0, 10.0)),
        max_seqs,
        block_tokens: evidence.block_tokens,
        ..Spec::GPU
    }
}

#[derive(Clone, Copy)]
struct Model {
    /// As logarithms.
    constants: Constants,
    limits: Spec,
}

impl Model {
    fn spec(&self) -> (Spec, Ms) {
        let [step_ms, prefill_ms, attention_ms, decode_ms, context_ms, overhead] =
            self.constants.map(f64::exp);
        (Spec { step_ms, prefill_ms, attention_ms, decode_ms, context_ms, ..self.limits }, overhead)
    }

    fn within(self, limits: Spec) -> Self {
        Self { limits, ..self }
    }

    fn moved(mut self, by: Constants, share: f64) -> Self {
        self.constants.iter_mut().zip(by).for_each(|(constant, by)| *constant += share * by);
        self
    }
}

/// What does not vary smoothly, and is chosen among a few values.
#[derive(Clone, Copy, PartialEq)]
enum Limit {
    Sequences,
    Batch,
    Memory,
}

struct Evidence {
    /// In the order in which they were sent, with the hashes of their blocks.
    requests: Vec<(Recorded, Vec<u64>)>,
    block_tokens: usize,
}

impl Evidence {
    fn new(recording: &Recording, sent: &[usize]) -> Self {
        let prompts = sent.iter().map(|&index| recording.requests[index].prompt as usize);
        // A prompt gets one or two hundred blocks, which keeps a replay quick.
        let block_tokens =
            (prompts.sum::<usize>() / sent.len().max(1) / 128).next_power_of_two().max(16);
        let request = |&index: &usize| {
            (recording.requests[index], blocks(recording.pieces(index, 0), block_tokens).1)
        };
        Self { requests: sent.iter().map(request).collect(), block_tokens }
    }

    fn try_limits(
        &self,
        model: Model,
        limit: Limit,
        replica: &TracedReplica,
        start: &Constants,
    ) -> Model {
        let limits = model.limits;
        let largest = self.requests.iter().map(|(it, _)| (it.prompt + it.output) as usize).max();
        let candidates: Vec<Spec> = match limit {
            // The gateway's count may be a guess.
            Limit::Sequences => vec![Spec { max_seqs: UNLIMITED_SEQUENCES, ..limits }],
            Limit::Batch => [512, 8192].map(|batch_tokens| Spec { batch_tokens, ..limits }).into(),
            Limit::Memory if replica.kv_tokens.is_some() => Vec::new(),
            Limit::Memory => (2..16)
                .map(|steps| (largest.unwrap_or(1) as f64 * 1.5_f64.powi(steps)) as usize)
                .map(|kv_tokens| Spec { kv_tokens, ..limits })
                .collect(),
        };
        // Memory shows in what is still cached, so for that the engine is left to its own cache.
        let loss = |model: &Model| loss(&self.errors(model, limit != Limit::Memory));
        let tried = candidates.into_iter().map(|limits| model.within(limits));
        match tried.map(|it| (loss(&it), it)).min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((least, best)) if least < CLEARLY_BETTER * loss(&model) => {
                self.descend(best, start)
            }
            _ => model,
        }
    }

    fn descend(&self, mut model: Model, start: &Constants) -> Model {
        let cost = |model: &Model| {
            let strayed =
                model.constants.iter().zip(start).map(|(now, start)| (now - start).powi(2));
            loss(&self.errors(model, true)) + PULL * strayed.sum::<f64>()
        };
        let mut least = cost(&model);
        for _ in 0..MOST_ROUNDS {
            let step = self.step(&model, start);
            let tried = [1.5, 1.0, 0.5, 0.2].map(|share| model.moved(step, share));
            let best =
                tried.map(|it| (cost(&it), it)).into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
            let Some((cost, best)) = best.filter(|(cost, _)| *cost < 0.998 * least) else { break };
            (least, model) = (cost, best);
        }
        model
    }

    fn step(&self, model: &Model, start: &Constants) -> Constants {
        let errors = self.errors(model, true);
        let slopes: [Vec<f64>; COUNT] = std::array::from_fn(|probed| {
            let probe = std::array::from_fn(|at| f64::from(at == probed));
            let [above, below] =
                [PROBE, -PROBE].map(|by| self.errors(&model.moved(probe, by), true));
            above.iter().zip(below).map(|(above, below)| (above - below) / (2.0 * PROBE)).collect()
        });
        let product = |a: &[f64], b: &[f64]| {
            let weights = errors.iter().map(|error| (OUTLIER / error.abs()).min(1.0));
            weights.zip(a.iter().zip(b)).map(|(weight, (a, b))| weight * a * b).sum::<f64>()
        };
        let normal: [Constants; COUNT] = std::array::from_fn(|row| {
            std::array::from_fn(|at| {
                product(&slopes[row], &slopes[at]) + PULL * f64::from(row == at)
            })
        });
        let wanted: Constants = std::array::from_fn(|row| {
            -product(&slopes[row], &errors) - PULL * (model.constants[row] - start[row])
        });
        // Gauss-Seidel, within the range in which the slopes can be trusted.
        let mut step = [0.0; COUNT];
        for row in (0..COUNT).cycle().take(500 * COUNT) {
            let reached: f64 = normal[row].iter().zip(step).map(|(a, b)| a * b).sum();
            step[row] = (step[row] + (wanted[row] - reached) / normal[row][row]).clamp(-1.0, 1.0);
        }
        step
    }

    /// The logarithms of simulated over recorded times, to first tokens and to ends.
    fn errors(&self, model: &Model, as_reported: bool) -> Vec<f64> {
        let (spec, overhead) = model.spec();
        let times = self.requests.iter().zip(self.play(spec, as_reported));
        let judged = times.skip((WARM_UP * self.requests.len() as f64) as usize);
        let judged = judged.filter(|((request, _), _)| request.ending == Ending::Served);
        let pairs = judged.flat_map(|((request, _), TokenTimes { first, end })| {
            let error = move |simulated: Ms, recorded: f32| {
                let recorded = f64::from(recorded - request.queued).max(0.0);
                ((simulated - sent_at(request) + overhead + NOISE) / (recorded + NOISE)).ln()
            };
            request
                .first_token
                .map(|it| error(first, it))
                .into_iter()
                .chain([error(end, request.total)])
        });
        pairs.collect()
    }

    /// With `as_reported`, the engine has just that of a prompt which the real one said that it had.
    fn play(&self, spec: Spec, as_reported: bool) -> Vec<TokenTimes> {
        let (mut engine, mut times) =
            (Engine::new(spec), vec![TokenTimes::default(); self.requests.len()]);
        let (mut unsent, mut now) = (self.requests.iter().zip(0..).peekable(), 0.0);
        loop {
            while let Some(((request, blocks), id)) =
                unsent.next_if(|((it, _), _)| sent_at(it) <= now)
            {
                let mut blocks = blocks.clone();
                if let Some(cached) = request.cached.filter(|_| as_reported) {
                    let had = (cached as usize + self.block_tokens / 2) / self.block_tokens;
                    blocks.iter_mut().skip(had).for_each(|hash| *hash = mix(*hash, id));
                    engine.preload(&blocks[..had.min(blocks.len())]);
                }
                let (prompt_tokens, output_tokens) =
                    (request.prompt as usize, request.output as usize);
                engine.submit(Job { id, blocks, prompt_tokens, output_tokens });
            }
            match (engine.begin_step(), unsent.peek()) {
                (Some(duration), _) => now += duration,
                (None, Some(((next, _), _))) => now = sent_at(next),
                (None, None) => return times,
            }
            engine.finish_step(|token| {
                let TokenTimes { first, end } = &mut times[token.job as usize];
                (*first, *end) = (if token.count == 1 { now } else { *first }, now);
            });
        }
    }
}

/// When a request had its first token, and its last.
#[derive(Clone, Copy, Default)]
struct TokenTimes {
    first: Ms,
    end: Ms,
}

/// Huber's.
fn loss(errors: &[f64]) -> f64 {
    let one = |error: f64| error.min(OUTLIER) * (2.0 * error - error.min(OUTLIER));
    errors.iter().map(|error| one(error.abs())).sum()
}
