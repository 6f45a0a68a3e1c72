//! Looks at the gateway four times a second, and writes what it sees into the journal.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use pingora_core::server::ShutdownWatch;
use pingora_core::services::background::BackgroundService;

use super::Gateway;
use crate::fleet::GpuReading;
use crate::journal::{
    BackendSums, Event, EventKind, Level, ModelSpeed, Point, Sighting, Sums, UnixMs,
};
use crate::model::{Instant, Millis, Totals};
use crate::routing::{BackendView, LifeChange};

const PERIOD: Duration = Duration::from_millis(250);
const LOOKS_BETWEEN_DIAGNOSES: u64 = 2;
const LOOKS_BETWEEN_FORGETTING: u64 = 240;
/// A longer silence means that the process stood still, which the charts show as a gap.
const LONGEST_SAMPLE: Millis = Millis::seconds(3.0);

pub(crate) struct Chronicle(pub(crate) Arc<Gateway>);

#[async_trait]
impl BackgroundService for Chronicle {
    async fn start(&self, _shutdown: ShutdownWatch) {
        let gateway = &*self.0;
        let mut before = CounterSample::of(gateway, &gateway.measured_views());
        for look in 0_u64.. {
            tokio::time::sleep(PERIOD).await;
            let views = gateway.measured_views();
            let counts = CounterSample::of(gateway, &views);
            // From here on the new process keeps the journal.
            if !gateway.handing_over.load(Relaxed) {
                gateway.look_for_events(&views);
                if look % LOOKS_BETWEEN_DIAGNOSES == 0 && gateway.ready.load(Relaxed) {
                    let turns =
                        gateway.journal.follow(&gateway.troubles(&views), gateway.unix_now());
                    turns.into_iter().for_each(|turn| gateway.notify_of(turn));
                }
                if counts.at - before.at < LONGEST_SAMPLE {
                    let sample = counts.since(&before, gateway, &views);
                    gateway.journal.charts.lock().add(&sample);
                }
            }
            before = counts;
            gateway.look_at_storage();
            gateway.save_events();
            if look % LOOKS_BETWEEN_FORGETTING == 0 {
                gateway.journal.forget_old(gateway.unix_now());
            }
        }
    }
}

impl Gateway {
    pub(crate) fn unix_now(&self) -> UnixMs {
        self.unix_ms(self.now()) as UnixMs
    }

    /// Logs an event, and keeps it.
    pub(crate) fn note(&self, kind: EventKind, level: Level, text: &str) {
        self.journal.note(Event::new(self.unix_now(), kind, level, text));
        self.save_events();
    }

    pub(crate) fn save_events(&self) {
        self.facts.add_events(self.journal.take_unsaved());
    }

    pub(crate) fn look_for_events(&self, views: &[BackendView]) {
        let fleet = Vec::from_iter(views.iter().map(|view| self.sighting(view)));
        self.journal.look(&fleet, self.unix_now());
        for LifeChange { at, backend, text, is_failure, .. } in
            self.router.switcher().take_changes()
        {
            let (at, level) =
                (self.unix_ms(at) as UnixMs, if is_failure { Level::Warn } else { Level::Info });
            self.journal.note(Event::of_backend(&backend, at, EventKind::Switch, level, &text));
        }
    }

    fn sighting(&self, view: &BackendView) -> Sighting {
        let speeds = view.models.iter().map(|it| ModelSpeed {
            model: it.name.clone(),
            speed: it.speed(),
            samples: it.samples,
        });
        // Switches are events of their own, and none is missed between two looks.
        let is_switched =
            view.away == Some(view.state()) && !matches!(view.state(), "starting" | "dead");
        Sighting {
            id: view.id.clone(),
            state: if is_switched { "up" } else { view.state() },
            reason: if is_switched { String::new() } else { view.reason.clone() },
            speeds: speeds.collect(),
            gpu_note: GpuReading::describe(&self.fleet.gpus.of(&view.id)),
        }
    }
}

