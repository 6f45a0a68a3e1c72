use std::sync::Arc;

use fastrand::Rng;
use proptest::prelude::*;

use super::*;
use crate::api::PromptHasher;
use crate::config::{Address, BackendSpec, Settings};
use crate::engines::Probe;
use crate::routing::{self, Assignment, BackendQuery, BackendView, Policy, Request, Routed};

struct Gateway {
    router: Router,
    limits: Limits,
}

impl Gateway {
    fn new(max_conns: usize, engines: usize) -> Self {
        let router = Router::new(Arc::new(Settings::default()), Policy::default(), 7);
        let member = |index| {
            let spec = BackendSpec::new(
                format!("e{index}"),
                Address::parse(&format!("e{index}:80")).unwrap(),
            );
            routing::Member::new(
                BackendSpec { models: vec!["m".into()], max_conns, ..spec },
                Vec::new(),
            )
        };
        router.set_backends((0..engines).map(member).collect(), Instant::START);
        router.backends().iter().for_each(|it| router.report_probe(it, Probe::Up, Instant::START));
        Self { router, limits: Limits::default() }
    }

    fn at(&self, ms: f64) -> Local<'_> {
        Local { router: &self.router, limits: &self.limits, now: Instant::START + Millis(ms) }
    }

    fn route(&self, text: &str, ms: f64) -> Routed {
        let mut hasher = PromptHasher::new(7);
        hasher.text(text.repeat(9000).as_bytes());
        let request = Arc::new(Request { prompt: hasher.finish(), ..Request::default() });
        let settings = self.router.settings();
        let pool = self.router.resolve(None, &settings).unwrap();
        let query = BackendQuery::new(request, pool, settings);
        self.router.route(&query, self.at(ms).now, &mut Rng::with_seed(ms as u64))
    }

    fn send(&self, text: &str, ms: f64) -> Box<Assignment> {
        let Routed::Go(assignment) = self.route(text, ms) else { panic!("it was not sent") };
        assignment
    }

    fn of_peers(&self) -> usize {
        BackendView::all(&self.router, Instant::START).iter().map(|view| view.of_peers).sum()
    }
}

fn members(gateways: &[Gateway; 2]) -> [Participant; 2] {
    [0, 1].map(|id| Participant::new(id, id, format!("g{id}"), gateways[id as usize].at(0.0)))
}

fn round(gateways: &[Gateway; 2], members: &mut [Participant; 2], ms: f64) {
    for (from, to) in [(0, 1), (1, 0)] {
        if let Some(bulletin) = members[from].compose(gateways[from].at(ms), ms as u64) {
            members[to].read(&bulletin, Millis::ZERO, gateways[to].at(ms)).unwrap();
        }
        members[to].end_round(gateways[to].at(ms), &mut Rng::with_seed(1));
    }
}

#[test]
fn load_and_prefixes_are_shared_and_a_silent_gateways_load_is_forgotten() {
    let gateways = [Gateway::new(0, 8), Gateway::new(0, 8)];
    let mut members = members(&gateways);
    let sent = ["a", "b", "c", "d"].map(|text| gateways[0].send(text, 0.0));
    round(&gateways, &mut members, 20.0);
    assert_eq!(gateways[1].of_peers(), 4);
    members[1].miss_round(gateways[1].at(2520.0), &mut Rng::with_seed(1));
    assert_eq!(gateways[1].of_peers(), 0);
    for (text, first) in ["a", "b", "c", "d"].into_iter().zip(sent) {
        let again = gateways[1].send(text, 3000.0);
        assert_eq!(again.backend.replica.backend.id, first.backend.replica.backend.id);
    }
}

#[test]
fn a_freed_place_goes_to_whoever_has_waited_longest_at_any_gateway() {
    let gateways = [Gateway::new(1, 1), Gateway::new(1, 1)];
    let (mut members, running) = (members(&gateways), gateways[0].send("a", 0.0));
    round(&gateways, &mut members, 20.0);
    let Routed::Queued(older) = gateways[1].route("b", 30.0) else { panic!("it did not wait") };
    round(&gateways, &mut members, 1000.0);
    let Routed::Queued(younger) = gateways[0].route("c", 1000.0) else { panic!("it did not wait") };
    drop(running);
    gateways[0].router.serve_waiters(None, gateways[0].at(1010.0).now, &mut Rng::with_seed(1));
    round(&gateways, &mut members, 1020.0);
    let answers = [older, younger].map(|place| place.poll(std::task::Waker::noop()));
    assert_eq!(answers.map(|answer| answer.is_some()), [true, false]);
}

