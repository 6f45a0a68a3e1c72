//! Gateways that act as one. No I/O: bulletins go in and out as bytes, with the time.
//!
//! In each round a [`Participant`] leaves a bulletin in the store, if it has news, and reads those of the
//! others. Requests only ever read what it has made of them, and never wait for the store. The
//! processes of an upgrade do the same over the control socket.

mod board;
mod bulletin;
mod marks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

pub(crate) use self::board::{Board, BoardReader};
use self::bulletin::{About, Bulletin};
pub(crate) use self::bulletin::{Bulletins, Unreadable, decode, encode};
use self::marks::Marks;
use crate::clients::Limits;
use crate::model::{Instant, Millis};
use crate::routing::{Backend, BackendView, Lease, NewsSource, Peers, Router, SwitchNews, Told};

pub(crate) const ROUND: Millis = Millis(20.0);
/// All counts are told this often, whether or not they have changed.
const WHOLE_EVERY: Millis = Millis(500.0);
/// A gateway that has been silent this long is gone, and its requests with it.
const EXPIRY: Millis = Millis::seconds(2.5);
/// For this long after a round it may switch engines. The others do not take it for gone before then.
const LEASE: Millis = Millis::seconds(1.5);
/// These bound one bulletin, to about a megabyte.
const MOST_BLOCKS: usize = 50_000;
const MOST_CLIENTS: usize = 4000;
const MOST_GATEWAYS: usize = 256;
/// One that fell silent may only have lost the store, so `dio drain` is told of it for this long.
const SILENT_NAMED_FOR: Millis = Millis::seconds(600.0);
const LONGEST_NAME: usize = 200;

/// The parts of a gateway that share their state.
#[derive(Clone, Copy)]
pub(crate) struct Local<'a> {
    pub(crate) router: &'a Router,
    pub(crate) limits: &'a Limits,
    pub(crate) now: Instant,
}

/// This process, among the others.
pub(crate) struct Participant {
    id: u64,
    lineage: u64,
    name: String,
    told: Told,
    told_whole_at: Instant,
    others: BTreeMap<u64, Other>,
    is_stopping: bool,
    /// By name.
    silent: BTreeMap<String, SilentGateway>,
    peers: Peers,
    marks: Marks,
    /// Heard in this round. They count after the round's loads, or an engine could be taken for idle
    /// too early.
    switch_news: Vec<(NewsSource, SwitchNews)>,
    /// The gateways among which limits are divided, and since when the store has answered.
    gateways: usize,
    in_touch_since: Option<Instant>,
}

struct SilentGateway {
    heard_at: Instant,
    /// It had said that it stops.
    is_meant: bool,
}

struct Other {
    lineage: u64,
    heard_at: Instant,
    about: About,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GatewayView {
    pub(crate) name: String,
    pub(crate) version: String,
    /// It is the one that was asked.
    pub(crate) this: bool,
    pub(crate) in_flight: usize,
    pub(crate) queued: usize,
    /// The keys of the backends that it knows to be drained.
    #[serde(skip)]
    pub(crate) drained: HashSet<u64>,
}

/// What the other processes of this gateway last told of the backends, by their keys.
#[derive(Default)]
pub(crate) struct Overlap {
    requests: HashMap<u64, usize>,
    usable: HashSet<u64>,
}

impl Overlap {
    pub(crate) fn requests_on(&self, backend: &BackendView) -> usize {
        let requests = self.requests.get(&backend.key).copied().unwrap_or(0);
        requests.max(self.misses_mark_on(backend).into())
    }

    /// Such a backend is not idle yet, since a process may still send it what is in its queue.
    pub(crate) fn misses_mark_on(&self, backend: &BackendView) -> bool {
        backend.drained && self.usable.contains(&backend.key)
    }
}

impl Participant {
    pub(crate) fn new(id: u64, lineage: u64, name: String, local: Local<'_>) -> Self {
        local.router.outbox.set_open(true);
        Self {
            id,
            lineage,
            name,
            told: Told::default(),
            told_whole_at: Instant::LONG_AGO,
            others: BTreeMap::new(),
            is_stopping: false,
            silent: BTreeMap::new(),
            peers: Peers::default(),
            marks: Marks::default(),
            switch_news: Vec::new(),
            gateways: 1,
            in_touch_since: None,
        }
    }

    /// The gateways among which limits are divided.
    pub(crate) fn gateway_count(&self) -> usize {
        self.gateways
    }

    /// Until the store says otherwise, there are as many as an earlier process knew of.
    pub(crate) fn assume_gateways(&mut self, gateways: usize, limits: &Limits) {
        self.gateways = gateways.clamp(1, MOST_GATEWAYS + 1);
        limits.note_round(self.gateways, Instant::LONG_AGO);
    }

