//! The rounds with the store: one call each, which leaves this gateway's news and fetches the rest.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use pingora_core::server::ShutdownWatch;
use pingora_core::services::background::BackgroundService;
use redis::Value;
use tokio::time::sleep;

use super::link::{EntryId, Link, MOST_READ, StoreAddress, StoreError, bytes, entries, text};
use super::{ClusterStatus, gateways_note, mirror, owners};
use crate::clients::Claim;
use crate::cluster::{self, BoardReader, ROUND, Unreadable};
use crate::gateway::Gateway;
use crate::journal::{EventKind, Level};
use crate::model::{Instant, Millis};
use crate::routing::Learned;

const RECONNECT_AFTER: Duration = Duration::from_millis(250);
/// How often the seed is checked, rates are written, and the status is renewed.
const UPKEEP_EVERY: Millis = Millis::seconds(1.0);
const RATES_EVERY: Millis = Millis::seconds(5.0);
const STATUS_EVERY: Millis = Millis(100.0);
/// Bulletins are kept this long, for a gateway that joins, and never more than this many.
const NEWS_KEPT_MS: u64 = 60_000;
const MOST_ENTRIES: usize = 100_000;
const MOST_STORED_AT_ONCE: usize = 1000;
/// Entries. One gateway under load leaves this many in two seconds.
const MUCH_NEWS: i64 = 100;
const MOST_UNCOMMITTED: usize = 10_000;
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
            match StoreAddress::of(&self.0.settings()) {
                Some(address) => tokio::select! {
                    () = Session::new(&self.0, address.clone()).run() => {}
                    () = mirror::run(&self.0, &address) => {}
                },
                None => sleep(RECONNECT_AFTER).await,
            }
        }
    }
}

/// This gateway's time with one store, through its outages.
struct Session<'a> {
    gateway: &'a Arc<Gateway>,
    address: StoreAddress,
    rng: Rng,
    status: ClusterStatus,
    contents: Contents,
    /// Not yet known to be in the store.
    unsent: Vec<Claim>,
    /// The store's time at a moment here, from the id that it gave the last bulletin.
    store_clock: Option<(u64, Instant)>,
    /// The number of gateways that the database has.
    remembered_gateways: usize,
    shown_at: Instant,
}

/// What is known of the store's contents, until it is emptied.
#[derive(Default)]
struct Contents {
    /// As the key `seed` has it.
    id: Option<String>,
    news_read: EntryId,
    stored_read: EntryId,
    checked_at: Option<Instant>,
    rates_written_at: Instant,
}

impl<'a> Session<'a> {
    fn new(gateway: &'a Arc<Gateway>, address: StoreAddress) -> Self {
        gateway.with_board(|board, _| board.has_store = true);
        Self {
            status: ClusterStatus { name: address.name.clone(), ..ClusterStatus::default() },
            gateway,
            address,
            rng: Rng::new(),
            contents: Contents::default(),
            unsent: Vec::new(),
            store_clock: None,
            remembered_gateways: 1,
            shown_at: Instant::LONG_AGO,
        }
    }

    /// Returns when a reload has named another store, or none.
    async fn run(mut self) {
        let (store, facts) = (&self.gateway.store, &self.gateway.facts);
        *store.untold.lock() = Some(Default::default());
        if let Ok(Some(gateways)) = facts.note(&gateways_note(&self.address.name)).await {
            self.gateway
                .with_board(|board, local| board.member.assume_gateways(gateways, local.limits));
            self.remembered_gateways = gateways;
        }
        while self.is_wanted() {
            self.show();
            let Err(error) = self.stay_in_touch().await else { break };
            if self.status.shared || self.status.reason.is_none() {
                let text = format!("this gateway goes on alone, as the store failed: {error}");
                self.gateway.note(EventKind::Store, Level::Warn, &text);
            }
            (self.status.shared, self.status.reason) = (false, Some(error.to_string()));
            self.contents.checked_at = None;
            *store.link.lock() = None;
            self.gateway.with_board(|board, local| board.member.miss_round(local, &mut self.rng));
            self.show();
            sleep(RECONNECT_AFTER).await;
        }
        self.gateway.with_board(|board, local| {
            board.has_store = false;
            board.member.leave_store(local, &mut self.rng);
        });
        self.gateway.forget_the_silent();
        *store.status.lock() = None;
        *store.link.lock() = None;
        *store.untold.lock() = None;
    }

    async fn stay_in_touch(&mut self) -> Result<(), StoreError> {
        let mut link = Link::open(&self.address).await?;
        while self.is_wanted() {
            let began = self.gateway.now();
            match self.round(&mut link).await {
                Ok(true) => self.end_round(&link),
                Ok(false) => continue,
                Err(error) => {
                    let _ = make_usable(&error, self.gateway, &mut link).await;
                    return Err(error);
                }
            }
            sleep((began + ROUND - self.gateway.now()).as_duration()).await;
        }
        Ok(())
    }

