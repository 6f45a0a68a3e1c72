//! Waiters at several gateways.

use serde_json::Value;

use super::*;
use crate::config::{Priority, Tier};

/// With `b0`, which is large, and `b1`. Each takes one request at a time.
fn gateway() -> Rig {
    let mut fleet = members(2);
    fleet.iter_mut().for_each(|member| member.spec.max_conns = 1);
    (fleet[0].spec.tier, fleet[1].spec.tier) = (Tier::Large, Tier::Small);
    Rig::new(Settings::default(), fleet)
}

fn large() -> Request {
    Request { tier: Some(Tier::Large), ..Request::default() }
}

fn told_by(rig: &Rig) -> Value {
    serde_json::to_value(Told::default().next(&rig.router, true, rig.now)).unwrap()
}

/// Whether batch work starts at once on a gateway that has heard this.
fn batch_starts_after(told: Value) -> bool {
    let (mut rig, mut peers) = (gateway(), Peers::default());
    peers.hear(1, serde_json::from_value(told).unwrap(), &rig.router, rig.now);
    peers.apply(&rig.router, rig.now);
    let sender = Sender { priority: Priority::Batch, ..Sender::default() };
    let request = Request { sender, ..Request::default() };
    matches!(rig.route(request, &Tried::default()), Routed::Go(_))
}

#[test]
fn a_waiter_holds_back_no_work_for_a_backend_that_it_cannot_use() {
    type Restriction = fn(&mut BackendQuery, &[Arc<Backend>]);
    let restrictions: [Restriction; 3] = [
        |query, _| query.request = Arc::new(large()),
        |query, all| query.rights.narrow_to_backends(vec![all[0].clone()]),
        |query, all| query.tried.never.push(all[1].clone()),
    ];
    for restrict in restrictions {
        let mut rig = gateway();
        let _open = rig.send(large());
        let pool = rig.router.models().remove(0);
        let mut query = BackendQuery::new(Arc::default(), pool, rig.router.settings());
        restrict(&mut query, &rig.router.backends());
        let waiter = rig.router.route(&query, rig.now, &mut rig.rng);
        assert!(matches!(waiter, Routed::Queued(_)));
        assert!(batch_starts_after(told_by(&rig)));
    }
}

#[test]
fn a_waiter_further_back_is_left_the_backend_that_the_first_cannot_use() {
    let mut rig = gateway();
    let (_large, small) = (rig.send(large()), rig.send(Request::default()));
    let _waiters = [large(), Request::default()].map(|it| rig.route(it, &Tried::default()));
    drop(small);
    assert!(!batch_starts_after(told_by(&rig)));
}

#[test]
fn a_waiter_that_names_no_backends_is_left_them_all() {
    let mut rig = gateway();
    let (_open, _waiter) = (rig.send(large()), rig.route(large(), &Tried::default()));
    let mut told = told_by(&rig);
    assert!(told["fronts"][0].as_object_mut().unwrap().remove("backends").is_some());
    assert!(!batch_starts_after(told));
}

#[test]
fn loopback_on_two_hosts_is_two_engines() {
    let is_shared = |url: &str, resolved: Option<&str>| {
        let spec = BackendSpec::new("b", Address::parse(url).unwrap());
        let member = Member::new(spec, Vec::from_iter(resolved.map(|it| it.parse().unwrap())));
        let [here, there] = [1, 2].map(|host| {
            let router = Router::new(Arc::default(), Policy::default(), 0).on_host(host);
            router.set_backends(vec![member.clone()], Instant::START);
            router.backends()[0].key()
        });
        here == there
    };
    assert!(is_shared("10.0.0.1:80", None) && is_shared("gpu:80", Some("10.0.0.1:80")));
    assert!(!is_shared("gpu:80", Some("127.0.1.1:80")));
    let own = "127.0.0.1:80 0.0.0.0:80 [::1]:80 [::ffff:127.0.0.1]:80 a.localhost:80 unix:/run/a";
    own.split(' ').for_each(|url| assert!(!is_shared(url, None), "{url}"));
}
