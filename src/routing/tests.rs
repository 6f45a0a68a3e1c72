//! The router's own rules. Its latencies are tested in `bench::claims`.

mod absences;
mod hits;
mod peers;

use std::sync::Arc;
use std::task::Waker;

use fastrand::Rng;

use super::*;
use crate::api::PromptHasher;
use crate::config::{Address, BackendSpec, Settings, StrategyName};
use crate::engines::{EngineFacts, ModelFacts, Probe};
use crate::model::{ByteCount, Instant, Millis, Tokens, Usage};

struct Rig {
    router: Router,
    rng: Rng,
    now: Instant,
}

fn member(id: &str, host: &str) -> Member {
    let spec = BackendSpec::new(id, Address::parse(&format!("{host}:8000")).unwrap());
    Member::new(spec, Vec::new())
}

fn members(count: usize) -> Vec<Member> {
    (0..count).map(|index| member(&format!("b{index}"), &format!("host{index}"))).collect()
}

/// Turns of 2 KB, each named by a number.
fn conversation(turns: &[u64]) -> Request {
    let mut hasher = PromptHasher::new(0);
    for turn in turns {
        hasher.text(&turn.to_le_bytes().repeat(256));
        hasher.end_message();
    }
    Request { prompt: hasher.finish(), stream: true, ..Request::default() }
}

impl Rig {
    fn new(settings: Settings, members: Vec<Member>) -> Self {
        let router = Router::new(Arc::new(settings), Policy::default(), 0);
        let rig = Self { router, rng: Rng::with_seed(1), now: Instant::START };
        rig.announce(members);
        Self { now: Instant::START + Millis(60e3), ..rig }
    }

    fn announce(&self, members: Vec<Member>) {
        self.router.set_backends(members, self.now);
        for backend in self.router.backends().iter() {
            self.describe(backend, ModelFacts::default());
            self.router.report_probe(backend, Probe::Up, self.now);
        }
    }

    fn describe(&self, backend: &Backend, model: ModelFacts) {
        let models = Some(vec![ModelFacts { name: "m".into(), ..model }]);
        self.router.report_facts(backend, EngineFacts { models, ..EngineFacts::default() });
    }

    fn route(&mut self, request: Request, tried: &Tried) -> Routed {
        self.route_to("m", request, tried)
    }

    fn route_to(&mut self, model: &str, request: Request, tried: &Tried) -> Routed {
        let (settings, tried) = (self.router.settings(), tried.clone());
        let pool = self.router.resolve(Some(model), &settings).unwrap();
        let query = BackendQuery { tried, ..BackendQuery::new(Arc::new(request), pool, settings) };
        self.router.route(&query, self.now, &mut self.rng)
    }

    fn send(&mut self, request: Request) -> Assignment {
        let Routed::Go(sent) = self.route(request, &Tried::default()) else { panic!("not sent") };
        *sent
    }

    /// Returns the backend's id, and whether it had the prefix.
    fn serve(&mut self, request: Request) -> (String, bool) {
        let sent = self.send(request);
        let served = (sent.backend.replica.backend.id.to_string(), sent.backend.affinity_hit);
        self.now += sent.backend.forecast.total();
        sent.finish(Usage::default(), ByteCount(400), self.now).learn(&self.router.history);
        served
    }
}

#[test]
fn the_index_has_one_ceiling_whatever_the_number_of_backends() {
    for backends in [2, 200] {
        let settings = Settings { prefix_index_blocks: 2048, ..Settings::default() };
        let mut rig = Rig::new(settings, members(backends));
        for prompt in 0..2000 {
            rig.send(conversation(&[prompt]));
        }
        assert!((1024..=2048).contains(&rig.router.caches.index.len()), "{backends} backends");
        assert!(rig.router.caches.index.evictions() > 10_000);
    }
}

