//! Models whose backends come and go.

use super::*;

const MINUTE: Millis = Millis::seconds(60.0);

/// A Pod of the Service `vllm`, which takes one request at a time.
fn pod(name: &str, is_ready: bool) -> Member {
    let mut member = member(&format!("v@{name}"), "vllm");
    member.pod = Some(Pod { uid: name.into(), withdrawn: (!is_ready).then_some("not ready") });
    (member.spec.down, member.spec.max_conns) = (!is_ready, 1);
    member
}

fn listing<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> EngineFacts {
    let model = |name: S| ModelFacts { name: name.as_ref().into(), ..ModelFacts::default() };
    EngineFacts { models: Some(names.into_iter().map(model).collect()), ..EngineFacts::default() }
}

impl Rig {
    /// Each comes with the model that it lists, if it has answered. One with `other` stays.
    fn swap(&mut self, fleet: &[(Member, Option<&str>)]) {
        let other = (member("other", "elsewhere"), Some("other"));
        let fleet = || fleet.iter().chain([&other]);
        let looks = fleet().map(|(member, model)| FirstLook {
            id: member.spec.id.clone(),
            facts: model.map(|model| Arc::new(listing([model]))),
            probe: model.map(|_| Probe::Up),
        });
        let members = fleet().map(|(member, _)| member.clone());
        self.router.swap_backends(members.collect(), looks.collect(), self.now);
    }

    fn with_a_pod() -> Self {
        let mut rig = Self::new(Settings::default(), Vec::new());
        rig.swap(&[(pod("a", true), Some("m"))]);
        rig
    }

    fn pass(&mut self, time: Millis) {
        self.now += time;
        self.router.tick(self.now, &mut self.rng);
    }

    /// One request on the backend, and one in line.
    fn fill(&mut self) -> (Assignment, QueuePlace) {
        let open = self.send(Request::default());
        let Routed::Queued(place) = self.route(Request::default(), &Tried::default()) else {
            panic!("not queued")
        };
        (open, place)
    }

    fn error_for(&self, model: &str) -> Option<ModelError> {
        self.router.resolve(Some(model), &self.router.settings()).err()
    }

    fn is_unknown(&self, model: &str) -> bool {
        matches!(self.error_for(model), Some(ModelError::Unknown { .. }))
    }
}

#[test]
fn a_waiter_is_served_by_the_successor_whatever_comes_between() {
    let unanswering = || member("b", "new");
    let gaps = [
        (vec![], Millis::seconds(5.0)),
        (vec![(unanswering(), None)], 3.0 * MINUTE),
        (vec![(pod("a", false), Some("m"))], 3.0 * MINUTE),
        (vec![(pod("b", false), None)], 3.0 * MINUTE),
    ];
    for (between, time) in gaps {
        let mut rig = Rig::with_a_pod();
        let (_open, place) = rig.fill();
        rig.swap(&between);
        rig.pass(time);
        assert!(place.poll(Waker::noop()).is_none());
        rig.swap(&[(unanswering(), Some("m"))]);
        rig.pass(Millis(100.0));
        let Some(WaitOutcome::Go(sent)) = place.poll(Waker::noop()) else { panic!("not sent") };
        assert_eq!(&*sent.backend.replica.backend.id, "b");
    }
}

#[test]
fn a_waiter_is_not_sent_to_a_successor_that_is_still_loading() {
    let mut rig = Rig::with_a_pod();
    let (_open, place) = rig.fill();
    rig.swap(&[(member("b", "new"), Some("m"))]);
    for (probe, is_sent) in [(Probe::Loading, false), (Probe::Up, true)] {
        rig.router.report_probe(&rig.router.backend("b").unwrap(), probe, rig.now);
        rig.pass(MINUTE);
        assert_eq!(
            place.poll(Waker::noop()).map(|it| matches!(it, WaitOutcome::Go(_))),
            is_sent.then_some(true)
        );
    }
}

#[test]
fn a_request_that_was_held_waits_for_the_successor_and_a_newcomer_does_not() {
    let mut rig = Rig::with_a_pod();
    rig.swap(&[(pod("b", false), None)]);
    let held = Tried { was_held: true, ..Tried::default() };
    assert!(matches!(rig.route(Request::default(), &held), Routed::Queued(_)));
    for tried in [Tried::default(), Tried { has_fallback: true, ..held }] {
        let routed = rig.route(Request::default(), &tried);
        assert!(matches!(routed, Routed::Refused(Refusal::NoBackend)));
    }
}

