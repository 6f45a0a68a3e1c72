//! A named client's limits on requests, tokens and concurrency.
//!
//! A [`Permit`] gives its place back when it is dropped, and all else leaves the count after a
//! minute, so no failure can lock a client out.

mod account;
mod sharing;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::account::{Account, Reserved, Verdict};
pub(crate) use self::sharing::ClientUse;
use self::sharing::Company;
use crate::api::{Allowance, Problem};
use crate::config::{ClientId, ClientSpec};
use crate::model::{Instant, Millis, Tokens};

/// A client may have its reply a moment before the tokens that were set aside for it are given back,
/// here or at another gateway.
const UNTIL_SETTLED: Millis = Millis(150.0);

/// Nothing is taken under its lock.
#[derive(Default)]
pub(crate) struct Limits(Mutex<Books>);

#[derive(Default)]
struct Books {
    accounts: HashMap<ClientId, Account>,
    company: Company,
}

/// One request that its client's limits have let in.
pub(crate) struct Permit {
    limits: Arc<Limits>,
    client: Arc<ClientSpec>,
    began: Instant,
    request: Option<Reserved>,
    tokens: Option<Reserved>,
    is_open: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct Limited {
    pub(crate) problem: Problem,
    /// For this long it is worth asking again, as news from other gateways may change the answer.
    pub(crate) patience: Millis,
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
        let Books { accounts, company } = &mut *self.0.lock();
        let account = accounts.entry(client.id).or_default();
        let (most, most_open) = (client.requests_per_minute, client.max_concurrent);
        over(client, most, "requests a minute", account.requests.judge(1, most, company, now))?;
        over(
            client,
            most_open,
            "requests at once",
            account.judge_opening(most_open, company, now),
        )?;
        account.open(company);
        company.note_change(client);
        Ok(Permit {
            limits: self.clone(),
            client: client.clone(),
            began: now,
            request: (most > 0).then(|| account.requests.add(1, company, now)),
            tokens: None,
            is_open: AtomicBool::new(true),
        })
    }

    /// `None` for a client with no limit by the minute.
    pub(crate) fn allowance(&self, client: &ClientSpec, now: Instant) -> Option<Allowance> {
        if client.requests_per_minute == 0 && client.tokens_per_minute == 0 {
            return None;
        }
        let books = self.0.lock();
        let account = books.accounts.get(&client.id)?;
        Some(Allowance {
            requests: account.requests.quota(client.requests_per_minute, now),
            tokens: account.tokens.quota(client.tokens_per_minute, now),
        })
    }

    /// The requests that run or wait here, of each client that has any.
    pub(crate) fn open_requests(&self) -> HashMap<ClientId, u64> {
        let accounts = &self.0.lock().accounts;
        accounts.iter().filter(|(_, it)| it.open > 0).map(|(&id, it)| (id, it.open)).collect()
    }

    /// Forgets the clients that are gone.
    pub(crate) fn retain(&self, exists: impl Fn(ClientId) -> bool) {
        self.0.lock().accounts.retain(|&id, account| account.open > 0 || exists(id));
    }

    pub(crate) fn recent_use(&self, now: Instant) -> RecentUse {
        let of = |(id, it): (&ClientId, &Account)| {
            (id.0, [&it.requests, &it.tokens].map(|it| it.own.amounts(now)))
        };
        RecentUse(self.0.lock().accounts.iter().map(of).collect())
    }

    /// Call before any request.
    pub(crate) fn restore(&self, recent: RecentUse, now: Instant) {
        let accounts = &mut self.0.lock().accounts;
        for (id, amounts) in recent.0 {
            let Account { requests, tokens, .. } = accounts.entry(ClientId(id)).or_default();
            for (meter, amounts) in [requests, tokens].into_iter().zip(amounts) {
                amounts.into_iter().for_each(|(age, amount)| _ = meter.own.add(amount, now - age));
            }
        }
    }
}