    /// Returns whether all that the store had was read.
    async fn round(&mut self, link: &mut Link) -> Result<bool, StoreError> {
        let (gateway, now) = (self.gateway, self.gateway.now());
        if self.contents.checked_at.is_none_or(|at| now - at >= UPKEEP_EVERY) {
            self.keep_up(link).await?;
        }
        let add_entry = |stream| {
            let mut entry = link.command("XADD", stream);
            entry.arg(("MAXLEN", "~", MOST_ENTRIES, "*"));
            entry
        };
        let (mut commands, unix_ms) = (redis::pipe(), gateway.unix_ms(now) as u64);
        for bulletin in
            gateway.with_board(|it, local| it.news_for(BoardReader::Store, local, unix_ms))
        {
            commands.add_command(add_entry("news")).arg("b").arg(bulletin);
        }
        if self.unsent.is_empty()
            && let Some(untold) = &mut *gateway.store.untold.lock()
        {
            self.unsent.extend(untold.drain(..untold.len().min(MOST_STORED_AT_ONCE)));
        }
        if !self.unsent.is_empty() {
            let mut entry = add_entry("stored");
            owners::add_news(gateway, &self.unsent, &mut entry);
            commands.add_command(entry).ignore();
        }
        commands.add_command(link.entries_after("news", self.contents.news_read));
        commands.add_command(link.entries_after("stored", self.contents.stored_read));
        let answers = link.run(&commands).await?;
        self.unsent.clear();
        let [own @ .., news, stored] = &answers[..] else { return Err(StoreError::Nonsense) };
        let now = gateway.now();
        if let Some(id) = own.last() {
            let ms = text(id).and_then(|id| id.split_once('-')?.0.parse().ok());
            self.store_clock = Some((ms.ok_or(StoreError::Nonsense)?, now));
        }
        let (news, stored) = (entries(news)?, owners::read_news(gateway, stored)?);
        let store_ms =
            self.store_clock.map_or(0, |(ms, at)| ms.saturating_add((now - at).0 as u64));
        for (id, bytes) in &news {
            let age = Millis(store_ms.saturating_sub(id.0) as f64);
            let read = gateway.with_board(|board, local| board.member.read(bytes, age, local));
            self.contents.news_read = *id;
            self.note(read);
        }
        let (is_all, mut heard) = (news.len() < MOST_READ && stored.len() < MOST_READ, 0);
        for owners::OwnerNews { id, claims } in stored {
            self.contents.stored_read = id;
            heard += claims.as_ref().map_or(0, Vec::len);
            self.note(claims.map(|claims| gateway.facts.add_owners(&claims)));
            // A gateway that joins reads them faster than its disk takes them.
            if heard > MOST_UNCOMMITTED {
                heard = 0;
                gateway.facts.committed().await;
            }
        }
        Ok(is_all)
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
            self.begin_afresh(id, link).await?;
        }
        // A stream that was made anew may have lower ids.
        for (last, read) in
            [(news, &mut self.contents.news_read), (stored, &mut self.contents.stored_read)]
        {
            if entries(last)?.first().is_none_or(|(last, _)| last < read) {
                *read = EntryId::default();
            }
        }
        self.contents.checked_at = Some(now);
        Ok(())
    }

    /// The store is new to this gateway.
    async fn begin_afresh(&mut self, id: &str, link: &mut Link) -> Result<(), StoreError> {
        let router = &self.gateway.router;
        let seed = id.split(' ').next().and_then(|seed| seed.parse().ok());
        router.adopt_seed(seed.ok_or(StoreError::Nonsense)?);
        let rates = link.run(redis::pipe().add_command(link.command("GET", "rates"))).await?;
        if let Some(rates) = rates.first().and_then(bytes) {
            self.note(cluster::decode(rates).map(|learned: Learned| learned.lend(router)));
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

    fn end_round(&mut self, link: &Link) {
        let gateways = self.gateway.with_board(|board, local| {
            board.member.end_round(local, &mut self.rng);
            board.member.gateway_count()
        });
        let was_shared = std::mem::replace(&mut self.status.shared, true);
        if !was_shared {
            self.status.reason = None;
            *self.gateway.store.link.lock() = Some(link.clone());
            self.gateway.note(
                EventKind::Store,
                Level::Info,
                "this gateway shares its state through the store",
            );
        }
        if !was_shared || self.gateway.now() - self.shown_at >= STATUS_EVERY {
            self.show();
        }
        if std::mem::replace(&mut self.remembered_gateways, gateways) != gateways {
            let (gateway, name) = (self.gateway.clone(), self.address.name.clone());
            tokio::spawn(async move { gateway.remember_gateways(&name, gateways).await });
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
        let silent;
        (self.status.gateways, silent) = self.gateway.with_board(|board, local| {
            (board.member.gateways(local.router), board.member.silent())
        });
        self.status.lost =
            silent.iter().filter(|(_, is_meant)| !is_meant).map(|it| it.0.clone()).collect();
        self.status.silent = silent.into_iter().map(|(name, _)| name).collect();
        *self.gateway.store.status.lock() = Some(self.status.clone());
        self.shown_at = self.gateway.now();
    }

    fn is_wanted(&self) -> bool {
        StoreAddress::of(&self.gateway.settings()).as_ref() == Some(&self.address)
    }
}

/// Clears what would keep every gateway out for good: a key of the wrong kind or with nonsense in
/// it, or what is least needed in a store that is too full to take more.
async fn make_usable(
    error: &StoreError,
    gateway: &Gateway,
    link: &mut Link,
) -> Result<(), StoreError> {
    let (text, mut commands) = (error.to_string(), redis::pipe());
    if matches!(error, StoreError::Nonsense)
        || text.contains("WRONGTYPE")
        || text.contains("last possible ID")
    {
        VOLATILE_KEYS.iter().for_each(|key| _ = commands.add_command(link.command("DEL", key)));
        link.run(&commands).await?;
    } else if text.contains("OOM") {
        commands.add_command(link.command("XTRIM", "news")).arg(("MAXLEN", 0));
        commands.add_command(link.command("XTRIM", "stored")).arg(("MAXLEN", MOST_READ));
        let trimmed = link.run(&commands).await?;
        // So little news cannot be what has filled it.
        if trimmed.iter().all(|it| matches!(it, Value::Int(entries) if *entries < MUCH_NEWS)) {
            owners::forget_oldest_responses(gateway, link).await?;
        }
    }
    Ok(())
}
