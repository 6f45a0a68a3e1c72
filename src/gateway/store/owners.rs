//! Owners in the store.
//!
//! A stream tells the running gateways of each new one. A hash has them all, for a gateway that was
//! not there to hear, and each gateway fills it from its database. How far one has come stands in
//! the same hash, so that is lost or rolled back with them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use redis::streams::StreamRangeReply;
use redis::{Cmd, FromRedisValue, Value};
use serde::{Deserialize, Serialize};

use super::link::{EntryId, Link, StoreError, bytes, entries};
use super::mirror_error::MirrorError;
use crate::clients::{Claim, ObjectKey, Ownership};
use crate::cluster::{Unreadable, decode, encode};
use crate::config::ClientId;
use crate::facts::{OwnerCursor, most_owned};
use crate::gateway::{Gateway, OldClaim};

const ALL: &str = "owners";
const WRITTEN_AT_ONCE: u32 = 1000;
const FORGOTTEN_WHEN_FULL: i64 = 500;
/// A request waits this long for the store's answer, and asks for this many pairs of id and backend.
const LOOK_UP_PATIENCE: Duration = Duration::from_millis(500);
const MOST_LOOKED_UP: usize = 20_000;

/// A claim as gateways share it. Many are kept, so the names are short.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct SharedClaim {
    #[serde(rename = "k")]
    key: u64,
    #[serde(rename = "b")]
    backend: u64,
    #[serde(rename = "o")]
    owner: u64,
    #[serde(rename = "r")]
    is_response: bool,
    #[serde(rename = "f")]
    is_fresh: bool,
    #[serde(rename = "t")]
    made_ms: u64,
}

/// How gateways name the backends that this one has.
struct BackendNames(Vec<BackendName>);

struct BackendName {
    holder: u64,
    shared: u64,
    address_hash: u64,
}

impl BackendNames {
    fn of(gateway: &Gateway) -> Self {
        let backends = gateway.router.backends();
        let names = backends.iter().map(|it| BackendName {
            holder: it.holder(),
            shared: it.key(),
            address_hash: it.address_hash,
        });
        Self(names.collect())
    }

    fn of_holder(&self, holder: u64) -> Option<&BackendName> {
        self.0.iter().find(|name| name.holder == holder)
    }

    fn share(&self, &Claim { ownership, made_ms }: &Claim) -> SharedClaim {
        let Ownership { key, holder, owner, is_response, is_fresh } = ownership;
        let backend = self.of_holder(holder).map_or(holder, |name| name.shared);
        SharedClaim { key: key.0, backend, owner: owner.0, is_response, is_fresh, made_ms }
    }

    fn read(&self, shared: SharedClaim) -> Claim {
        let SharedClaim { key, backend, owner, is_response, is_fresh, made_ms } = shared;
        let holder =
            self.0.iter().find(|name| name.shared == backend).map_or(backend, |it| it.holder);
        let (key, owner) = (ObjectKey(key), ClientId(owner));
        Claim { ownership: Ownership { key, holder, owner, is_response, is_fresh }, made_ms }
    }
}

/// Adds the fields of a stream entry. The first is all that dio 0.6.0 reads or writes.
pub(super) fn add_news(gateway: &Gateway, claims: &[Claim], entry: &mut Cmd) {
    let names = BackendNames::of(gateway);
    let old = |Claim { ownership: it, .. }: &Claim| -> OldClaim {
        [
            it.key.0,
            names.of_holder(it.holder).map_or(it.holder, |name| name.address_hash),
            it.owner.0,
        ]
    };
    entry.arg("b").arg(encode(&Vec::from_iter(claims.iter().map(old))));
    entry.arg("c").arg(encode(&Vec::from_iter(claims.iter().map(|claim| names.share(claim)))));
}

/// The entries of the stream, each with its claims.
pub(super) fn read_news(gateway: &Gateway, answer: &Value) -> Result<Vec<OwnerNews>, StoreError> {
    let ids = entries(answer)?.into_iter().map(|(id, _)| id);
    let reply = StreamRangeReply::from_redis_value_ref(answer).map_err(|_| StoreError::Nonsense)?;
    if reply.ids.is_empty() {
        return Ok(Vec::new());
    }
    let names = BackendNames::of(gateway);
    let news = ids.zip(&reply.ids).map(|(id, entry)| {
        let value = |field| entry.map.get(field).and_then(bytes);
        let claims = match value("c") {
            Some(new) => {
                decode(new).map(|all: Vec<_>| all.into_iter().map(|it| names.read(it)).collect())
            }
            None => decode(value("b").unwrap_or_default()).map(|all: Vec<_>| {
                all.into_iter().map(|it| gateway.read_old_claim(it, id.0)).collect()
            }),
        };
        OwnerNews { id, claims }
    });
    Ok(news.collect())
}

pub(super) struct OwnerNews {
    pub(super) id: EntryId,
    pub(super) claims: Result<Vec<Claim>, Unreadable>,
}