#[test]
fn a_model_that_the_operator_removed_is_unknown_at_once_and_its_waiters_are_soon_refused() {
    let mut rig = Rig::with_a_pod();
    let (_open, place) = rig.fill();
    rig.swap(&[]);
    assert!(rig.is_unknown("m"));
    rig.pass(Millis::seconds(11.0));
    assert!(matches!(place.poll(Waker::noop()), Some(WaitOutcome::Refused(Refusal::NoBackend))));
}

#[test]
fn a_services_model_is_kept_until_a_successor_lists_another() {
    let mut rig = Rig::with_a_pod();
    rig.swap(&[(pod("b", false), None)]);
    rig.pass(600.0 * MINUTE);
    assert!(rig.error_for("m").is_none() && rig.is_unknown("typo"));
    fn named<T>(all: Vec<(Arc<Pool>, T)>) -> Vec<(Arc<str>, T)> {
        all.into_iter().map(|(pool, it)| (pool.name.clone(), it)).collect()
    }
    assert_eq!(
        named(rig.router.backends_by_model(rig.now)),
        [("m".into(), 0), ("other".into(), 1)]
    );
    assert_eq!(named(rig.router.engines_needed(rig.now)), [("other".into(), 0.0)]);
    rig.swap(&[(pod("b", true), Some("next"))]);
    assert!(rig.is_unknown("m"));
}

#[test]
fn a_model_whose_pod_has_no_successor_yet_is_kept_for_ten_minutes() {
    let mut rig = Rig::with_a_pod();
    rig.swap(&[(pod("a", true), Some("m")), (pod("sibling", true), Some("n"))]);
    rig.swap(&[(pod("sibling", true), Some("n"))]);
    rig.pass(9.0 * MINUTE);
    assert!(rig.error_for("m").is_none());
    rig.pass(2.0 * MINUTE);
    assert!(rig.is_unknown("m"));
}

#[test]
fn a_model_that_its_backend_drops_is_unknown() {
    let mut rig = Rig::with_a_pod();
    rig.swap(&[(pod("a", true), Some("n")), (pod("b", false), None)]);
    assert!(rig.is_unknown("m"));
}

#[test]
fn pods_that_were_never_ready_may_have_any_model() {
    let mut rig = Rig::new(Settings::default(), Vec::new());
    rig.swap(&[(pod("a", false), None)]);
    assert_eq!(rig.error_for("m"), Some(ModelError::Undiscovered));
}

#[test]
fn a_backend_is_waited_for_until_the_pools_hold_what_it_has_told() {
    let mut rig = Rig::new(Settings::default(), Vec::new());
    rig.swap(&[(member("a", "here"), None)]);
    let (router, backend) = (&rig.router, rig.router.backend("a").unwrap());
    let undescribed = || router.undescribed(&router.settings());
    // Halfway through a report.
    backend.lock().set_facts(Arc::new(listing(["m"])));
    let halfway = undescribed();
    assert!(halfway.is_any_listing(rig.now));
    assert_eq!(rig.error_for("m"), Some(ModelError::Undiscovered));
    router.report_facts(&backend, listing(["m", "n"]));
    assert_eq!(rig.error_for("m"), None);
    assert!(!undescribed().is_any_listing(rig.now));
    // One who asked earlier may have seen the earlier pools.
    assert!(halfway.is_any_listing(rig.now));
}

#[test]
fn no_more_than_ten_thousand_absent_models_are_kept() {
    let mut rig = Rig::with_a_pod();
    for (round, name) in ["b", "c"].into_iter().enumerate() {
        rig.swap(&[(pod(name, true), None), (pod("unready", false), None)]);
        let backend = rig.router.backend(&format!("v@{name}")).unwrap();
        rig.router.report_facts(&backend, listing((0..6000).map(|it| format!("{round}-{it}"))));
        rig.pass(MINUTE);
    }
    rig.swap(&[(pod("unready", false), None)]);
    assert_eq!(rig.router.models().len(), 10_001);
    assert!(rig.is_unknown("m") && rig.error_for("1-0").is_none());
}

#[test]
fn the_frequent_view_leaves_out_models_that_never_served() {
    let mut rig = Rig::with_a_pod();
    let names = (0..5000).map(|it| format!("acme/lora-{it}")).chain(["m".into()]);
    rig.router.report_facts(&rig.router.backends()[0], listing(names));
    rig.serve(conversation(&[1]));
    assert_eq!(BackendView::measured(&rig.router, rig.now)[0].models.len(), 1);
    assert_eq!(BackendView::all(&rig.router, rig.now)[0].models.len(), 5001);
    let found = rig.router.find(Some("lora-7"), &rig.router.settings()).unwrap();
    assert_eq!(&*found.name, "acme/lora-7");
}
