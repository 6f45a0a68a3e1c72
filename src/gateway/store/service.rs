//! The rounds with the store: one call each, which leaves this gateway's news and fetches the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use pingora_core::server::ShutdownWatch;
use pingora_core::services::background::BackgroundService;
use tokio::time::sleep;

use super::ClusterStatus;
use super::link::{EntryId, Link, MOST_READ, Place, StoreError, bytes, entries, text};
use super::usage::UsageWriter;
use crate::cluster::{self, Local, Member, ROUND, Unreadable};
use crate::gateway::Gateway;
use crate::journal::{Kind, Level};
use crate::model::{Instant, Millis};
use crate::routing::{Learned, StoredNews};

const RECONNECT_AFTER: Duration = Duration::from_millis(250);
/// How often the seed is checked, usage and rates are written, and the status is renewed.
const UPKEEP_EVERY: Millis = Millis::seconds(1.0);
const RATES_EVERY: Millis = Millis::seconds(5.0);
const STATUS_EVERY: Millis = Millis(100.0);
/// Bulletins are kept this long, for a gateway that joins, and never more than this many.
const NEWS_KEPT_MS: u64 = 60_000;
const MOST_ENTRIES: usize = 100_000;
const MOST_STORED_AT_ONCE: usize = 1000;
/// The keys of a fleet that is no more leave by themselves.
const KEPT_SECONDS: u64 = 30 * 86_400;
/// All that a gateway can make again.
const VOLATILE_KEYS: [&str; 4] = ["seed", "news", "stored", "rates"];

pub(crate) struct StoreService(pub(crate) Arc<Gateway>);

#[async_trait]
impl BackgroundService for StoreService {
    /// Runs on through a shutdown, since the requests that drain are still load.
    async fn start(&self, _shutdown: ShutdownWatch) {
        loop {
            match Place::of(&self.0.settings()) {
                Some(place) => Session::new(&self.0, place).run().await,
                None => sleep(RECONNECT_AFTER).await,
            }
        }
    }
}

/// This gateway's time with one store, through its outages.
struct Session<'a> {
    gateway: &'a Gateway,
    place: Place,
    member: Member,
    rng: Rng,
    status: ClusterStatus,
    contents: Contents,
    /// Taken from the outbox, and not yet known to be in the store.
    unsent: StoredNews,
    shown_at: Instant,
}

/// What is known of the store's contents, until it is emptied.
#[derive(Default)]
struct Contents {
    /// As the key `seed` has it.
    id: Option<String>,
    news_read: EntryId,
    stored_read: EntryId,
    usage: UsageWriter,
    checked_at: Option<Instant>,
    rates_written_at: Instant,
}

impl<'a> Session<'a> {
    fn new(gateway: &'a Gateway, place: Place) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = format!("{host}:{}", gateway.store.port.load(Relaxed));
        let lineage = gateway.store.lineage.load(Relaxed);
        Self {
            member: Member::new(fastrand::u64(..), lineage, name, local(gateway)),
            status: ClusterStatus { name: place.name.clone(), ..ClusterStatus::default() },
            gateway,
            place,
            rng: Rng::new(),
            contents: Contents::default(),
            unsent: StoredNews::default(),
            shown_at: Instant::LONG_AGO,
        }
    }

    /// Returns when a reload has named another store, or none.
    async fn run(mut self) {
        while self.is_wanted() {
            self.show();
            let Err(error) = self.stay_in_touch().await else { break };
            if self.status.shared || self.status.reason.is_none() {
                let text = format!("this gateway goes on alone, as the store failed: {error}");
                self.gateway.note(Kind::Store, Level::Warn, &text);
            }
            (self.status.shared, self.status.reason) = (false, Some(error.to_string()));
            (self.contents.usage, self.contents.checked_at) = Default::default();
            self.member.miss_round(local(self.gateway), &mut self.rng);
            self.show();
            sleep(RECONNECT_AFTER).await;
        }
        self.member.leave(local(self.gateway), &mut self.rng);
        *self.gateway.store.status.lock() = None;
    }