#[test]
fn conversations_with_one_opener_each_keep_their_backend() {
    let mut rig = Rig::new(Settings::default(), members(2));
    let mut chats = [vec![0, 100, 101, 102], vec![0, 200, 201, 202]];
    let first = chats.clone().map(|turns| rig.send(conversation(&turns)));
    let homes = first.map(|sent| sent.backend.replica.backend.id.to_string());
    assert_ne!(homes[0], homes[1]);
    for _ in 0..10 {
        for (turns, home) in chats.iter_mut().zip(&homes) {
            turns.push(turns[turns.len() - 1] + 1);
            assert_eq!(rig.serve(conversation(turns)), (home.clone(), true));
        }
    }
}

#[test]
fn slow_engines_share_the_first_requests_evenly() {
    let mut rig = Rig::new(Settings::default(), members(2));
    let open = [0.0, 2000.0, 500.0, 500.0].map(|pause| {
        rig.now += Millis(pause);
        rig.router.tick(rig.now, &mut rig.rng);
        rig.send(conversation(&[rig.now.since_start().0 as u64]))
    });
    assert_eq!(open.iter().filter(|sent| &*sent.backend.replica.backend.id == "b0").count(), 2);
}

#[test]
fn a_silent_backend_is_avoided_once_speeds_are_known() {
    let mut rig = Rig::new(Settings::default(), members(2));
    rig.serve(conversation(&[0]));
    rig.router.tick(rig.now, &mut rig.rng);
    let silent = rig.send(conversation(&[1]));
    rig.now += Millis(2000.0);
    rig.router.tick(rig.now, &mut rig.rng);
    let open = [2, 3].map(|prompt| rig.send(conversation(&[prompt])));
    assert!(
        open.iter()
            .all(|sent| sent.backend.replica.backend.id != silent.backend.replica.backend.id)
    );
}

#[test]
fn a_failed_request_and_a_restarted_engine_leave_no_prefix_behind() {
    let mut rig = Rig::new(Settings::default(), members(1));
    let sent = rig.send(conversation(&[1]));
    rig.router.drop_attempt(sent, Dropped::Failed, rig.now);
    assert!(!rig.serve(conversation(&[1, 2])).1);
    assert!(rig.serve(conversation(&[1, 2, 3])).1);
    let backend = rig.router.backend("b0").unwrap();
    rig.router.report_probe(&backend, Probe::Down("refused".into()), rig.now);
    rig.router.report_probe(&backend, Probe::Up, rig.now + Millis(1.0));
    assert!(!rig.serve(conversation(&[1, 2, 3, 4])).1);
}

#[test]
fn a_re_send_prefers_a_healthy_backend_then_a_resting_one_then_the_one_that_failed() {
    let mut rig = Rig::new(Settings::default(), members(3));
    let resting = rig.router.backend("b1").unwrap();
    resting.lock().take_out(Fitness::Failing, "it broke".into(), rig.now);
    let failed = rig.router.backend("b0");
    let tried = Tried { just_failed: failed, used_last_resort: true, ..Tried::default() };
    for expected in ["b2", "b1", "b0"] {
        let Routed::Go(sent) = rig.route(conversation(&[1]), &tried) else { panic!("not sent") };
        assert_eq!(&*sent.backend.replica.backend.id, expected);
        rig.router.report_probe(
            &sent.backend.replica.backend,
            Probe::Down("refused".into()),
            rig.now,
        );
    }
}

#[test]
fn scores_stay_finite_with_no_samples_no_tokens_and_a_huge_budget() {
    use StrategyName::*;
    for strategy in [Phased, Nlms, Rls, Ewma, Static, LeastLoaded, RoundRobin] {
        let mut rig = Rig::new(Settings { strategy, ..Settings::default() }, members(2));
        for max_tokens in [None, Some(0), Some(1_000_000_000), Some(u64::MAX), None] {
            let sent = rig
                .send(Request { max_tokens: max_tokens.map(Tokens::from), ..Request::default() });
            assert!(
                (sent.predicted() + sent.backend.forecast.total()).0.is_finite(),
                "{strategy:?}"
            );
            let zero = Some(Tokens::ZERO);
            let usage = Usage { prompt_tokens: zero, output_tokens: zero, ..Usage::default() };
            sent.finish(usage, ByteCount::ZERO, rig.now).learn(&rig.router.history);
        }
    }
}

