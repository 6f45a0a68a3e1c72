//! The part of a backend that changes, behind its one lock.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Member;
use super::away::{Away, SwitchTimes};
use super::capacity::{SlotGuess, Slots};
use super::findings::Findings;
use super::health::{Fitness, Health};
use super::load::Load;
use super::model::{ModelState, SharedModel};
use super::scrape::LastScrape;
use crate::api::Needs;
use crate::config::{BackendSpec, Repair, Settings};
use crate::engines::{Engine, EngineFacts, Gauges, Nature};
use crate::model::{Instant, Millis, Tokens, Totals, Window};

/// Requests must be at least this overdue before their backend is called hung.
const HUNG_AFTER: Millis = Millis::seconds(10.0);
/// Above this use of KV memory, a request that waits in the engine may be waiting for memory and
/// not for a slot.
const MEMORY_NEARLY_FULL: f64 = 0.9;
/// Above this share of time in prefill, it may be waiting for that. Tuned in virtual time.
const MOSTLY_PREFILL: f64 = 0.6;
/// For how long the count of running requests in a scrape proves that the engine runs as many. A
/// few scrapes.
const RUNNING_COUNT_LASTS: Millis = Millis::seconds(5.0);

pub(crate) struct BackendState {
    member: Arc<Member>,
    facts: Option<Arc<EngineFacts>>,
    scrape: Option<LastScrape>,
    models: BTreeMap<Arc<str>, SharedModel>,
    pub(in crate::routing) health: Health,
    pub(in crate::routing) load: Load,
    pub(in crate::routing) slot_guess: SlotGuess,
    pub(in crate::routing) drained: bool,
    /// These three are of an engine on demand. `stuck` says why it would not rest.
    pub(in crate::routing) away: Option<Arc<Away>>,
    pub(in crate::routing) stuck: Option<String>,
    pub(in crate::routing) switch_times: SwitchTimes,
    pub(in crate::routing) free_vram_mb: f64,
    pub(in crate::routing) totals: Totals,
    /// Open requests that are proxied plainly.
    pub(in crate::routing) visits: usize,
    /// Only if it has a limit on them.
    recent_requests: Window,
}