impl Gateway {
    /// Adds to the database what the store knows of these. Returns whether that was anything.
    pub(in crate::gateway) async fn fetch_owners(&self, keys: &[ObjectKey]) -> bool {
        let Some(mut link) = self.store.link.lock().clone() else { return false };
        let (names, mut get) = (BackendNames::of(self), link.command("HMGET", ALL));
        let fields =
            keys.iter().flat_map(|key| names.0.iter().map(|name| field(key.0, name.shared)));
        fields.take(MOST_LOOKED_UP).for_each(|field| _ = get.arg(&field));
        let Ok(Ok(found)) = tokio::time::timeout(LOOK_UP_PATIENCE, link.run_one(get)).await else {
            return false;
        };
        let found = found.as_sequence().unwrap_or_default().iter().filter_map(shared);
        let claims = Vec::from_iter(found.map(|it| names.read(it)));
        self.facts.add_owners(&claims);
        !claims.is_empty()
    }
}

/// Writes the owners that the store lacks, until `deadline`. `name` is this gateway's own.
pub(super) async fn mirror(
    gateway: &Gateway,
    link: &mut Link,
    name: &str,
    deadline: Instant,
) -> Result<(), MirrorError> {
    let cursor_field = format!("cursor {name}");
    loop {
        let mut get = link.command("HGET", ALL);
        get.arg(&cursor_field);
        let cursor = link.run_one(get).await?;
        let after: OwnerCursor = bytes(&cursor).and_then(|it| decode(it).ok()).unwrap_or_default();
        let (claims, end) = gateway.facts.owners_after(after, WRITTEN_AT_ONCE).await?;
        if claims.is_empty() {
            return Ok(());
        }
        let names = BackendNames::of(gateway);
        let mut get = link.command("HMGET", ALL);
        claims
            .iter()
            .map(|it| names.share(it))
            .for_each(|it| _ = get.arg(field(it.key, it.backend)));
        get.arg(&cursor_field);
        let found = link.run_one(get).await?.into_sequence().map_err(|_| StoreError::Nonsense)?;
        if found.last() == Some(&cursor) {
            let mut set = link.command("HSET", ALL);
            set.arg(&cursor_field).arg(encode(&end));
            let known = found.iter().map(|it| shared(it).map(|it| names.read(it)));
            write(link, set, &names, claims.into_iter().zip(known).collect()).await?;
        }
        if Instant::now() >= deadline {
            return Ok(());
        }
    }
}

/// Each claim comes with the one that the store has in its place.
async fn write(
    link: &mut Link,
    mut set: Cmd,
    names: &BackendNames,
    claims: Vec<(Claim, Option<Claim>)>,
) -> Result<(), StoreError> {
    let (mut commands, mut lists) = (redis::pipe(), HashMap::new());
    for (claim, known) in
        claims.iter().filter(|(new, old)| old.is_none_or(|old| new.replaces(&old)))
    {
        let shared = names.share(claim);
        let field = field(shared.key, shared.backend);
        set.arg(&field).arg(encode(&shared));
        if let Some(known) = known {
            commands.add_command(link.command("ZREM", &list_of(known))).arg(&field).ignore();
        }
        commands
            .add_command(link.command("ZADD", &list_of(claim)))
            .arg(claim.made_ms)
            .arg(&field)
            .ignore();
        lists.insert(list_of(claim), most_owned(claim.ownership.is_response, false));
    }
    commands.add_command(set).ignore();
    link.run(&commands).await?;
    forget(link, lists.into_iter().map(|(list, most)| (list, -1 - i64::from(most))).collect()).await
}

/// For a store that is full. Every gateway that has heard of them still has them in its database.
pub(super) async fn forget_oldest_responses(
    gateway: &Gateway,
    link: &mut Link,
) -> Result<(), StoreError> {
    let clients = gateway.facts.owners_of_most_responses().await.unwrap_or_default().into_iter();
    forget(link, clients.map(|client| (list(client, true), FORGOTTEN_WHEN_FULL - 1)).collect())
        .await
}

/// Removes the things of each list up to a rank, which counts from the newest if it is negative.
async fn forget(link: &mut Link, last_ranks: HashMap<String, i64>) -> Result<(), StoreError> {
    let (mut find, mut remove) = (redis::pipe(), redis::pipe());
    for (list, last) in &last_ranks {
        find.add_command(link.command("ZRANGE", list)).arg(0).arg(last);
    }
    let found = if find.is_empty() { Vec::new() } else { link.run(&find).await? };
    for (list, oldest) in last_ranks.keys().zip(&found) {
        let oldest =
            Vec::from_iter(oldest.as_sequence().unwrap_or_default().iter().filter_map(bytes));
        if !oldest.is_empty() {
            remove.add_command(link.command("HDEL", ALL)).arg(&oldest);
            remove.add_command(link.command("ZREM", list)).arg(&oldest);
        }
    }
    if !remove.is_empty() {
        link.run(&remove).await?;
    }
    Ok(())
}

/// The sorted set of one client's things of one kind, by age.
fn list(owner: ClientId, is_response: bool) -> String {
    format!("owned:{:016x}:{}", owner.0, if is_response { "responses" } else { "others" })
}

fn list_of(Claim { ownership, .. }: &Claim) -> String {
    list(ownership.owner, ownership.is_response)
}

fn field(key: u64, backend: u64) -> Vec<u8> {
    [key.to_be_bytes(), backend.to_be_bytes()].concat()
}

fn shared(value: &Value) -> Option<SharedClaim> {
    decode(bytes(value)?).ok()
}
