//! What the docs claim of the working set, tested in virtual time on crowds of made-up agents.

use dio_mock::{Profile, Spec};
use fastrand::Rng;

use super::contender::{Contender, Kind};
use super::crowd::made_up_session;
use super::measure::{Fate, Sample, Summary};
use super::scenario::{Becomes, Change, Scenario, Variant, Workload};
use super::sim::{Ask, Habits, Place, Script};
use super::suite::NOT_HOLDING;
use super::traffic::{Conversation, Piece, Shape, Turn};
use super::{Ms, sim};

const DURATION: Ms = 420e3;
const ENGINE: Spec = Profile::TwoH100With32B.spec();

/// Replies are short, since a run's time goes on their tokens.
fn crowd(agents: usize, engines: &[Spec], pace: f64) -> Scenario {
    Scenario::of_crowd(1, agents, DURATION * pace, engines.into(), |rng| {
        let mut session = made_up_session(1, rng);
        for turn in &mut session.turns {
            (turn.pause, turn.reply.tokens) = (turn.pause * pace, turn.reply.tokens.div_ceil(16));
        }
        session
    })
}

/// About twice as many as one engine's memory holds.
fn crowded() -> Scenario {
    crowd(18, &[ENGINE], 1.0)
}

/// Agents that all arrive at once with a context of `tokens`, as after an upgrade, and add little.
fn built_up(seed: u64, agents: usize, tokens: usize, pause: Ms, engine: Spec) -> Scenario {
    let mut scenario =
        Scenario::of_crowd(seed, agents, DURATION + 20.0 * pause, vec![engine], |rng| {
            let turn = |index| Turn {
                pause: pause * (0.5 + rng.f64()),
                question: vec![Piece {
                    id: rng.u64(..),
                    tokens: if index == 0 { tokens } else { 100 },
                }],
                reply: Piece { id: rng.u64(..), tokens: 40 },
            };
            Conversation { system: None, turns: (0..100).map(turn).collect(), history: true }
        });
    scenario.conversations.iter_mut().for_each(|talk| talk.turns[0].pause = 0.0);
    scenario
}

fn play(scenario: &Scenario, router: &str) -> Vec<Sample> {
    sim::run(scenario, &Contender::parse(router).unwrap().kind).unwrap()
}

/// Turns a second, and the longest wait.
fn figures(scenario: &Scenario, router: &str) -> (f64, Ms) {
    let summary = Summary::of_run(scenario, &play(scenario, router), 0.0);
    assert_eq!(summary.served, summary.requests, "{summary:?}");
    (summary.turns_per_s.unwrap(), summary.longest_wait_ms.unwrap())
}

fn assert_holding_gains(scenario: &Scenario, gain: f64) {
    let (held, not_held) = (figures(scenario, "phased"), figures(scenario, NOT_HOLDING));
    assert!(held.0 > gain * not_held.0 && held.1 < 270e3, "{held:?} {not_held:?}");
}

fn assert_nobody_is_held(scenario: &Scenario) {
    assert!(play(scenario, "phased").iter().all(|sample| sample.held == 0.0));
}

#[test]
fn holding_doubles_the_turns_of_a_crowd_that_outgrows_memory() {
    assert_holding_gains(&Workload::Crowd.scenario(Variant::default(), None), 2.0);
}

/// Consistent hashing by session, as one line of nginx does it.
const STICKY: &str = "sticky";

#[test]
fn host_memory_is_used_with_no_cached_tokens_reported_and_stickiness_does_no_better() {
    let engine = Spec { host_tokens: 3 * ENGINE.kv_tokens, ..ENGINE };
    let scenario = crowd(30, &[engine; 2], 1.0);
    let samples = play(&scenario, "phased");
    assert!(samples.iter().all(|sample| sample.held == 0.0));
    let ours = Summary::of_run(&scenario, &samples, 0.0);
    assert!(ours.cache_hits > Some(0.93), "{ours:?}");
    assert!(ours.turns_per_s >= Some(figures(&scenario, STICKY).0), "{ours:?}");
}

#[test]
fn holding_gains_where_a_crowd_outgrows_host_memory_too() {
    let engine = Spec { kv_tokens: ENGINE.kv_tokens / 2, host_tokens: ENGINE.kv_tokens, ..ENGINE };
    assert_holding_gains(&crowd(18, &[engine], 1.0), 1.7);
}

#[test]
fn stickiness_does_no_better_while_the_contexts_fit() {
    let scenario = crowd(12, &[ENGINE; 3], 1.0);
    assert!(figures(&scenario, "phased").0 >= figures(&scenario, STICKY).0);
}

#[test]
fn shares_hold_among_agents_that_take_turns() {
    let mut scenario = crowd(36, &[ENGINE], 1.0);
    let half = scenario.crowd.as_ref().unwrap().agents[18].start;
    scenario.teams = vec![("large", 0..half), ("small", half..scenario.conversations.len())];
    let settings = "clients: [{name: large, share: 3}, {name: small}]".into();
    let samples = sim::run(&scenario, &Kind::Dio { settings, gateways: 1 }).unwrap();
    let late = samples.iter().filter(|it| it.sent > DURATION / 3.0);
    let (large, small): (Vec<_>, Vec<_>) = late.partition(|it| it.conversation < half);
    assert!(large.len() > 2 * small.len(), "{} {}", large.len(), small.len());
}

