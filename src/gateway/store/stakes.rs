//! Quotas in the store: a hash for each, with a field for each process's stake.

use std::collections::HashMap;

use redis::from_redis_value;

use super::Store;
use super::link::{Link, StoreError};
use crate::clients::{PurseId, Stake};
use crate::cluster::{decode, encode};
use crate::facts::Kept;

/// Longer than any period.
const KEPT_SECONDS: u64 = 40 * 86_400;

impl Store {
    /// Writes the offers, and then reads all stakes in each one's account. `kept` are those that the
    /// database has. `None` if there is no store, or it does not answer.
    pub(in crate::gateway) async fn trade_stakes(
        &self,
        offers: &[(PurseId, Stake)],
        kept: Option<&[Vec<Kept>]>,
    ) -> Option<Vec<Vec<Stake>>> {
        let mut link = self.link.lock().clone().filter(|_| !offers.is_empty())?;
        let found = trade(&mut link, offers).await.ok()?;
        // The store may have lost them, or been away when their process died.
        let mut repairs = redis::pipe();
        for (((account, _), found), kept) in offers.iter().zip(&found).zip(kept.unwrap_or_default())
        {
            for (stake, is_own) in kept {
                let command = match found.iter().find(|it| it.holder == stake.holder) {
                    None => "HSETNX",
                    Some(it) if *is_own && it.at_ms < stake.at_ms => "HSET",
                    Some(_) => continue,
                };
                repairs
                    .add_command(link.command(command, &key(account)))
                    .arg((stake.holder, encode(stake)));
                repairs.add_command(link.command("EXPIRE", &key(account))).arg(KEPT_SECONDS);
            }
        }
        if !repairs.is_empty() {
            link.run(&repairs).await.ok()?;
        }
        Some(found)
    }
}

async fn trade(
    link: &mut Link,
    offers: &[(PurseId, Stake)],
) -> Result<Vec<Vec<Stake>>, StoreError> {
    let mut commands = redis::pipe();
    for (account, stake) in offers {
        let key = key(account);
        if stake.claimed == 0 {
            commands.add_command(link.command("HDEL", &key)).arg(stake.holder).ignore();
        } else {
            commands
                .add_command(link.command("HSET", &key))
                .arg((stake.holder, encode(stake)))
                .ignore();
            commands.add_command(link.command("EXPIRE", &key)).arg(KEPT_SECONDS).ignore();
        }
        commands.add_command(link.command("HGETALL", &key));
    }
    let stakes = |answer| {
        let fields: HashMap<Vec<u8>, Vec<u8>> =
            from_redis_value(answer).map_err(|_| StoreError::Nonsense)?;
        Ok(fields.values().filter_map(|it| decode(it).ok()).collect())
    };
    let answers = Some(link.run(&commands).await?).filter(|it| it.len() == offers.len());
    answers.ok_or(StoreError::Nonsense)?.into_iter().map(stakes).collect()
}

fn key(PurseId { id, first_day }: &PurseId) -> String {
    format!("quota:{first_day}:{id:016x}")
}
