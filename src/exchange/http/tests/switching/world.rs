//! Gateways, their store, and engines that take turns on devices, on one virtual clock. It knows what
//! each engine really does, and checks at every step that no device is overfilled.

use std::sync::Arc;
use std::task::Waker;

use fastrand::Rng;

use crate::clients::Limits;
use crate::cluster::{Local, Participant};
use crate::config::{Priority, Settings};
use crate::engines::{Engine, EngineFacts, Probe};
use crate::exchange::{Action, End, Env, Exchange, Failure, RouteKind};
use crate::model::{ByteCount, Generated, Instant, Millis, Outcome, Usage};
use crate::routing::{
    BackendQuery, Member, Policy, Request, Router, Sender, Sight, Switch, SwitchEnd, SwitchFailure,
    SwitchStep,
};

const STEP: Millis = Millis(100.0);
const STEPS_BETWEEN_LOOKS: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Rested,
    Waking(Instant),
    Awake,
    Stopping(Instant),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flaw {
    FailsToStart,
    HangsWaking,
    WillNotStop,
}

pub(super) struct Machine {
    pub(super) state: State,
    pub(super) flaw: Option<Flaw>,
    pub(super) wakes: usize,
    /// Of a wake. A rest takes a quarter.
    pub(super) takes: Millis,
}

pub(super) struct Gateway {
    pub(super) router: Router,
    limits: Limits,
    member: Option<Participant>,
    pub(super) has_store: bool,
    read: usize,
    /// Each with the time at which it began, and whether the engine has been told.
    jobs: Vec<(Switch, Instant, bool)>,
    visits: Vec<Visit>,
}

struct Visit {
    exchange: Exchange,
    model: String,
    takes: Millis,
    leaves_at: Instant,
    /// The engine that has it, and when that is done.
    on: Option<(usize, Instant)>,
}

#[derive(Debug)]
pub(super) struct Ended {
    pub(super) model: String,
    pub(super) outcome: Outcome,
    pub(super) waited: Millis,
    pub(super) error: String,
}

pub(super) struct World {
    pub(super) settings: Arc<Settings>,
    pub(super) machines: Vec<Machine>,
    pub(super) gateways: Vec<Gateway>,
    pub(super) ended: Vec<Ended>,
    /// Requests that were sent to an engine that was not awake, or were on one when it was rested.
    pub(super) hit_by_switches: usize,
    /// An engine has died by itself, so a request may find it gone.
    has_exited: Vec<bool>,
    log: Vec<(Instant, Vec<u8>)>,
    steps: u64,
    rng: Rng,
}

impl World {
    /// The backends are `b0`, `b1` and so on. Those on demand rest.
    pub(super) fn new(config: &str, gateways: usize, takes: Millis) -> Self {
        let store = if gateways > 1 { "\ncluster: {url: 'redis://store'}" } else { "" };
        let settings = crate::config::from_yaml(&[config, store].concat(), "").unwrap().settings;
        let machine = |is_fixed| Machine {
            state: if is_fixed { State::Awake } else { State::Rested },
            flaw: None,
            wakes: 0,
            takes,
        };
        let mut world = Self {
            machines: settings.backends.iter().map(|it| machine(it.on_demand.is_none())).collect(),
            has_exited: vec![false; settings.backends.len()],
            settings: Arc::new(settings),
            gateways: Vec::new(),
            ended: Vec::new(),
            hit_by_switches: 0,
            log: Vec::new(),
            steps: 0,
            rng: Rng::with_seed(1),
        };
        world.gateways = (0..gateways).map(|_| world.new_gateway(gateways > 1)).collect();
        world.run(3.0);
        world
    }

    fn new_gateway(&mut self, has_store: bool) -> Gateway {
        let (router, limits) =
            (Router::new(self.settings.clone(), Policy::default(), 0), Limits::default());
        let members = self.settings.backends.iter().map(|it| Member::new(it.clone(), Vec::new()));
        router.set_backends(members.collect(), self.now());
        for (at, backend) in router.backends().iter().enumerate() {
            router.report_facts(
                backend,
                EngineFacts { engine: Engine::Vllm, ..EngineFacts::default() },
            );
            self.look(&router, at);
        }
        let (id, local) =
            (self.rng.u64(..), Local { router: &router, limits: &limits, now: self.now() });
        let member = has_store.then(|| Participant::new(id, id, id.to_string(), local));
        Gateway {
            router,
            limits,
            member,
            has_store,
            read: self.log.len(),
            jobs: Vec::new(),
            visits: Vec::new(),
        }
    }

    /// Its requests end with it. What it has told an engine to do goes on.
    pub(super) fn crash_and_restart(&mut self, at: usize) {
        self.gateways[at] = self.new_gateway(self.gateways[at].member.is_some());
    }

    pub(super) fn kill_engine(&mut self, at: usize) {
        if self.machines[at].state == State::Awake
            && self.settings.backends[at].on_demand.as_ref().is_some_and(|it| it.can_start())
        {
            (self.machines[at].state, self.has_exited[at]) = (State::Rested, true);
        }
    }

