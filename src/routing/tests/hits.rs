//! What is learned from the cached tokens that an engine reports.

use super::*;
use crate::engines::Gauges;
use crate::model::Rewrite;

/// Of each message of a `conversation`.
const MESSAGE: f64 = 512.0;

/// One engine, which states its KV memory if `capacity` is given.
fn engine(capacity: Option<f64>) -> Rig {
    let mut rig = Rig::new(Settings::default(), members(1));
    let gauges = Gauges { kv_capacity_tokens: capacity, ..Gauges::default() };
    rig.router.report_gauges(&rig.router.backend("b0").unwrap(), gauges, rig.now);
    rig.router.tick(rig.now, &mut rig.rng);
    rig
}

/// The first `messages` of conversation `number`.
fn turn(number: u64, messages: u64) -> Request {
    let mut request = conversation(&Vec::from_iter((0..messages).map(|at| number << 16 | at)));
    request.prompt.mid_conversation = true;
    request
}

/// All but the last of so many messages.
fn hit(messages: u64) -> Option<f64> {
    Some((messages - 1) as f64 * MESSAGE)
}

impl Rig {
    fn answer(&mut self, request: Request, cached: Option<f64>) -> CacheCheck {
        let tokens = Tokens(request.prompt.bytes.as_f64() / 4.0);
        let mut query = self.inquire(request);
        let turn = self.router.begin_turn(&mut query, self.now);
        let Routed::Go(sent) = self.router.route(&query, self.now, &mut self.rng) else {
            panic!("not sent")
        };
        self.now += Millis(1000.0);
        let cached_tokens = cached.map(Tokens);
        let usage = Usage { prompt_tokens: Some(tokens), cached_tokens, ..Usage::default() };
        let lesson = sent.finish(usage, ByteCount(40), self.now);
        let check = lesson.learn(&self.router.history);
        if let Some(turn) = turn {
            self.router.end_turn(turn, self.now);
        }
        check
    }

    fn inquire(&self, request: Request) -> BackendQuery {
        let settings = self.router.settings();
        let pool = self.router.resolve(Some("m"), &settings).unwrap();
        BackendQuery::new(Arc::new(request), pool, settings)
    }

    fn expected(&mut self, request: Request) -> u64 {
        let explanation = explain(&self.router, &self.inquire(request), self.now, &mut self.rng);
        serde_json::json!(explanation)["candidates"][0]["cached_tokens"].as_u64().unwrap()
    }

    /// As the prefix index and the residents have it.
    fn sizes(&self) -> (u64, Option<Tokens>) {
        let backend = self.router.backend("b0").unwrap();
        (backend.cache.size(), backend.cache.usage().map(|it| it.size))
    }
}

fn is_lost(check: CacheCheck) -> bool {
    matches!(check, CacheCheck::Lost(_))
}

#[test]
fn a_miss_of_what_was_just_computed_is_lost_and_shrinks_nothing() {
    for capacity in [None, Some(200e3)] {
        let mut rig = engine(capacity);
        rig.answer(turn(1, 20), Some(0.0));
        let sizes = rig.sizes();
        for messages in 21..30 {
            let check = rig.answer(turn(1, messages), Some(3.0 * MESSAGE));
            let CacheCheck::Lost(lost) = check else { panic!("{check:?}") };
            assert_eq!(lost.offset.0.div_ceil(8), 3 * 2048 / 8);
            assert!((lost.expected.0 - hit(messages).unwrap()).abs() < 1.0);
        }
        assert_eq!(rig.sizes(), sizes);
    }
}

#[test]
fn a_miss_that_other_requests_can_explain_shrinks_the_sizes() {
    for (capacity, lost) in [(None, false), (Some(45e3), false), (Some(1e6), true)] {
        let mut rig = engine(capacity);
        let sizes = rig.sizes();
        for messages in 20..26 {
            for number in 1..=3 {
                let check = rig.answer(turn(number, messages), Some(3.0));
                assert_eq!(is_lost(check), lost && messages > 20, "{capacity:?}");
            }
        }
        assert_eq!(rig.sizes().0 < sizes.0, !lost);
        assert_eq!(rig.sizes().1 < sizes.1, !lost && capacity.is_some());
    }
}