impl Permit {
    /// Lets the request in if its usual size fits, and sets aside its largest, up to the limit.
    pub(crate) fn reserve(
        &mut self,
        prompt: Tokens,
        [usual, longest]: [Tokens; 2],
        now: Instant,
    ) -> Result<(), Limited> {
        let (client, most) = (&self.client, self.client.tokens_per_minute);
        if most == 0 {
            return Ok(());
        }
        if prompt.whole() > most {
            let limit = format!(
                "tokens a minute, which this prompt of about {} is over alone",
                prompt.whole()
            );
            let problem =
                Problem { is_hopeless: true, ..refusal(client, most, &limit, Millis::FOREVER) };
            return Err(Limited { problem, patience: Millis::ZERO });
        }
        let Books { accounts, company } = &mut *self.limits.0.lock();
        let tokens = &mut accounts.entry(client.id).or_default().tokens;
        let [usual, largest] =
            [usual, longest].map(|output| (prompt + output).whole().clamp(1, most));
        over(client, most, "tokens a minute", tokens.judge(usual, most, company, now))
            .map_err(|it| Limited { patience: it.patience.max(UNTIL_SETTLED), ..it })?;
        self.tokens = Some(tokens.add(largest, company, now));
        company.note_change(client);
        Ok(())
    }

    /// A request that is refused for its tokens does not count as one.
    pub(crate) fn withdraw(mut self) {
        if let Some(reserved) = self.request.take() {
            self.change(|account, _| account.requests.give_back(reserved.amount, reserved));
        }
    }

    /// The engine has done its work. The place is freed before the client has the reply's end, on
    /// which it may send its next request at once.
    pub(crate) fn release(&self, now: Instant) {
        self.close(Some(now - self.began));
    }

    /// Call once, with the tokens that the request took.
    pub(crate) fn settle(&self, used: u64, now: Instant) {
        let Some(reserved) = self.tokens else { return };
        self.change(|account, company| match used.checked_sub(reserved.amount) {
            Some(more) => _ = account.tokens.add(more, company, now),
            None => account.tokens.give_back(reserved.amount - used, reserved),
        });
    }

    fn close(&self, took: Option<Millis>) {
        if self.is_open.swap(false, Relaxed) {
            self.change(|account, _| account.close(took));
        }
    }

    fn change(&self, change: impl FnOnce(&mut Account, &Company)) {
        let Books { accounts, company } = &mut *self.limits.0.lock();
        change(accounts.entry(self.client.id).or_default(), company);
        company.note_change(&self.client);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.close(None);
    }
}

fn over(client: &ClientSpec, most: u64, of: &str, verdict: Verdict) -> Result<(), Limited> {
    let Verdict::Over { wait, patience } = verdict else { return Ok(()) };
    Err(Limited { problem: refusal(client, most, of, wait), patience })
}

fn refusal(client: &ClientSpec, most: u64, of: &str, wait: Millis) -> Problem {
    Problem::limited(format!("the client `{}` is limited to {most} {of}", client.name), wait)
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
    fn tokens_are_reserved_by_estimate_and_settled_by_use() {
        let (limits, client) = limited(10, 1000, 0);
        let ask = |tokens: f64, now| {
            let mut permit = limits.admit(&client, now).unwrap();
            match permit.reserve(Tokens(tokens), [Tokens(100.0); 2], now) {
                Ok(()) => Ok(permit),
                Err(limited) => {
                    permit.withdraw();
                    Err(limited)
                }
            }
        };
        let first = ask(700.0, at(0.0)).unwrap();
        assert_eq!(ask(300.0, at(10.0)).err().unwrap().problem.retry_after, Some(50));
        first.settle(500, at(11.0));
        ask(300.0, at(12.0)).unwrap().settle(2000, at(30.0));
        assert_eq!(ask(1.0, at(80.0)).err().unwrap().problem.retry_after, Some(10));
        assert!(ask(1001.0, at(90.0)).err().unwrap().problem.is_hopeless);
        assert!(ask(1000.0, at(90.0)).is_ok());
        assert_eq!(limits.allowance(&client, at(90.0)).unwrap().requests.unwrap().remaining, 9);
    }

    #[test]
    fn a_place_is_given_back_once_however_its_request_ends() {
        let (limits, client) = limited(0, 0, 2);
        let (first, second) = (limits.admit(&client, at(0.0)), limits.admit(&client, at(0.0)));
        assert!(limits.admit(&client, at(0.0)).is_err());
        first.as_ref().unwrap().release(at(20.0));
        drop(first);
        let third = limits.admit(&client, at(20.0)).unwrap();
        assert_eq!(limits.admit(&client, at(20.0)).err().unwrap().problem.retry_after, Some(10));
        drop((second, third));
        limits.retain(|_| false);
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