#[test]
fn a_backend_that_is_renamed_keeps_its_load_its_mark_and_its_prefixes() {
    let mut rig = Rig::new(Settings::default(), members(3));
    rig.router.set_drained("b0", true);
    rig.router.set_drained("b2", true);
    let open = rig.send(conversation(&[1]));
    let saved = Saved::of(&rig.router, rig.now);
    let shortened = || vec![member("b0", "host1"), member("b1", "host2")];
    rig.announce(shortened());
    assert_eq!(rig.router.backend("b0").unwrap().lock().load.requests(), 1);
    drop(open);
    assert_eq!(rig.router.backend("b0").unwrap().lock().load.requests(), 0);

    let restarted = Rig::new(Settings::default(), shortened());
    assert!(saved.restore(&restarted.router, rig.now).is_empty());
    for mut rig in [rig, restarted] {
        assert!(!rig.router.backend("b1").unwrap().can_serve(rig.now));
        assert_eq!(rig.serve(conversation(&[1, 2])), ("b0".into(), true));
    }
}

#[test]
fn a_context_that_is_too_small_is_avoided_unless_all_are() {
    let mut rig = Rig::new(Settings::default(), members(2));
    for (id, context) in [("b0", 100), ("b1", 1000)] {
        let model = ModelFacts { context: Some(context), ..ModelFacts::default() };
        rig.describe(&rig.router.backend(id).unwrap(), model);
    }
    let open: Vec<_> = (0..20).map(|prompt| rig.send(conversation(&[prompt]))).collect();
    assert!(open.iter().all(|sent| &*sent.backend.replica.backend.id == "b1"));
    assert_eq!(rig.serve(conversation(&[30, 31, 32, 33])).0, "b0");
}

#[test]
fn a_host_that_has_the_model_loaded_is_preferred() {
    let mut rig = Rig::new(Settings::default(), members(3));
    for (id, loaded) in [("b0", false), ("b1", true), ("b2", false)] {
        let model = ModelFacts { loaded: Some(loaded), ..ModelFacts::default() };
        rig.describe(&rig.router.backend(id).unwrap(), model);
    }
    assert!((0..10).all(|prompt| rig.serve(conversation(&[prompt])).0 == "b1"));
}

#[test]
fn neither_a_test_nor_a_trial_loads_a_model() {
    for is_out in [false, true] {
        let mut rig = Rig::new(Settings::default(), members(2));
        let (warm, cold) = (rig.router.backend("b0").unwrap(), rig.router.backend("b1").unwrap());
        let listed = |loaded| ModelFacts { loaded: Some(loaded), ..ModelFacts::default() };
        rig.describe(&warm, listed(true));
        rig.describe(&cold, listed(false));
        if is_out {
            cold.lock().take_out(Fitness::Failing, "it broke".into(), rig.now);
        }
        let reaches_b1 = |rig: &mut Rig, prompts: std::ops::Range<u64>| {
            prompts.into_iter().any(|prompt| {
                rig.now += Millis::seconds(30.0);
                rig.router.tick(rig.now, &mut rig.rng);
                rig.serve(conversation(&[prompt])).0 == "b1"
            })
        };
        assert!(!reaches_b1(&mut rig, 0..500));
        rig.describe(&cold, listed(true));
        assert!(reaches_b1(&mut rig, 500..505));
    }
}

#[test]
fn a_resumed_reply_stays_with_its_build_of_the_model() {
    let mut rig = Rig::new(Settings::default(), members(2));
    for (id, digest) in [("b0", "old"), ("b1", "new")] {
        let model = ModelFacts { digest: Some(digest.into()), ..ModelFacts::default() };
        rig.describe(&rig.router.backend(id).unwrap(), model);
    }
    let never = vec![rig.router.backend("b0").unwrap()];
    let tried = Tried { digest: Some("old".into()), never, ..Tried::default() };
    assert!(matches!(rig.route(conversation(&[1]), &tried), Routed::Refused(Refusal::NoBackend)));
}