#[test]
fn the_later_drain_mark_stands_everywhere() {
    let gateways = [Gateway::new(0, 1), Gateway::new(0, 1)];
    let mut members = members(&gateways);
    for (step, (by, drained)) in
        [(0, true), (1, false), (1, true), (0, false)].into_iter().enumerate()
    {
        gateways[by].router.set_drained("e0", drained);
        (0..3).for_each(|at| round(&gateways, &mut members, (100 * step + at) as f64));
        assert!(gateways.iter().all(|it| it.router.backends()[0].is_drained() == drained));
    }
}

/// An upgrade's processes, the newest last.
struct Processes([Gateway; 3], [Board; 3]);

impl Processes {
    fn new(engines: usize) -> Self {
        let gateways = [(); 3].map(|()| Gateway::new(0, engines));
        let member =
            |id: usize| Participant::new(id as u64, 7, String::new(), gateways[id].at(0.0));
        let boards = [0, 1, 2].map(|id| Board::new(member(id)));
        Self(gateways, boards)
    }

    fn round_of(&mut self, older: usize, ms: f64) {
        for (from, to) in [(older, 2), (2, older)] {
            let (there, here) = (self.0[from].at(ms), self.0[to].at(ms));
            self.1[from].open(there);
            self.1[to].open(here);
            for bytes in self.1[from].news_for(BoardReader::Process(to as u32), there, ms as u64) {
                self.1[to].member.read_direct(&bytes, here).unwrap();
                if to == 2 {
                    self.1[to].pass_on(from as u32, bytes, here.now);
                }
            }
            self.1[to].member.heed_marks(here.router, ms as u64);
            self.1[to].member.let_time_pass(here, &mut Rng::with_seed(1));
        }
    }
}

#[test]
fn processes_that_drain_hear_of_each_other_through_the_newest_and_the_store_hears_each_once() {
    let mut all = Processes::new(2);
    let _sent = [0, 1, 1].map(|at| all.0[at].send("a", 0.0));
    [0, 1, 0].into_iter().for_each(|older| all.round_of(older, 20.0));
    assert_eq!(all.0.each_ref().map(Gateway::of_peers), [2, 1, 3]);
    let from = |bytes: &Vec<u8>| decode::<Bulletin>(bytes).unwrap().from;
    let for_store = all.1[2].news_for(BoardReader::Store, all.0[2].at(40.0), 40);
    assert!(!for_store.is_empty() && for_store.iter().all(|bytes| from(bytes) == 2));
    assert!(all.1[2].news_for(BoardReader::Store, all.0[2].at(60.0), 60).is_empty());
}

#[test]
fn a_drained_backend_is_busy_until_each_process_knows_and_a_silent_one_undoes_no_mark() {
    let mut all = Processes::new(1);
    let busy = |all: &Processes| {
        let view = &BackendView::all(&all.0[2].router, Instant::START)[0];
        all.1[2].member.overlap().requests_on(view)
    };
    all.round_of(0, 20.0);
    all.0[2].router.set_drained("e0", true);
    all.round_of(0, 40.0);
    assert_eq!(busy(&all), 1);
    all.round_of(0, 60.0);
    assert_eq!(busy(&all), 0);
    all.1[2].member.let_time_pass(all.0[2].at(5000.0), &mut Rng::with_seed(1));
    all.1[2].close_if_unread(all.0[2].at(5000.0));
    all.0[2].router.set_drained("e0", false);
    all.round_of(0, 6000.0);
    assert!([0, 2].iter().all(|&at| !all.0[at].router.backends()[0].is_drained()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 1024, ..ProptestConfig::default()
    })]

    /// With a right checksum, so that the nonsense gets as far as it can.
    #[test]
    fn no_bulletin_keeps_a_gateway_from_serving(changes in prop::collection::vec(any::<(usize, u8)>(), 1..4)) {
        let gateways = [Gateway::new(0, 2), Gateway::new(0, 2)];
        let (mut members, _sent) = (members(&gateways), gateways[0].send("a", 0.0));
        let mut bytes = members[0].compose(gateways[0].at(0.0), 0).unwrap();
        for (at, byte) in changes {
            let at = 5 + at % (bytes.len() - 5);
            bytes[at] = byte;
        }
        let sum = crc32fast::hash(&bytes[5..]).to_le_bytes();
        bytes[1..5].copy_from_slice(&sum);
        let _ = members[1].read(&bytes, Millis::ZERO, gateways[1].at(0.0));
        members[1].end_round(gateways[1].at(0.0), &mut Rng::with_seed(1));
        members[1].end_round(gateways[1].at(3000.0), &mut Rng::with_seed(1));
        prop_assert_eq!(gateways[1].of_peers(), 0);
        gateways[1].send("a", 3000.0);
        bytes[0] = 2;
        prop_assert_eq!(decode::<Bulletin>(&bytes).err(), Some(Unreadable::Version(2)));
    }
}