#[test]
fn batch_agents_are_not_starved_and_do_not_spoil_holding() {
    let mut scenario = crowd(24, &[ENGINE], 1.0);
    let people = scenario.crowd.as_ref().unwrap().agents[18].start;
    scenario.teams = vec![("day", 0..people), ("night", people..scenario.conversations.len())];
    let settings = "{scheduler: {max_hold: 1h}, admission: {queue_timeout: 1h}, \
        server: {first_token_timeout: 1h}, clients: [{name: day}, {name: night, priority: batch}]}";
    let kind = Kind::Dio { settings: settings.into(), gateways: 1 };
    let late = |samples: Vec<Sample>, is_batch: bool| {
        let counts = |it: &&Sample| (it.conversation >= people) == is_batch;
        samples.iter().filter(counts).filter(|it| it.sent > DURATION / 3.0).count()
    };
    let samples = sim::run(&scenario, &kind).unwrap();
    let (day, night) = (late(samples.clone(), false), late(samples, true));
    let alone = late(play(&crowded(), "phased"), false);
    assert!(25 * night > day && 10 * day > 7 * alone, "{day} {night} {alone}");
}

#[test]
fn holding_gains_on_much_faster_and_much_slower_engines() {
    for slowdown in [0.1, 5.0] {
        let scenario = crowd(18, &[Spec { slowdown, ..ENGINE }], slowdown);
        let patient = |router: &str| {
            let limits =
                ["scheduler.max_hold", "admission.queue_timeout", "server.first_token_timeout"];
            figures(&scenario, &format!("{router},{}=1h", limits.join("=1h,"))).0
        };
        let (held, not_held) = (patient("phased"), patient(NOT_HOLDING));
        assert!(held > 1.7 * not_held, "{slowdown}: {held} {not_held}");
    }
}

#[test]
fn holding_gains_on_a_crowd_that_arrives_with_its_contexts_and_hardly_pauses() {
    assert_holding_gains(&built_up(1, 16, 30_000, 50.0, ENGINE), 1.7);
}

#[test]
fn holding_costs_little_where_agents_pause_for_long() {
    assert_holding_gains(&built_up(1, 24, 50_000, 60e3, Profile::H100With8B.spec()), 0.95);
}

#[test]
fn a_stale_gauge_drives_no_resident_away() {
    let scenario = Workload::Crowd.scenario(Variant { length: 0.5, ..Variant::default() }, None);
    let mut samples = play(&scenario, "phased,scheduler.metrics_interval_s=20s");
    samples.retain(|sample| sample.sent > 300e3);
    samples.sort_by_key(|sample| sample.conversation);
    let moved = samples.windows(2).filter(|pair| {
        let (last, next) = (&pair[0], &pair[1]);
        next.conversation == last.conversation
            && next.engine != last.engine
            && next.held == 0.0
            && next.prompt_tokens > 20_000
    });
    assert_eq!(moved.count(), 0);
}

#[test]
fn holding_gains_where_tools_or_json_hide_the_first_token() {
    assert_holding_gains(&Scenario { tools: true, ..crowded() }, 1.7);
    assert_holding_gains(&Scenario { stream: false, ..crowded() }, 1.7);
}

#[test]
fn a_conversation_that_edits_the_end_of_its_prompt_is_still_known() {
    let mut scenario = crowded();
    for talk in &mut scenario.conversations {
        let prompts: Vec<Vec<Piece>> = (0..talk.turns.len())
            .map(|turn| talk.messages(turn).flat_map(|(_, pieces)| pieces).copied().collect())
            .collect();
        for (index, (turn, prompt)) in talk.turns.iter_mut().zip(prompts).enumerate() {
            turn.question = [prompt, vec![Piece { id: index as u64, tokens: 100 }]].concat();
        }
        (talk.system, talk.history) = (None, false);
    }
    assert_holding_gains(&scenario, 1.7);
}

#[test]
fn nobody_is_held_while_the_contexts_fit() {
    assert_nobody_is_held(&crowd(4, &[ENGINE], 1.0));
}

#[test]
fn nobody_is_held_where_the_size_of_the_memory_is_unknown() {
    assert_nobody_is_held(&Scenario { ollama: true, ..crowded() });
}

#[test]
fn an_engine_that_holds_more_than_it_says_is_not_starved() {
    let engine = Spec { kv_tokens: 4 * ENGINE.kv_tokens, ..ENGINE };
    for reports_cached in [true, false] {
        let honest = Scenario { reports_cached, ..crowd(10, &[engine], 1.0) };
        let modest = Scenario { reported_memory: 0.25, ..honest.clone() };
        let (honest, modest) = (figures(&honest, "phased"), figures(&modest, "phased"));
        assert!(modest.0 > 0.95 * honest.0, "{reports_cached}: {modest:?} {honest:?}");
    }
}