    pub(super) fn now(&self) -> Instant {
        Instant::START + self.steps as f64 * STEP
    }

    pub(super) fn awake(&self) -> Vec<usize> {
        (0..self.machines.len()).filter(|&at| self.machines[at].state == State::Awake).collect()
    }

    pub(super) fn send(&mut self, gateway: usize, model: &str, takes: Millis) {
        self.send_as(gateway, model, Priority::Interactive, (takes, Millis::FOREVER));
    }

    /// The times are those of its reply, and of its client's patience.
    pub(super) fn send_as(
        &mut self,
        gateway: usize,
        model: &str,
        priority: Priority,
        (takes, patience): (Millis, Millis),
    ) {
        let (now, Gateway { router, visits, .. }) = (self.now(), &mut self.gateways[gateway]);
        let request = Request {
            sender: Sender { priority, ..Sender::default() },
            session: 1,
            ..Request::default()
        };
        let pool = router.resolve(Some(model), &self.settings).unwrap();
        let exchange = Exchange::new(
            BackendQuery::new(Arc::new(request), pool, self.settings.clone()),
            RouteKind::Main,
            now,
        );
        visits.push(Visit {
            exchange,
            model: model.into(),
            takes,
            leaves_at: now + patience,
            on: None,
        });
    }

    pub(super) fn ask(&mut self, model: &str) -> &Ended {
        self.send(0, model, STEP);
        self.settle();
        self.ended.iter().rfind(|it| it.model == model).unwrap()
    }

    pub(super) fn run(&mut self, seconds: f64) {
        (0..(Millis::seconds(seconds) / STEP).round() as u64).for_each(|_| self.step());
    }

    pub(super) fn settle(&mut self) {
        let limit = self.now() + Millis::seconds(900.0);
        while self.gateways.iter().any(|it| !it.visits.is_empty() || !it.jobs.is_empty()) {
            assert!(self.now() < limit, "a request or a switch never ends:\n{}", self.timelines());
            self.step();
        }
    }

    /// What each gateway has seen, for a failure's message.
    pub(super) fn timelines(&self) -> String {
        let of_gateway = |it: &Gateway| {
            let view = it.router.switcher().switching_view(self.now());
            let changes = view.timeline.iter().map(|it| {
                format!("{:?} {} {}: {}\n", it.at.since_start(), it.backend, it.state, it.text)
            });
            let waits = view.waits.iter().map(|it| format!("{} waits: {}\n", it.model, it.why));
            changes.chain(waits).collect::<String>()
        };
        Vec::from_iter(self.gateways.iter().map(of_gateway)).join("\n")
    }

    pub(super) fn step(&mut self) {
        self.steps += 1;
        let now = self.now();
        for machine in &mut self.machines {
            machine.state = match (machine.state, machine.flaw) {
                (State::Waking(until), Some(Flaw::FailsToStart)) if until <= now => State::Rested,
                (State::Waking(until), None | Some(Flaw::WillNotStop)) if until <= now => {
                    State::Awake
                }
                (State::Stopping(until), _) if until <= now => State::Rested,
                (state, _) => state,
            };
        }
        for at in 0..self.gateways.len() {
            let mut gateway = self.gateways.remove(at);
            self.turn_of(&mut gateway);
            self.gateways.insert(at, gateway);
            self.check_devices();
        }
    }

    fn turn_of(&mut self, gateway: &mut Gateway) {
        let now = self.now();
        if self.steps.is_multiple_of(STEPS_BETWEEN_LOOKS) {
            (0..self.machines.len()).for_each(|at| self.look(&gateway.router, at));
        }
        self.round(gateway);
        gateway.router.tick(now, &mut self.rng);
        let Gateway { router, jobs, visits, .. } = gateway;
        visits.retain_mut(|visit| self.visit(router, visit));
        jobs.extend(
            router
                .plan_switches(now, &mut self.rng)
                .switches
                .into_iter()
                .map(|it| (it, now, false)),
        );
        jobs.retain_mut(|job| {
            let end = self.work_on(router, job, visits);
            end.map(|end| router.end_switch(&job.0, end, now, &mut self.rng)).is_none()
        });
    }

    fn round(&mut self, Gateway { router, limits, member, has_store, read, .. }: &mut Gateway) {
        let (Some(member), local) = (member, Local { router, limits, now: self.now() }) else {
            return;
        };
        let bulletin = member.compose(local, self.now().since_start().0 as u64);
        if !*has_store {
            return member.miss_round(local, &mut self.rng);
        }
        self.log.extend(bulletin.map(|it| (local.now, it)));
        for (at, bulletin) in &self.log[std::mem::replace(read, self.log.len())..] {
            member.read(bulletin, local.now - *at, local).unwrap();
        }
        member.end_round(local, &mut self.rng);
    }

