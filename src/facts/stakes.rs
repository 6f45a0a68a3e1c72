//! Each process's part of each quota.

use std::sync::Arc;

use rusqlite::{Connection, Result, Row, params};

use super::{Database, REQUEST_PATIENCE, Unavailable, no_answer};
use crate::clients::{Day, Purse, PurseId, Stake};
use crate::config::{Period, Unit};

/// A stake, and whether a process with this database holds it.
pub(crate) type Kept = (Stake, bool);

impl Database {
    /// Saves `heard` and the `offers`, and then reads all stakes in each offer's account. While the
    /// disk takes nothing it only reads.
    pub(crate) async fn trade_stakes(
        &self,
        offers: Vec<(Arc<Purse>, Stake)>,
        heard: Vec<(PurseId, Stake)>,
    ) -> Result<Vec<Vec<Kept>>, Unavailable> {
        if self.is_stalled() {
            return Err(no_answer());
        }
        let read = self.ask(REQUEST_PATIENCE, move |writer| {
            if offers.iter().any(|(purse, _)| purse.used().is_none()) {
                let _ = writer.commit();
            }
            let _ = writer.write(|transaction, _| {
                heard
                    .iter()
                    .try_for_each(|(account, stake)| save(transaction, *account, stake, false))?;
                offers.iter().try_for_each(|(purse, stake)| {
                    if purse.used().is_none() {
                        cover_usage(transaction, purse, stake)?;
                    }
                    save(transaction, purse.account, stake, true)
                })
            });
            writer.read(|view| {
                let all =
                    offers.iter().map(|(purse, _)| of_account(view.connection, purse.account));
                view.is_whole.then(|| all.collect()).transpose()
            })
        });
        read.await?.ok_or_else(|| Unavailable("its file cannot be opened".into()))
    }
}

fn save(connection: &Connection, account: PurseId, stake: &Stake, is_own: bool) -> Result<()> {
    let Stake { holder, owed, claimed, at_ms } = *stake;
    let [owed, claimed] = [owed, claimed].map(|it| i64::try_from(it).unwrap_or(i64::MAX));
    let place = params![
        account.first_day,
        account.id as i64,
        holder as i64,
        owed,
        claimed,
        at_ms as i64,
        is_own
    ];
    // A purse that has only been looked at leaves no row.
    let sql = match claimed {
        0 => {
            "UPDATE stakes SET owed = ?4, claimed = ?5, at_ms = ?6, is_own = max(is_own, ?7) WHERE first_day = ?1 AND account = ?2 AND holder = ?3 AND at_ms < ?6"
        }
        _ => {
            &format!("INSERT INTO stakes VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO {ON_CONFLICT}")
        }
    };
    connection.prepare_cached(sql)?.execute(place).map(drop)
}

pub(super) const ON_CONFLICT: &str = "UPDATE SET owed = excluded.owed, claimed = excluded.claimed, \
    at_ms = excluded.at_ms WHERE excluded.at_ms > at_ms";

fn of_account(connection: &Connection, account: PurseId) -> Result<Vec<Kept>> {
    let mut select =
        connection.prepare_cached("SELECT * FROM stakes WHERE first_day = ? AND account = ?")?;
    let kept = |row: &Row<'_>| {
        let number = |at| row.get::<_, i64>(at).map(|it| it as u64);
        Ok((
            Stake { holder: number(2)?, owed: number(3)?, claimed: number(4)?, at_ms: number(5)? },
            row.get(6)?,
        ))
    };
    select.query_map(params![account.first_day, account.id as i64], kept)?.collect()
}

/// What was used here before there was a quota gets a stake of its own.
fn cover_usage(connection: &Connection, purse: &Purse, offer: &Stake) -> Result<()> {
    let Some((client, user)) = &purse.covers else { return Ok(()) };
    let (quota, first_day) = (purse.quota(), purse.account.first_day);
    let amount =
        if quota.unit == Unit::Tokens { "prompt_tokens + output_tokens" } else { "cost_nanos" };
    let (table, last_day) = match (quota.per, user) {
        (Period::Month, _) => ("usage_months", first_day),
        (_, None) => ("usage_days", purse.until.before()),
        (_, Some(_)) => ("usage", purse.until.before()),
    };
    let of_user = if user.is_some() { "user = ?3" } else { "?3 IS NULL" };
    let select =
        format!("SELECT total({amount}) FROM {table} WHERE day = ?1 AND client = ?2 AND {of_user}");
    let (mut select, mut used) = (connection.prepare_cached(&select)?, 0.0);
    for day in last_day.and_earlier().take_while(|&day| day >= first_day) {
        used += select.query_one(params![day, client, user], |row| row.get::<_, f64>(0))?;
    }
    let own = of_account(connection, purse.account)?.into_iter().filter(|(_, is_own)| *is_own);
    let owed =
        (used as u64).saturating_sub(own.map(|(it, _)| it.owed).fold(0, u64::saturating_add));
    let earlier = Stake { holder: fastrand::u64(..), owed, claimed: owed, at_ms: offer.at_ms };
    save(connection, purse.account, &earlier, true)
}

pub(super) fn forget_old(connection: &Connection, today: Day) -> Result<()> {
    let last_month = today.period(Period::Month).0.before().period(Period::Month).0;
    connection.execute("DELETE FROM stakes WHERE first_day < ?", [last_month]).map(drop)
}
