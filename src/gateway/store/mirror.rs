//! Copies usage and owners from the database to the store, and again whenever the store loses them.
//!
//! It may have millions of rows to write, so it has a connection of its own beside the rounds.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::link::{Link, StoreAddress, text};
use super::mirror_error::MirrorError;
use super::{owners, usage};
use crate::gateway::Gateway;
use crate::journal::{EventKind, Level};

const PASS_EVERY: Duration = Duration::from_millis(500);
/// Catching up on old rows holds up new ones for this long at a time.
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// Most passes look only at the days that change.
const DAYS_THAT_CHANGE: usize = 2;
const ALL_DAYS_EVERY: Duration = Duration::from_secs(3);
const TIDY_EVERY: Duration = Duration::from_secs(60);

struct Mirror<'a> {
    gateway: &'a Gateway,
    link: Link,
    all_days_at: Instant,
    tidy_at: Instant,
    /// Set if the store may evict any key.
    eviction: Option<String>,
}

pub(super) async fn run(gateway: &Gateway, address: &StoreAddress) {
    let mut mirror = None;
    loop {
        let mut pause = PASS_EVERY;
        // The rounds tell of a store that is away.
        if gateway.store.is_shared() {
            let warning = match pass(&mut mirror, gateway, address).await {
                Ok(is_done) => {
                    pause *= u32::from(is_done);
                    mirror.as_ref().and_then(|it| it.eviction.clone())
                }
                Err(MirrorError::Store(error)) => {
                    mirror = None;
                    // By then the rounds have found out if it is the whole store that has failed.
                    sleep(PASS_EVERY).await;
                    let warning = format!("the store does not take usage and owners: {error}");
                    gateway.store.is_shared().then_some(warning)
                }
                Err(_) => None,
            };
            let before = std::mem::replace(&mut *gateway.store.warning.lock(), warning.clone());
            if let Some(warning) = warning.filter(|new| before.as_ref() != Some(new)) {
                gateway.note(EventKind::Store, Level::Warn, &warning);
            }
        }
        sleep(pause).await;
    }
}

/// For a process that is about to exit.
pub(super) async fn last_pass(
    gateway: &Gateway,
    address: &StoreAddress,
) -> Result<(), MirrorError> {
    Mirror::open(gateway, address).await?.copy_latest().await
}

/// Returns whether the store has all.
async fn pass<'a>(
    mirror: &mut Option<Mirror<'a>>,
    gateway: &'a Gateway,
    address: &StoreAddress,
) -> Result<bool, MirrorError> {
    let mirror = match mirror {
        Some(mirror) => mirror,
        None => mirror.insert(Mirror::open(gateway, address).await?),
    };
    mirror.copy_latest().await?;
    if Instant::now() >= mirror.tidy_at {
        usage::tidy(&mut mirror.link).await?;
        mirror.eviction = eviction(&mut mirror.link).await;
        mirror.tidy_at = Instant::now() + TIDY_EVERY;
    }
    if Instant::now() >= mirror.all_days_at {
        let deadline = Instant::now() + LONGEST_TURN;
        if !usage::mirror(gateway, &mut mirror.link, usage::DAYS_KEPT, deadline).await? {
            return Ok(false);
        }
        mirror.all_days_at = Instant::now() + ALL_DAYS_EVERY;
    }
    Ok(true)
}

impl<'a> Mirror<'a> {
    async fn open(gateway: &'a Gateway, address: &StoreAddress) -> Result<Self, MirrorError> {
        let (link, now) = (Link::open(address).await?, Instant::now());
        Ok(Self { gateway, link, all_days_at: now, tidy_at: now, eviction: None })
    }

    async fn copy_latest(&mut self) -> Result<(), MirrorError> {
        let (Self { gateway, link, .. }, deadline) = (self, || Instant::now() + LONGEST_TURN);
        usage::mirror(gateway, link, DAYS_THAT_CHANGE, deadline()).await?;
        // With its name, as two gateways may have begun with copies of one database.
        let id: String = gateway.facts.note("id").await?.unwrap_or_default();
        owners::mirror(gateway, link, &format!("{id} {}", gateway.store.name()), deadline()).await
    }
}

/// A store that does not let dio ask is given the benefit of the doubt.
async fn eviction(link: &mut Link) -> Option<String> {
    let mut info = redis::cmd("INFO");
    info.arg("memory");
    let info = link.run_one(info).await.ok()?;
    let value = |name: &str| text(&info)?.lines().find_map(|line| line.strip_prefix(name));
    (value("maxmemory_policy:")?.starts_with("allkeys") && value("maxmemory:")? != "0").then(|| {
        "the store may evict usage and owners; set its maxmemory-policy to noeviction".into()
    })
}
