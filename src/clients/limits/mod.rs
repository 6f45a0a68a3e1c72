//! A named client's limits on requests, tokens and concurrency.
//!
//! A [`Permit`] gives its place back when it is dropped, and all else leaves the count after a
//! minute, so no failure can lock a client out.

mod account;
mod peers;
mod sharing;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::account::{Account, LimitVerdict};
use self::peers::LimitPeers;
pub(crate) use self::sharing::ClientUse;
use self::tokens::Drawn;
use crate::api::{Allowance, Problem};
use crate::config::{ClientId, ClientSpec};
use crate::model::{Instant, Millis, Window};
use crate::waiters::Waiters;

const REQUESTS: &str = "requests a minute";
const TOKENS: &str = "tokens a minute";
const AT_ONCE: &str = "requests at once";

/// Only its waiters' locks are taken under its own.
#[derive(Default)]
pub(crate) struct Limits(Mutex<LimitBooks>);

#[derive(Default)]
struct LimitBooks {
    accounts: HashMap<ClientId, Account>,
    peers: LimitPeers,
    /// Of the clients that have had a request wait lately.
    waiting: HashMap<ClientId, Arc<Waiters>>,
}

/// One request that its client's limits have let in.
pub(crate) struct Permit {
    limits: Arc<Limits>,
    client: Arc<ClientSpec>,
    began: Instant,
    /// Where it is among the requests of the last minute.
    counted_at: Option<Instant>,
    drawn: Drawn,
    is_open: bool,
}

pub(crate) struct Limited {
    pub(crate) problem: Problem,
    pub(crate) line: LimitLine,
    /// For this long it is worth asking again whenever its line's waiters are woken.
    pub(crate) patience: Millis,
    /// By then enough has left the minute, which wakes nobody.
    pub(crate) fits_in: Millis,
}

/// Where a request that is turned down may wait.
pub(crate) enum LimitLine {
    OfClient(ClientId),
    OfPurse(Arc<Waiters>),
}

impl std::fmt::Debug for Limited {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.problem.fmt(f)
    }
}

/// A limit of which most is used.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct NearLimit {
    pub(crate) who: String,
    pub(crate) limit: String,
    /// 1 when it is reached.
    pub(crate) part: f64,
    pub(crate) returns_at: Option<String>,
}

impl NearLimit {
    pub(crate) const FROM: f64 = 0.8;
}

/// What clients have used in the last minute, for the process that takes over.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct RecentUse(Vec<(u64, [Amounts; 2])>);

/// Of requests or of tokens, each with its age.
type Amounts = Vec<(Millis, u64)>;

impl Limits {
    /// Counts a request, before its body is read.
    pub(crate) fn admit(
        self: &Arc<Self>,
        client: &Arc<ClientSpec>,
        now: Instant,
    ) -> Result<Permit, Limited> {
        let LimitBooks { accounts, peers, .. } = &mut *self.0.lock();
        let account = accounts.entry(client.id).or_default();
        let (most, most_open) = (client.requests_per_minute, client.max_concurrent);
        if account.client.as_ref().is_none_or(|known| !Arc::ptr_eq(known, client)) {
            account.client = Some(client.clone());
        }
        over(client, most, REQUESTS, account.requests.judge(1, most, peers, now))?;
        over(client, most_open, AT_ONCE, account.judge_opening(most_open, peers, now))?;
        account.open(peers);
        peers.note_change(client);
        Ok(Permit {
            limits: self.clone(),
            client: client.clone(),
            began: now,
            counted_at: (most > 0).then(|| account.requests.add(1, peers, now)),
            drawn: Drawn::default(),
            is_open: true,
        })
    }

    /// They are woken when the client gets tokens or a place back, and by news from other gateways.
    pub(crate) fn waiters(&self, line: LimitLine) -> Arc<Waiters> {
        let client = match line {
            LimitLine::OfClient(client) => client,
            LimitLine::OfPurse(waiters) => return waiters,
        };
        let waiting = &mut self.0.lock().waiting;
        waiting.retain(|_, waiters| Arc::strong_count(waiters) > 1);
        waiting.entry(client).or_default().clone()
    }

    /// `None` for a client with no limit by the minute.
    pub(crate) fn allowance(&self, client: &ClientSpec, now: Instant) -> Option<Allowance> {
        if client.requests_per_minute == 0 && client.tokens_per_minute == 0 {
            return None;
        }
        let books = self.0.lock();
        let account = books.accounts.get(&client.id)?;
        Some(Allowance {
            requests: account.requests.headroom(client.requests_per_minute, now),
            tokens: account.tokens.headroom(client.tokens_per_minute, now),
        })
    }

    /// Work that went on in the background has turned out to be this much more than was counted.
    pub(crate) fn add_late(&self, client: &ClientSpec, tokens: u64, now: Instant) {
        if client.tokens_per_minute > 0 {
            let LimitBooks { accounts, peers, .. } = &mut *self.0.lock();
            let account = accounts.entry(client.id).or_default();
            account.tokens.add(tokens, peers, now);
            account.note_debt(client.tokens_per_minute, now);
            peers.note_change(client);
        }
    }

    /// The requests that run or wait here, of each client that has any.
    pub(crate) fn open_requests(&self) -> HashMap<ClientId, u64> {
        let accounts = &self.0.lock().accounts;
        accounts.iter().filter(|(_, it)| it.open > 0).map(|(&id, it)| (id, it.open)).collect()
    }