impl BackendState {
    pub(super) fn new(member: Member) -> Self {
        Self {
            free_vram_mb: member.spec.free_vram_mb,
            away: member.spec.on_demand.as_ref().map(|_| Arc::new(Away::unknown())),
            stuck: None,
            switch_times: SwitchTimes::default(),
            member: Arc::new(member),
            facts: None,
            scrape: None,
            models: BTreeMap::new(),
            health: Health::default(),
            load: Load::default(),
            slot_guess: SlotGuess::default(),
            drained: false,
            totals: Totals::default(),
            visits: 0,
            recent_requests: Window::default(),
        }
    }

    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.member
    }

    pub(crate) fn spec(&self) -> &BackendSpec {
        &self.member.spec
    }

    pub(crate) fn set_member(&mut self, member: Member) {
        if self.spec().free_vram_mb != member.spec.free_vram_mb {
            self.free_vram_mb = member.spec.free_vram_mb;
        }
        if member.spec.recipe().is_some_and(|it| Some(it) != self.spec().recipe()) {
            self.away.get_or_insert_with(|| Arc::new(Away::unknown()));
        }
        if member.spec.on_demand.is_none() && self.spec().on_demand.is_some() {
            self.stuck = None;
            if self.away.take().is_some() {
                self.health = Health::default();
            }
        }
        self.member = Arc::new(member);
    }

    pub(crate) fn facts(&self) -> Option<&Arc<EngineFacts>> {
        self.facts.as_ref()
    }

    pub(crate) fn set_facts(&mut self, facts: Arc<EngineFacts>) {
        let is_same =
            |old: &Arc<EngineFacts>| (old.engine, &old.version) == (facts.engine, &facts.version);
        if !self.facts.as_ref().is_some_and(is_same) {
            self.forget_needs();
        }
        self.facts = Some(facts);
    }

    /// It may have come back with other routes or templates.
    pub(crate) fn forget_needs(&mut self) {
        self.models.values().for_each(|model| model.lock().findings = Findings::default());
    }

    /// Its process has ended, so the next scrape is not to be taken for news of that.
    pub(crate) fn forget_process(&mut self) {
        self.forget_needs();
        if let Some(LastScrape { gauges, .. }) = &mut self.scrape {
            (gauges.started_at, gauges.prefix_queries, gauges.prefix_hits) = (None, None, None);
        }
    }

    /// As configured, or else as discovered.
    pub(crate) fn engine(&self) -> Engine {
        self.spec().engine.or(self.facts.as_ref().map(|facts| facts.engine)).unwrap_or_default()
    }

    pub(crate) fn nature(&self) -> Nature {
        self.spec().nature(self.facts.as_deref())
    }

    /// The operator has taken it out.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.drained || self.spec().down
    }

    /// Unless the operator says, a server that is no known engine and wants a key is taken to be.
    pub(crate) fn is_paid(&self) -> bool {
        let spec = self.spec();
        spec.paid.unwrap_or_else(|| self.engine() == Engine::default() && spec.api_key.is_some())
    }

    pub(crate) fn is_at_rate_limit(&self, now: Instant) -> bool {
        self.spec()
            .most_requests_a_minute()
            .is_some_and(|most| self.recent_requests.used(now) >= most)
    }

    pub(crate) fn count_towards_rate_limit(&mut self, now: Instant) {
        if self.spec().most_requests_a_minute().is_some() {
            self.recent_requests.add(1, now);
        }
    }

    pub(super) fn uncount_request(&mut self) {
        self.recent_requests.give_back_latest(1);
    }

    pub(crate) fn can_serve(&self, now: Instant) -> bool {
        !self.is_withdrawn() && self.away.is_none() && self.health.condition(now).can_serve()
    }

    /// Why it gets no new work, or what else is wrong with it. Empty if nothing is.
    pub(crate) fn reason(&self, now: Instant) -> String {
        let of_pod = self.member.pod.as_ref().and_then(|pod| pod.withdrawn);
        match (&self.away, &self.stuck) {
            _ if self.drained => "drained for maintenance",
            _ if self.spec().down => of_pod.unwrap_or("marked down in the config"),
            (Some(away), _) => &away.reason,
            (None, Some(stuck)) => stuck,
            (None, None) => self.health.reason(now),
        }
        .into()
    }

    /// What is known of a model here, starting afresh if it is new.
    pub(crate) fn model(&mut self, name: &str, settings: &Settings) -> SharedModel {
        if let Some(model) = self.models.get(name) {
            return model.clone();
        }
        self.models.entry(name.into()).or_insert(ModelState::shared(settings)).clone()
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = (&Arc<str>, &SharedModel)> {
        self.models.iter()
    }

    pub(crate) fn retain_models(&mut self, is_served: impl Fn(&str) -> bool) {
        self.models.retain(|name, _| is_served(name));
    }

    pub(crate) fn scrape(&self) -> Option<&LastScrape> {
        self.scrape.as_ref()
    }

    pub(crate) fn fresh_scrape(&self, settings: &Settings, now: Instant) -> Option<&LastScrape> {
        self.scrape.as_ref().filter(|scrape| scrape.is_fresh(settings, now))
    }

    pub(crate) fn kv_capacity(&self) -> Option<Tokens> {
        self.scrape?.gauges.kv_capacity_tokens.filter(|&tokens| tokens >= 1.0).map(Tokens)
    }

    /// How many requests run at once, if that is known or guessed, and how many of ours compete.
    pub(crate) fn slots(&self, model: &ModelState, now: Instant) -> Option<Slots> {
        let told = self.spec().slots.or_else(|| self.facts.as_ref()?.slots);
        if self.engine().quirks().slots_per_model {
            let busy = model.in_flight + self.load.foreign();
            let guess = Slots::guessed(model.parallel, busy);
            return Some(told.map_or(guess, |count| Slots::known(count, busy)));
        }
        let busy = self.load.all_requests();
        let guessed = || Some(Slots::guessed(self.slot_guess.slots(now)?, busy));
        let at_least = || {
            let scrape = self.scrape.filter(|scrape| now - scrape.at < RUNNING_COUNT_LASTS)?;
            let running = self.load.streaming().max(scrape.gauges.running? as usize);
            Some(Slots::beyond(running, busy))
        };
        told.map(|count| Slots::known(count, busy)).or_else(guessed).or_else(at_least)
    }

    pub(crate) fn is_at_max_conns(&self) -> bool {
        self.spec().max_conns > 0 && self.load.all_requests() >= self.spec().max_conns
    }

    /// Returns whether the engine has restarted.
    pub(crate) fn scraped(&mut self, gauges: Gauges, now: Instant) -> bool {
        let scrape = LastScrape::after(self.scrape.as_ref(), gauges, &self.load, now);
        let (running, waiting) = (gauges.running.unwrap_or(0.0), gauges.waiting.unwrap_or(0.0));
        self.slot_guess.saw_running(running as usize);
        if waiting >= 1.0
            && gauges.kv_usage.is_none_or(|usage| usage < MEMORY_NEARLY_FULL)
            && !self.is_busy_with_prefill(now)
        {
            self.slot_guess.saw_waiting(running as usize, now);
        }
        let our_share = 1.0 - scrape.others / (running + waiting).max(1.0);
        self.load.saw_waiting((waiting * our_share) as usize, now);
        self.scrape.replace(scrape).is_some_and(|before| scrape.shows_restart_since(&before))
    }

    fn is_busy_with_prefill(&self, now: Instant) -> bool {
        self.models.values().map(|model| model.lock()).any(|model| {
            let pace = model.learner.rates(1.0).prefill;
            model.in_flight > 0 && self.load.prefill.duty(pace, now) > MOSTLY_PREFILL
        })
    }

    /// Lets time pass. Requests that are far later than predicted, while nothing else progresses,
    /// are evidence before they end. `fleet_progress_at` is when any backend last made progress.
    pub(crate) fn tick(&mut self, fleet_progress_at: Instant, now: Instant) {
        self.judge_silence(fleet_progress_at, now);
        self.load.batch.tick(now);
        let allowed = self.load.measure_lateness(self.health.progress_at(), now);
        let overdue = self.load.overdue();
        if overdue > HUNG_AFTER.max(2.0 * allowed) && self.health.condition(now).can_serve() {
            let seconds = overdue.as_seconds();
            let reason = format!("its requests are {seconds:.0} s overdue and none progresses");
            self.take_out(Fitness::Hung, reason, now);
        }
        for mut model in self.models.values().map(|model| model.lock()) {
            if model.in_flight == 0 {
                model.learner.fade(now);
            }
        }
    }

    /// Once every client has given up on a silent backend, no request is left to time out there.
    /// If the others were silent too, it is the clients that are impatient.
    fn judge_silence(&mut self, fleet_progress_at: Instant, now: Instant) {
        let Some(since) = self.load.silence.since(now).filter(|_| self.load.requests() == 0) else {
            return;
        };
        self.load.silence.end();
        if fleet_progress_at > since && self.health.condition(now).can_serve() {
            self.take_out(
                Fitness::Hung,
                "its clients gave up on it while others served".into(),
                now,
            );
        }
    }

    /// A request marks its model as loaded, so a listing that has not changed can still be news.
    pub(crate) fn mark_unloaded(&mut self, name: &str) {
        if let Some(model) = self.models.get(name) {
            model.lock().loaded = false;
        }
    }

    /// Stops new work until a trial succeeds.
    pub(crate) fn take_out(&mut self, condition: Fitness, reason: String, now: Instant) {
        let longest_rest = self.spec().fail_timeout.into();
        self.health.take_out(condition, reason, longest_rest, now);
    }

    /// Whether a request has to wait for it to be woken, or to be started again.
    pub(crate) fn needs_waking(&self, now: Instant) -> bool {
        let Some(on_demand) = &self.spec().on_demand else { return false };
        let is_dead = || self.health.condition(now) == Fitness::Dead;
        self.away.is_some() || (on_demand.can_start() && on_demand.can_stop() && is_dead())
    }

    /// Whether it serves, or would for a request that needed it.
    pub(crate) fn is_available(&self, now: Instant) -> bool {
        let may_wake = |away: &Arc<Away>| away.obstacle_at(now).is_none() && !self.is_withdrawn();
        self.away.as_ref().map_or_else(|| self.can_serve(now), may_wake)
    }

    /// A model's findings, with what is known of its kind of engine, and what the operator says.
    pub(crate) fn needs(&self, findings: &Findings, settings: &Settings, now: Instant) -> Needs {
        let is_paid = self.is_paid();
        let known = Needs::of_engine(self.engine(), self.spec().api_style, is_paid);
        let needs = known.and(findings.current(now));
        match settings.repair {
            Repair::Off => needs.except(Needs::REPAIRS),
            Repair::Always if !is_paid => needs.and(Needs::HARMLESS),
            Repair::Always | Repair::Auto => needs,
        }
    }
}