    fn look(&self, router: &Router, at: usize) {
        let (backend, now) = (&router.backends()[at], self.now());
        let Some(how) = &self.settings.backends[at].on_demand else {
            return router.report_probe(backend, Probe::Up, now);
        };
        let down = || Probe::Down("refused".into());
        let (sight, probe) = match self.machines[at].state {
            State::Rested if how.sleep => (Sight::Asleep, Probe::Up),
            State::Rested => (Sight::Silent, down()),
            State::Waking(_) => (Sight::Starting, down()),
            State::Awake | State::Stopping(_) => (Sight::Awake, Probe::Up),
        };
        if router.switcher().before_look(backend, now).is_ok()
            && router.switcher().report_sight(backend, sight, now, now)
        {
            router.report_probe(backend, probe, now);
        }
    }

    /// As the shell does it.
    fn work_on(
        &mut self,
        router: &Router,
        (switch, began, is_told): &mut (Switch, Instant, bool),
        own: &[Visit],
    ) -> Option<SwitchEnd> {
        let (at, now) = (index_of(&switch.backend.id), self.now());
        let failed = |cause: &str, still_serves| {
            Some(SwitchEnd::Failed { failure: SwitchFailure::new(cause), still_serves })
        };
        let Machine { state, flaw, takes, .. } = self.machines[at];
        match (&switch.step, state) {
            (SwitchStep::Wake { .. }, _) if router.switcher().is_called_off(switch) => {
                return Some(SwitchEnd::CalledOff);
            }
            _ if now - *began > switch.how.start_timeout.into() => {
                return failed("it took too long", false);
            }
            (SwitchStep::Wake { .. }, State::Awake) => return Some(SwitchEnd::Awake),
            (SwitchStep::Wake { .. }, State::Rested) if *is_told => {
                return failed("it exited", false);
            }
            (SwitchStep::Wake { neighbours, .. }, State::Rested) => {
                neighbours.iter().for_each(|it| self.look(router, index_of(&it.id)));
                if !router.switcher().has_room_for(switch) {
                    return Some(SwitchEnd::NoRoom);
                }
                self.machines[at].wakes += 1;
                (self.machines[at].state, self.has_exited[at], *is_told) =
                    (State::Waking(now + takes), false, true);
            }
            (SwitchStep::Rest { .. }, State::Rested) => {
                return Some(if switch.how.sleep { SwitchEnd::Asleep } else { SwitchEnd::Stopped });
            }
            (SwitchStep::Rest { .. }, _) if flaw == Some(Flaw::WillNotStop) => {
                return failed("it refuses", state == State::Awake);
            }
            (SwitchStep::Rest { .. }, State::Awake | State::Waking(_)) => {
                let all = self.gateways.iter().flat_map(|it| &it.visits).chain(own);
                self.hit_by_switches +=
                    all.filter(|it| it.on.is_some_and(|(on, _)| on == at)).count();
                self.machines[at].state = State::Stopping(now + takes / 4.0);
            }
            (_, State::Stopping(_) | State::Waking(_)) => {}
        }
        None
    }

    /// Returns whether it goes on.
    fn visit(&mut self, router: &Router, visit: &mut Visit) -> bool {
        let (now, mut rng) = (self.now(), self.rng.fork());
        let (env, exchange) = (&mut Env { router, now, rng: &mut rng }, &mut visit.exchange);
        match visit.on {
            _ if now >= visit.leaves_at => exchange.on_client_left(env),
            Some((at, _)) if self.machines[at].state != State::Awake => {
                visit.on = None;
                exchange.on_failure(Failure::Broken("it closed".into()), env);
            }
            Some((_, until)) if until <= now => {
                exchange.on_reply(Usage::default(), Generated::whole(ByteCount(40)), env)
            }
            Some(_) => {}
            None => exchange.on_time(env),
        }
        while visit.on.is_none() && exchange.poll(env, Waker::noop()) == Action::Send {
            let at = index_of(&exchange.backend().unwrap().replica.backend.id);
            if self.machines[at].state == State::Awake {
                visit.on = Some((at, now + visit.takes));
            } else {
                self.hit_by_switches += usize::from(!self.has_exited[at]);
                exchange.on_failure(Failure::Unreachable("refused".into()), env);
            }
        }
        let (outcome, error) = match exchange.end() {
            None => return true,
            Some(End::Served) => (Outcome::Ok, String::new()),
            Some(End::ClientLeft) => (Outcome::ClientLeft, String::new()),
            Some(End::Failed(error)) => (error.outcome(), error.problem(&visit.model).message),
        };
        exchange.finish(outcome, env);
        self.ended.push(Ended {
            model: visit.model.clone(),
            outcome,
            waited: exchange.report().queued,
            error,
        });
        false
    }

    fn check_devices(&self) {
        let (devices, backends) = (&self.settings.devices, &self.settings.backends);
        for device in backends.iter().flat_map(|it| &it.devices) {
            let there = || {
                backends
                    .iter()
                    .zip(&self.machines)
                    .filter(|(spec, it)| spec.is_on(device) && it.state != State::Rested)
            };
            let used: u64 = there().map(|(spec, _)| devices.need(device, spec)).sum();
            let states = || Vec::from_iter(there().map(|(spec, it)| (&spec.id, it.state)));
            assert!(
                used <= devices.capacity(device),
                "{device} is overfilled at {:?}: {:?}",
                self.now(),
                states()
            );
        }
    }
}

fn index_of(id: &str) -> usize {
    id[1..].parse().unwrap()
}