/// The counters at one moment.
struct CounterSample {
    at: Instant,
    all: Totals,
    generated_tokens: u64,
    /// By a backend's key and id.
    backends: HashMap<(u64, Arc<str>), (Totals, Option<PrefixTokens>)>,
}

/// The prompt tokens that an engine's metrics say it has looked up, and found.
#[derive(Clone, Copy)]
struct PrefixTokens {
    queried: f64,
    found: f64,
}

impl CounterSample {
    fn of(gateway: &Gateway, views: &[BackendView]) -> Self {
        let backend = |view: &BackendView| {
            let gauges = view.scrape.as_ref().map(|scrape| scrape.gauges).unwrap_or_default();
            let scraped = gauges
                .prefix_queries
                .zip(gauges.prefix_hits)
                .map(|(queried, found)| PrefixTokens { queried, found });
            ((view.key, view.id.clone()), (view.totals, scraped))
        };
        Self {
            at: gateway.now(),
            all: gateway.telemetry.totals(),
            generated_tokens: gateway.router.history.flow.generated_tokens.load(Relaxed),
            backends: views.iter().map(backend).collect(),
        }
    }

    fn since(&self, before: &Self, gateway: &Gateway, views: &[BackendView]) -> Point {
        let seconds = (self.at - before.at).as_seconds() as f32;
        let (now, then) = (&self.all, &before.all);
        let waiting = gateway.router.queue_depth() + gateway.router.held();
        let all = Sums {
            seconds,
            requests: gain(now.requests, then.requests),
            shed: gain(now.shed, then.shed),
            failed: gain(now.failed, then.failed),
            generated_tokens: gain(self.generated_tokens, before.generated_tokens),
            first_tokens: gain(now.first_tokens, then.first_tokens),
            first_token_ms: (now.first_token_ms - then.first_token_ms).0 as f32,
            waiting: waiting as f32 * seconds,
        };
        let backends = views.iter().map(|view| (view.id.clone(), self.sums(before, view, seconds)));
        Point { at_ms: gateway.unix_ms(self.at) as UnixMs, all, backends: backends.collect() }
    }

    fn sums(&self, before: &Self, view: &BackendView, seconds: f32) -> BackendSums {
        let key = (view.key, view.id.clone());
        let (now, scraped) = self.backends.get(&key).copied().unwrap_or_default();
        let (then, scraped_then) = before.backends.get(&key).copied().unwrap_or((now, scraped));
        // vLLM leaves cached tokens out of `usage` unless it is told otherwise.
        let [reported_tokens, cached_tokens] = match (scraped.zip(scraped_then), &view.scrape) {
            _ if now.reported_tokens > 0 => [
                gain(now.reported_tokens, then.reported_tokens),
                gain(now.cached_tokens, then.cached_tokens),
            ],
            (Some((now, then)), _) => {
                [now.queried - then.queried, now.found - then.found].map(|it| it.max(0.0) as f32)
            }
            (None, Some(scrape)) if scrape.fresh && scrape.gauges.prefix_hit_rate.is_some() => {
                let prompts = gain(now.prompt_tokens, then.prompt_tokens);
                [prompts, prompts * scrape.hit_rate as f32]
            }
            _ => [0.0; 2],
        };
        let learned = view.models.iter().find(|model| model.samples > 0);
        let speed =
            learned.filter(|_| view.can_serve && view.away.is_none()).map(|model| model.speed());
        BackendSums {
            sent: gain(now.sent, then.sent),
            first_tokens: gain(now.first_tokens, then.first_tokens),
            first_token_ms: (now.first_token_ms - then.first_token_ms).0 as f32,
            replies: gain(now.replies, then.replies),
            reply_ms: (now.reply_ms - then.reply_ms).0 as f32,
            reported_tokens,
            cached_tokens,
            in_flight: (view.in_flight + view.of_peers) as f32 * seconds,
            speed: speed.unwrap_or(0.0) as f32 * seconds,
            speed_seconds: if speed.is_some() { seconds } else { 0.0 },
        }
    }
}

fn gain(now: u64, then: u64) -> f32 {
    now.saturating_sub(then) as f32
}