#[test]
fn another_conversations_hits_show_that_a_miss_was_no_eviction() {
    let mut rig = engine(None);
    for messages in 20..26 {
        let is_first = messages == 20;
        let healthy =
            rig.answer(turn(1, messages), if is_first { Some(0.0) } else { hit(messages) });
        assert_eq!(healthy == CacheCheck::Hit, !is_first);
        assert_eq!(is_lost(rig.answer(turn(2, messages), Some(3.0))), !is_first);
    }
}

#[test]
fn a_restart_a_long_pause_and_a_burst_lose_no_hit() {
    let mut rig = engine(Some(1e6));
    rig.answer(turn(1, 20), Some(0.0));
    rig.router.backend("b0").unwrap().cache.forget_all();
    assert_eq!(rig.answer(turn(1, 21), Some(0.0)), CacheCheck::Ordinary);
    rig.now += Millis::seconds(300.0);
    assert_eq!(rig.answer(turn(1, 22), Some(0.0)), CacheCheck::Ordinary);
    for sent in [20, 21].map(|messages| rig.send(turn(2, messages))) {
        rig.now += Millis(10.0);
        let (prompt_tokens, cached_tokens) = (Some(Tokens(1e4)), Some(Tokens::ZERO));
        let usage = Usage { prompt_tokens, cached_tokens, ..Usage::default() };
        let check = sent.finish(usage, ByteCount(40), rig.now).learn(&rig.router.history);
        assert_eq!(check, CacheCheck::Ordinary);
    }
}

#[test]
fn a_missing_count_is_zero_only_where_one_was_given_before() {
    let mut rig = engine(None);
    let on = |api, messages| Request { api, ..turn(1, messages) };
    assert!((20..23).all(|n| rig.answer(on("messages", n), None) == CacheCheck::Ordinary));
    assert_eq!(rig.answer(on("messages", 23), hit(23)), CacheCheck::Hit);
    assert!(is_lost(rig.answer(on("messages", 24), None)));
    assert_eq!(rig.answer(on("chat", 25), None), CacheCheck::Ordinary);
    let size = rig.sizes().0;
    rig.answer(on("messages", 26), None);
    assert!(rig.sizes().0 < size);
    // It may have been started again without the option that reports them.
    rig.router.backend("b0").unwrap().cache.forget_all();
    assert!((27..30).all(|n| rig.answer(on("messages", n), None) == CacheCheck::Ordinary));
}

#[test]
fn a_closed_round_is_not_expected_until_the_template_is_seen_to_keep_it() {
    let closing = |number| {
        let mut request = turn(number, 41);
        request.prompt.rewrite = Some((Rewrite::ReasoningDropped, ByteCount(10 * 2048)));
        request
    };
    let mut rig = engine(Some(1e6));
    let sizes = rig.sizes();
    // The messages that are expected, and that the engine then finds.
    for (number, (expected, found)) in (1..).zip([(10, 0), (10, 10), (10, 40), (40, 10), (10, 10)])
    {
        rig.answer(turn(number, 40), Some(0.0));
        assert_eq!(rig.expected(closing(number)), expected * MESSAGE as u64, "{number}");
        let check = rig.answer(closing(number), Some(f64::from(found) * MESSAGE));
        assert_eq!((check, rig.sizes()), (CacheCheck::Rewritten, sizes));
    }
}

#[test]
fn found_tools_keep_the_conversation_until_the_template_is_seen_to_list_them() {
    let loading = |number| {
        let mut request = turn(number, 41);
        request.prompt.rewrite = Some((Rewrite::ToolsAdded, ByteCount(10 * 2048)));
        request
    };
    let mut rig = engine(Some(1e6));
    let sizes = rig.sizes();
    for (number, (expected, found)) in (1..).zip([(40, 40), (40, 10), (10, 10)]) {
        rig.answer(turn(number, 40), Some(0.0));
        assert_eq!(rig.expected(loading(number)), expected * MESSAGE as u64, "{number}");
        let check = rig.answer(loading(number), Some(f64::from(found) * MESSAGE));
        assert_eq!((check, rig.sizes()), (CacheCheck::Rewritten, sizes));
    }
}