    /// The bulletin for this round, if there is anything to tell.
    pub(crate) fn compose(&mut self, local: Local<'_>, unix_ms: u64) -> Option<Vec<u8>> {
        let Local { router, limits, now } = local;
        self.heed_marks(router, unix_ms);
        let is_whole = now - self.told_whole_at >= WHOLE_EVERY;
        // Before the loads are read, so that they have all that was sent before a mark.
        let about = is_whole.then(|| {
            self.told_whole_at = now;
            self.about(router)
        });
        let switching = router.switcher().switch_news((unix_ms, self.id), is_whole, now);
        let events = router.outbox.take_events(MOST_BLOCKS, now);
        let (standing, clients) =
            (self.told.next(router, is_whole, now), limits.take_untold(MOST_CLIENTS, now));
        if standing.is_none() && events.is_empty() && clients.is_empty() && switching.is_none() {
            return None;
        }
        let (from, lineage, seed) = (self.id, self.lineage, seed_of(router));
        Some(encode(&Bulletin { from, lineage, seed, standing, events, clients, about, switching }))
    }

    /// From the store, by whose clock it has this `age`. This gateway's own processes are heard
    /// directly.
    pub(crate) fn read(
        &mut self,
        bytes: &[u8],
        age: Millis,
        local: Local<'_>,
    ) -> Result<(), Unreadable> {
        let bulletin = decode::<Bulletin>(bytes)?;
        if bulletin.lineage != self.lineage {
            self.hear(bulletin, age, local);
        }
        Ok(())
    }

    /// From the control socket.
    pub(crate) fn read_direct(&mut self, bytes: &[u8], local: Local<'_>) -> Result<(), Unreadable> {
        decode(bytes).map(|bulletin| self.hear(bulletin, Millis::ZERO, local))
    }

    fn hear(&mut self, bulletin: Bulletin, age: Millis, local: Local<'_>) {
        let Local { router, limits, now } = local;
        let Bulletin { from, lineage, seed, standing, events, clients, about, switching } =
            bulletin;
        let is_known = self.others.contains_key(&from);
        if from == self.id || (!is_known && self.others.len() >= MOST_GATEWAYS) {
            return;
        }
        about.iter().for_each(|about| self.marks.hear(&about.marks));
        if seed == seed_of(router) {
            events.into_iter().for_each(|event| self.peers.follow(from, event, age, router, now));
        }
        if age >= EXPIRY {
            return;
        }
        if !is_known {
            self.tell_all_again(local);
        }
        let new = || Other { lineage, heard_at: now, about: About::default() };
        let other = self.others.entry(from).or_insert_with(new);
        other.heard_at = now - age;
        if let Some(about) = about {
            let [name, version] =
                [about.name, about.version].map(|text| text.chars().take(LONGEST_NAME).collect());
            other.about = About { name, version, ..about };
        }
        if let Some(standing) = standing {
            self.peers.hear(from, standing, router, now - age);
        }
        let source = NewsSource { process: from, is_of_this_gateway: lineage == self.lineage };
        self.switch_news.extend(switching.map(|news| (source, news)));
        clients.iter().for_each(|told| limits.hear(from, told, lineage == self.lineage, now));
    }

    /// The store has answered, and all that it had was read.
    pub(crate) fn end_round(&mut self, local: Local<'_>, rng: &mut Rng) {
        self.let_time_pass(local, rng);
        let lineages = self.others.values().map(|other| other.lineage).chain([self.lineage]);
        let gateways = HashSet::<u64>::from_iter(lineages).len();
        // After an outage the others may take a moment to be back.
        let is_settled = local.now - *self.in_touch_since.get_or_insert(local.now) >= EXPIRY;
        self.gateways = if is_settled { gateways } else { self.gateways.max(gateways) };
        local.limits.note_round(self.gateways, local.now);
        if is_settled {
            let (is_sole, has_silent) = (self.gateways == 1, !self.silent.is_empty());
            let lease =
                Lease { until: local.now + LEASE, is_sole: is_sole && !has_silent, has_silent };
            local.router.switcher().set_lease(Some(lease), local.now);
        }
    }

    /// The store has not answered, so the last bulletin may be lost.
    pub(crate) fn miss_round(&mut self, local: Local<'_>, rng: &mut Rng) {
        self.in_touch_since = None;
        self.tell_all_again(local);
        self.let_time_pass(local, rng);
    }