    async fn stay_in_touch(&mut self) -> Result<(), StoreError> {
        let mut link = Link::open(&self.place).await?;
        while self.is_wanted() {
            let began = self.gateway.now();
            match self.round(&mut link).await {
                Ok(true) => self.end_round(),
                Ok(false) => continue,
                Err(error) => return Err(clear_if_spoilt(error, &mut link).await),
            }
            sleep((began + ROUND - self.gateway.now()).as_duration()).await;
        }
        Ok(())
    }

    /// Returns whether all that the store had was read.
    async fn round(&mut self, link: &mut Link) -> Result<bool, StoreError> {
        let (gateway, now) = (self.gateway, self.gateway.now());
        let is_leaving = gateway.store.is_leaving.load(Relaxed);
        if is_leaving || self.contents.checked_at.is_none_or(|at| now - at >= UPKEEP_EVERY) {
            self.keep_up(link).await?;
        }
        let mut commands = redis::pipe();
        if let Some(bulletin) = self.member.compose(local(gateway), gateway.unix_ms(now) as u64) {
            commands.add_command(link.command("XADD", "news")).arg((
                "MAXLEN",
                "~",
                MOST_ENTRIES,
                "*",
                "b",
            ));
            commands.arg(bulletin).ignore();
        }
        if self.unsent.is_empty() {
            self.unsent = gateway.router.outbox.take_stored(MOST_STORED_AT_ONCE);
        }
        if !self.unsent.is_empty() {
            commands.add_command(link.command("XADD", "stored")).arg((
                "MAXLEN",
                "~",
                MOST_ENTRIES,
                "*",
                "b",
            ));
            commands.arg(cluster::encode(&self.unsent)).ignore();
        }
        // A successor writes the same rows, with what this process tells it.
        if !gateway.handing_over.load(Relaxed) {
            self.contents.usage.write(&gateway.clients.usage, link, &mut commands);
        }
        commands.add_command(link.entries_after("news", self.contents.news_read));
        commands.add_command(link.entries_after("stored", self.contents.stored_read));
        commands.cmd("TIME");
        let answers = link.run(&commands).await?;
        self.unsent = StoredNews::default();
        let [news, stored, time] = &answers[..] else { return Err(StoreError::Nonsense) };
        let (news, stored) = (entries(news)?, entries(stored)?);
        let (store_ms, local) = (milliseconds(time)?, local(gateway));
        for (id, bytes) in &news {
            let read = self.member.read(bytes, Millis(store_ms.saturating_sub(id.0) as f64), local);
            self.contents.news_read = *id;
            self.note(read);
        }
        for (id, bytes) in &stored {
            self.contents.stored_read = *id;
            self.note(cluster::decode(bytes).map(|news| gateway.router.stored.add_news(&news)));
        }
        Ok(news.len() < MOST_READ && stored.len() < MOST_READ)
    }

    /// Agrees on the seed, notices a store that was emptied, and trims and renews the keys.
    async fn keep_up(&mut self, link: &mut Link) -> Result<(), StoreError> {
        let (router, now) = (&self.gateway.router, self.gateway.now());
        let (mut commands, offer) =
            (redis::pipe(), format!("{} {}", router.seed(), self.rng.u64(..)));
        commands.add_command(link.command("SET", "seed")).arg((&offer, "NX")).ignore();
        commands.add_command(link.command("GET", "seed"));
        for stream in ["news", "stored"] {
            commands.add_command(link.command("XREVRANGE", stream)).arg(("+", "-", "COUNT", 1));
        }
        let oldest = self.contents.news_read.0.saturating_sub(NEWS_KEPT_MS);
        commands.add_command(link.command("XTRIM", "news")).arg(("MINID", "~", oldest)).ignore();
        if now - self.contents.rates_written_at >= RATES_EVERY * self.status.gateways.len() as f64
            && let Some(learned) = Learned::of(router)
        {
            commands
                .add_command(link.command("SET", "rates"))
                .arg(cluster::encode(&learned))
                .ignore();
            self.contents.rates_written_at = now;
        }
        for key in VOLATILE_KEYS {
            commands.add_command(link.command("EXPIRE", key)).arg(KEPT_SECONDS).ignore();
        }
        let answers = link.run(&commands).await?;
        let [id, news, stored] = &answers[..] else { return Err(StoreError::Nonsense) };
        let id = text(id).ok_or(StoreError::Nonsense)?;
        if self.contents.id.as_deref() != Some(id) {
            self.begin_afresh(id, id == offer, link).await?;
        }
        // A stream that was made anew may have lower ids.
        for (last, read) in
            [(news, &mut self.contents.news_read), (stored, &mut self.contents.stored_read)]
        {
            if entries(last)?.first().is_none_or(|(last, _)| last < read) {
                *read = EntryId::default();
            }
        }
        self.contents.usage.look(&self.gateway.clients.usage);
        self.contents.checked_at = Some(now);
        Ok(())
    }