/// As with a hybrid or a sliding-window model.
#[test]
fn holding_gains_on_an_engine_that_holds_less_than_it_says() {
    for (reports_cached, reported_memory) in [(true, 1.2), (false, 1.2), (true, 4.0), (false, 4.0)]
    {
        let scenario = Scenario {
            reports_cached,
            reported_memory,
            ..crowd(18, &[Spec { slowdown: 0.5, ..ENGINE }], 1.0)
        };
        assert_holding_gains(&scenario, 1.7);
    }
}

/// Some agents' prompts change at their start on every turn, in a way that the gateway cannot see.
struct LosingHits(Scenario, usize);

impl Script for LosingHits {
    fn openings(&self) -> Vec<(Ms, Place)> {
        self.0.openings()
    }

    fn after(&self, place: Place, now: Ms) -> Option<(Ms, Place)> {
        self.0.after(place, now)
    }

    fn ask(&self, place: Place) -> Ask {
        let mut ask = self.0.ask(place);
        if place.conversation.is_multiple_of(self.1) {
            ask.pieces[0].id = (place.conversation << 16 | place.turn) as u64;
        }
        ask
    }
}

#[test]
fn clients_that_lose_their_hits_do_not_make_holding_a_loss() {
    for one_in in [1, 3] {
        let script = LosingHits(crowd(6, &[ENGINE], 1.0), one_in);
        let turns = |settings| {
            let fleet = vec![(ENGINE, Habits::of(&script.0))];
            sim::replay(&script, fleet, settings).unwrap().len() as f64
        };
        let (held, not_held) = (turns("{}"), turns("scheduler: {hold: false}"));
        assert!(held > 0.95 * not_held, "{one_in}: {held} {not_held}");
    }
}

#[test]
fn questions_on_shared_documents_are_not_taken_for_agents() {
    let variant = Variant { cache_divisor: 6, ..Variant::default() };
    let samples = play(&Workload::Documents.scenario(variant, None), "phased");
    assert!(50 * samples.iter().filter(|sample| sample.held > 0.0).count() < samples.len());
}

#[test]
fn small_chats_and_one_off_prompts_do_not_wait_behind_agents() {
    let chats = Shape { most_turns: 4, pause: 5e3, ..Shape::unrelated(0.05, 300.0, 30.0) };
    let documents = Shape { opening_tokens: 12_000, ..Shape::unrelated(0.02, 300.0, 30.0) };
    let (mut scenario, mut rng) = (crowded(), Rng::with_seed(1));
    let agents = scenario.conversations.len();
    for talk in [chats, documents].map(|shape| shape.draw(150e3..DURATION, &mut rng)).concat() {
        let index = scenario.conversations.len();
        scenario.crowd.as_mut().unwrap().agents.push(index..index + 1);
        scenario.conversations.push(talk);
    }
    let wait = |router| {
        let mut samples = play(&scenario, router);
        samples.retain(|sample| sample.conversation >= agents);
        Summary::of(&samples, 0.0).first_token_ms.unwrap().mean
    };
    let (held, not_held) = (wait("phased"), wait(NOT_HOLDING));
    assert!(held < 3000.0 && held < not_held / 3.0, "{held} {not_held}");
}

#[test]
fn a_held_request_goes_through_before_a_deadline() {
    let scenario = crowded();
    let longest_hold = |setting: &str| {
        let samples = play(&scenario, &format!("phased,{setting}"));
        let held = samples.iter().filter(|sample| sample.held > 0.0);
        assert!(held.clone().all(|sample| sample.fate == Fate::Served), "{setting}");
        held.map(|sample| sample.held).reduce(Ms::max).unwrap()
    };
    assert!((5e3..5.2e3).contains(&longest_hold("scheduler.max_hold=5s")));
    assert!(longest_hold("admission.slo_ms=30s") < 24e3);
    assert!(longest_hold("admission.queue_timeout=40s") < 32e3);
    // With few slots it must then wait for room, and the two waits have one timeout.
    let narrow = crowd(30, &[Spec { max_seqs: 2, ..ENGINE }], 1.0);
    let hurried = play(&narrow, "phased,admission.queue_timeout=20s");
    let refused = hurried.iter().filter(|it| it.held > 0.0 && it.fate != Fate::Served);
    assert!(refused.map(|it| it.total).reduce(Ms::max).unwrap() < 20.2e3);
}

#[test]
fn the_crowd_outlasts_an_engine_that_dies_and_returns() {
    let changes = [(150e3, Becomes::Dead), (180e3, Becomes::Healthy)];
    let changes = changes.map(|(at, to)| Change { at, engine: 0, to }).into();
    let scenario = Scenario { changes, ..crowd(30, &[ENGINE; 2], 1.0) };
    let samples = play(&scenario, "phased");
    assert!(samples.iter().all(|sample| sample.fate == Fate::Served));
    let late: Vec<_> = samples.into_iter().filter(|sample| sample.sent > 280e3).collect();
    let late = Summary::of(&late, 0.0);
    assert!(3 * late.served_by["e0"] > late.served && late.cache_hits > Some(0.7), "{late:?}");
}