    /// The gateway goes on as if it had never had a store.
    pub(crate) fn leave_store(&mut self, local: Local<'_>, rng: &mut Rng) {
        let others = self.others.values_mut().filter(|other| other.lineage != self.lineage);
        others.for_each(|other| other.heard_at = Instant::LONG_AGO);
        self.let_time_pass(local, rng);
        self.in_touch_since = None;
        self.silent.clear();
        local.router.switcher().set_lease(None, local.now);
        if self.others.is_empty() {
            self.marks = Marks::default();
        }
        self.assume_gateways(1, local.limits);
    }

    /// Whether requests leave news for the bulletins.
    fn set_open(&mut self, is_open: bool, local: Local<'_>) {
        local.router.outbox.set_open(is_open);
        local.limits.note_round(is_open.into(), Instant::LONG_AGO);
        self.tell_all_again(local);
    }

    /// Takes in the drain marks that were set here, and sets those that were heard.
    pub(crate) fn heed_marks(&mut self, router: &Router, unix_ms: u64) {
        if self.marks.reconcile(router, unix_ms) {
            self.told_whole_at = Instant::LONG_AGO;
        }
    }

    pub(crate) fn overlap(&self) -> Overlap {
        let mut overlap = Overlap::default();
        let own = self.others.values().filter(|other| other.lineage == self.lineage);
        for &(key, requests, is_usable) in own.flat_map(|other| &other.about.backends) {
            let sum = overlap.requests.entry(key).or_default();
            *sum = sum.saturating_add(requests);
            overlap.usable.extend(is_usable.then_some(key));
        }
        overlap
    }

    /// This one first.
    pub(crate) fn gateways(&self, router: &Router) -> Vec<GatewayView> {
        let view = |about: &About, in_flight, this| GatewayView {
            name: about.name.clone(),
            version: about.version.clone(),
            this,
            in_flight,
            queued: about.queued as usize,
            drained: about
                .marks
                .iter()
                .filter_map(|&(key, _, is_drained)| is_drained.then_some(key))
                .collect(),
        };
        let others =
            self.others.iter().map(|(&id, it)| view(&it.about, self.peers.in_flight(id), false));
        let mut all =
            Vec::from_iter(others.chain([view(&self.about(router), router.own_requests(), true)]));
        all.sort_by(|a, b| (!a.this, &a.name).cmp(&(!b.this, &b.name)));
        all
    }

    /// The gateways that have lately stopped or lost the store, each with whether that was meant.
    pub(crate) fn silent(&self) -> Vec<(String, bool)> {
        let is_back = |name: &String| self.others.values().any(|other| other.about.name == *name);
        let all = self.silent.iter().filter(|(name, _)| !name.is_empty() && !is_back(name));
        all.map(|(name, it)| (name.clone(), it.is_meant)).collect()
    }

    pub(crate) fn begin_stopping(&mut self) {
        (self.is_stopping, self.told_whole_at) = (true, Instant::LONG_AGO);
    }

    fn about(&self, router: &Router) -> About {
        let (version, queued) = (env!("CARGO_PKG_VERSION").into(), router.queue_depth() as u32);
        let use_of = |it: &Arc<Backend>| {
            let is_usable = !it.is_drained();
            (it.key(), it.own_requests(), is_usable)
        };
        let backends = router.backends().iter().map(use_of).collect();
        About {
            name: self.name.clone(),
            is_stopping: self.is_stopping,
            version,
            queued,
            marks: self.marks.told(),
            backends,
        }
    }

    fn tell_all_again(&mut self, local: Local<'_>) {
        self.told_whole_at = Instant::LONG_AGO;
        local.limits.tell_again(local.now);
    }

    /// Forgets those that have fallen silent, and has what was read count.
    pub(crate) fn let_time_pass(
        &mut self,
        Local { router, limits, now }: Local<'_>,
        rng: &mut Rng,
    ) {
        self.silent.retain(|_, it| now - it.heard_at < SILENT_NAMED_FOR);
        let mut gone = Vec::new();
        for (id, other) in self.others.extract_if(.., |_, other| now - other.heard_at >= EXPIRY) {
            if self.silent.len() < MOST_GATEWAYS && other.lineage != self.lineage {
                self.silent.insert(
                    other.about.name,
                    SilentGateway { heard_at: other.heard_at, is_meant: other.about.is_stopping },
                );
            }
            self.peers.forget(id);
            limits.forget_gateway(id);
            gone.push(id);
        }
        let has_changed = self.peers.apply(router, now);
        self.switch_news
            .drain(..)
            .for_each(|(from, news)| router.switcher().hear_switch_news(from, news, now));
        gone.into_iter().for_each(|id| router.switcher().forget_process(id, now));
        if has_changed {
            router.serve_waiters(None, now, rng);
        }
    }
}

fn seed_of(router: &Router) -> u32 {
    crc32fast::hash(&router.seed().to_le_bytes())
}