    /// The store is new to this gateway. `was_empty` says that this one is the first to find it.
    async fn begin_afresh(
        &mut self,
        id: &str,
        was_empty: bool,
        link: &mut Link,
    ) -> Result<(), StoreError> {
        let router = &self.gateway.router;
        let seed = id.split(' ').next().and_then(|seed| seed.parse().ok());
        router.adopt_seed(seed.ok_or(StoreError::Nonsense)?);
        let rates = link.run(redis::pipe().add_command(link.command("GET", "rates"))).await?;
        if let Some(rates) = rates.first().and_then(bytes) {
            self.note(cluster::decode(rates).map(|learned: Learned| learned.lend(router)));
        }
        if was_empty {
            router.stored.all().0.into_iter().for_each(|news| router.outbox.stored(news));
        }
        let Contents { news_read, stored_read, .. } = self.contents;
        let rates_written_at = self.gateway.now();
        self.contents = Contents {
            id: Some(id.into()),
            news_read,
            stored_read,
            rates_written_at,
            ..Contents::default()
        };
        Ok(())
    }

    fn end_round(&mut self) {
        self.member.end_round(local(self.gateway), &mut self.rng);
        let was_shared = std::mem::replace(&mut self.status.shared, true);
        if !was_shared {
            self.status.reason = None;
            self.gateway.note(
                Kind::Store,
                Level::Info,
                "this gateway shares its state through the store",
            );
        }
        if !was_shared || self.gateway.now() - self.shown_at >= STATUS_EVERY {
            self.show();
        }
        self.gateway.store.rounds.send_modify(|rounds| *rounds += 1);
    }

    fn note(&mut self, read: Result<(), Unreadable>) {
        let Err(why) = read else { return };
        self.status.unreadable_messages += 1;
        if self.status.unreadable_messages.is_power_of_two() {
            log::warn!(
                "in the store, {why}; {} were skipped so far",
                self.status.unreadable_messages
            );
        }
    }

    fn show(&mut self) {
        self.status.gateways = self.member.gateways(&self.gateway.router);
        self.status.silent = self.member.silent();
        *self.gateway.store.status.lock() = Some(self.status.clone());
        self.shown_at = self.gateway.now();
    }

    fn is_wanted(&self) -> bool {
        Place::of(&self.gateway.settings()).as_ref() == Some(&self.place)
    }
}

/// A key of the wrong kind, or with nonsense in it, would keep every gateway out for good.
async fn clear_if_spoilt(error: StoreError, link: &mut Link) -> StoreError {
    let is_spoilt = |text: String| text.contains("WRONGTYPE") || text.contains("last possible ID");
    if matches!(error, StoreError::Nonsense) || is_spoilt(error.to_string()) {
        let mut commands = redis::pipe();
        VOLATILE_KEYS.iter().for_each(|key| _ = commands.add_command(link.command("DEL", key)));
        let _ = link.run(&commands).await;
    }
    error
}

/// Reads the answer to `TIME`.
fn milliseconds(time: &redis::Value) -> Result<u64, StoreError> {
    let part = |at: usize| text(time.as_sequence()?.get(at)?)?.parse::<u64>().ok();
    let (seconds, microseconds) = part(0).zip(part(1)).ok_or(StoreError::Nonsense)?;
    Ok(seconds.saturating_mul(1000).saturating_add(microseconds / 1000))
}

fn local(gateway: &Gateway) -> Local<'_> {
    Local { router: &gateway.router, limits: &gateway.clients.limits, now: gateway.now() }
}