#[test]
fn the_queue_holds_ten_thousand_and_serves_them_in_order() {
    let mut only = member("b0", "host0");
    only.spec.max_conns = 1;
    let mut rig = Rig::new(Settings::default(), vec![only]);
    let open = rig.send(Request::default());
    let mut wait = || match rig.route(Request::default(), &Tried::default()) {
        Routed::Queued(place) => Some(place),
        _ => None,
    };
    let mut places: Vec<_> = std::iter::from_fn(&mut wait).take(20_000).collect();
    assert_eq!(places.len(), 10_000);
    drop((places.remove(0), open));
    rig.router.serve_waiters(None, rig.now, &mut rig.rng);
    assert!(places[1].poll(Waker::noop()).is_none());
    assert!(matches!(places[0].poll(Waker::noop()), Some(WaitOutcome::Go(_))));
    assert_eq!(rig.router.queue_depth(), 9998);
}

#[test]
fn a_large_fleet_finds_a_conversations_backend_and_the_last_one_with_room() {
    let mut fleet = members(300);
    fleet.iter_mut().for_each(|member| member.spec.max_conns = 1);
    let mut rig = Rig::new(Settings::default(), fleet);
    for chat in (0..200).step_by(10) {
        let turns = Vec::from_iter(chat..chat + 10);
        let (home, _) = rig.serve(conversation(&turns[..9]));
        assert_eq!(rig.serve(conversation(&turns)), (home, true));
    }
    let open: Vec<_> = (0..300).map(|_| rig.send(Request::default())).collect();
    assert!(matches!(rig.route(Request::default(), &Tried::default()), Routed::Queued(_)));
    drop(open);
}

#[test]
fn a_flooded_model_leaves_room_in_the_queue_and_holds_no_other_up() {
    let mut fleet = members(2);
    fleet.iter_mut().for_each(|member| member.spec.max_conns = 1);
    let mut rig = Rig::new(Settings { queue_size: 100, ..Settings::default() }, fleet);
    let other = rig.router.backends()[1].clone();
    let models = Some(vec![ModelFacts { name: "other".into(), ..ModelFacts::default() }]);
    rig.router.report_facts(&other, EngineFacts { models, ..EngineFacts::default() });
    let mut flood = |model| -> Vec<Routed> {
        let route = || rig.route_to(model, Request::default(), &Tried::default());
        let is_taken = |routed: &Routed| !matches!(routed, Routed::Refused(_));
        std::iter::repeat_with(route).take(200).take_while(is_taken).collect()
    };
    let (flooded, mut others) = (flood("m"), flood("other"));
    // The first of each was sent.
    assert_eq!((flooded.len() - 1, others.len() - 1), (90, 9));

    drop(others.remove(0));
    rig.router.serve_waiters(Some(&other), rig.now, &mut rig.rng);
    let Routed::Queued(next) = &others[0] else { panic!("not queued") };
    assert!(matches!(next.poll(Waker::noop()), Some(WaitOutcome::Go(_))));
}

#[test]
fn turns_for_long_prompts_come_at_the_same_times_whatever_is_left_of_a_budget() {
    let (settings, period) = (Settings::default(), Millis(1000.0));
    let request = Request { stream: true, ..Request::default() };
    let refused_at = |left: f64| -> Vec<u32> {
        // It keeps its budget unless room is being made for long prompts.
        let wait = Millis(0.8 * left);
        let forecast = pricing::estimate::Forecast { wait, first_token: wait, reply: Millis::ZERO };
        let is_refused = |&second: &u32| {
            let now = Instant::START + Millis::seconds(f64::from(second) + 0.25);
            let recent = pricing::latencies::RecentLatencies {
                last_shed_at: Some(now),
                ..Default::default()
            };
            pricing::admission::BudgetCheck::new(
                &recent,
                &request,
                Millis(left),
                period,
                &settings,
                now,
            )
            .excess(crate::config::AdmissionMode::Empirical, &forecast, false)
            .is_some()
        };
        (0..10).filter(is_refused).collect()
    };
    assert_eq!([1000.0, 370.0, 9000.0].map(refused_at), [[3, 4, 8, 9]; 3]);
}