    pub(crate) fn near(&self, now: Instant) -> Vec<NearLimit> {
        let mut near = Vec::new();
        for account in self.0.lock().accounts.values() {
            let Some(client) = &account.client else { continue };
            for (used, most, of) in [
                (account.requests.used(now), client.requests_per_minute, REQUESTS),
                (
                    account.tokens.used(now).saturating_add(account.tokens.set_aside),
                    client.tokens_per_minute,
                    TOKENS,
                ),
                (account.open, client.max_concurrent, AT_ONCE),
            ] {
                let part = if of == TOKENS && now < account.in_debt_until {
                    1.0
                } else {
                    used as f64 / most as f64
                };
                if most > 0 && part >= NearLimit::FROM {
                    near.push(NearLimit {
                        who: client.title(),
                        limit: format!("{most} {of}"),
                        part,
                        returns_at: None,
                    });
                }
            }
        }
        near
    }

    /// Forgets the people, and the clients that are gone, once nothing of theirs counts.
    pub(crate) fn retain(&self, exists: impl Fn(ClientId) -> bool, now: Instant) {
        self.0.lock().accounts.retain(|&id, account| exists(id) || !account.is_idle(now));
    }

    pub(crate) fn recent_use(&self, now: Instant) -> RecentUse {
        let of = |(id, it): (&ClientId, &Account)| {
            (id.0, [&it.requests, &it.tokens].map(|it| it.amounts(now)))
        };
        RecentUse(self.0.lock().accounts.iter().map(of).collect())
    }

    /// Call before any request. It covers what has been heard from the old process so far.
    pub(crate) fn restore(&self, recent: RecentUse, now: Instant) {
        let accounts = &mut self.0.lock().accounts;
        for (id, amounts) in recent.0 {
            let Account { requests, tokens, .. } = accounts.entry(ClientId(id)).or_default();
            for (rate, amounts) in [requests, tokens].into_iter().zip(amounts) {
                rate.elsewhere = Window::default();
                amounts.into_iter().for_each(|(age, amount)| _ = rate.own.add(amount, now - age));
            }
        }
    }
}

impl Permit {
    /// A request that is refused for its tokens does not count as one.
    pub(crate) fn withdraw(mut self) {
        if let Some(counted_at) = self.counted_at.take() {
            self.change(|account, _| account.requests.give_back(1, counted_at));
        }
    }

    pub(super) fn release(&mut self, now: Instant) {
        self.close(Some(now - self.began));
    }

    fn close(&mut self, took: Option<Millis>) {
        if std::mem::take(&mut self.is_open) {
            self.change(|account, _| account.close(took));
        }
    }

    fn change(&self, change: impl FnOnce(&mut Account, &LimitPeers)) {
        let LimitBooks { accounts, peers, waiting } = &mut *self.limits.0.lock();
        let account = accounts.entry(self.client.id).or_default();
        let set_aside = account.tokens.set_aside;
        change(account, peers);
        peers.note_change(&self.client);
        if account.tokens.set_aside < set_aside || self.client.max_concurrent > 0 {
            waiting.get(&self.client.id).inspect(|waiters| waiters.wake());
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.close(None);
        self.return_set_aside();
    }
}

fn over(client: &ClientSpec, most: u64, of: &str, verdict: LimitVerdict) -> Result<(), Limited> {
    let LimitVerdict::Over { wait, patience } = verdict else { return Ok(()) };
    Err(Limited { patience, ..refusal(client, most, of, wait) })
}

fn refusal(client: &ClientSpec, most: u64, of: &str, wait: Millis) -> Limited {
    let message = format!("{} is limited to {most} {of}", client.title());
    let problem = Problem::limited(message, wait);
    Limited {
        problem,
        line: LimitLine::OfClient(client.id),
        patience: Millis::ZERO,
        fits_in: Millis::FOREVER,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: f64) -> Instant {
        Instant::START + Millis::seconds(seconds)
    }

    fn limited(requests: u64, tokens: u64, at_once: u64) -> (Arc<Limits>, Arc<ClientSpec>) {
        let mut client = ClientSpec::new("a");
        (client.requests_per_minute, client.tokens_per_minute) = (requests, tokens);
        client.max_concurrent = at_once;
        (Arc::default(), Arc::new(client))
    }

    #[test]
    fn a_flood_gets_its_allowance_each_minute_and_is_told_when_to_return() {
        let (limits, client) = limited(60, 0, 0);
        let mut admitted = [0; 3];
        for step in 0..9000 {
            let now = f64::from(step) / 50.0;
            match limits.admit(&client, at(now)) {
                Ok(_) => admitted[now as usize / 60] += 1,
                Err(Limited { problem, .. }) => {
                    assert_eq!((problem.status, problem.retry_after > Some(0)), (429, true))
                }
            }
        }
        assert_eq!(admitted, [60; 3]);
    }

    #[test]
    fn a_place_is_given_back_once_however_its_request_ends() {
        let (limits, client) = limited(0, 0, 2);
        let (mut first, second) = (limits.admit(&client, at(0.0)), limits.admit(&client, at(0.0)));
        assert!(limits.admit(&client, at(0.0)).is_err());
        first.as_mut().unwrap().release(at(20.0));
        drop(first);
        let third = limits.admit(&client, at(20.0)).unwrap();
        assert_eq!(limits.admit(&client, at(20.0)).err().unwrap().problem.retry_after, Some(10));
        drop((second, third));
        limits.retain(|_| false, at(100.0));
        assert!(limits.0.lock().accounts.is_empty());
    }

    #[test]
    fn a_successor_goes_on_with_the_same_minute() {
        let (limits, client) = limited(1, 0, 0);
        drop(limits.admit(&client, at(100.0)));
        let successor = Arc::<Limits>::default();
        successor.restore(limits.recent_use(at(120.0)), at(0.0));
        assert_eq!(successor.admit(&client, at(0.0)).err().unwrap().problem.retry_after, Some(40));
    }
}
