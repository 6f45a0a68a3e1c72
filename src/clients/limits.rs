//! A named client's limits on requests, tokens and concurrency.
//!
//! A [`Permit`] gives its place back when it is dropped, and all else leaves the count after a
//! minute, so no failure can lock a client out.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::api::{Allowance, Problem, Quota};
use crate::config::{ClientId, ClientSpec};
use crate::model::{Instant, Millis, Tokens, Window};

/// The weight of the newest request in a client's usual duration. A judgement.
const DURATION_STEP: f64 = 0.25;

/// Nothing is taken under its lock.
#[derive(Default)]
pub(crate) struct Limits(Mutex<HashMap<ClientId, Account>>);

#[derive(Default)]
struct Account {
    open: u64,
    /// Each is kept only while it has a limit.
    requests: Window,
    tokens: Window,
    usual_duration: Option<Millis>,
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

#[derive(Clone, Copy)]
struct Reserved {
    amount: u64,
    kept_under: Instant,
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
    ) -> Result<Permit, Problem> {
        let mut accounts = self.0.lock();
        let account = accounts.entry(client.id).or_default();
        let (most, most_open) = (client.requests_per_minute, client.max_concurrent);
        if most > 0 && account.requests.used(now) >= most {
            let wait = account.requests.time_until(most - 1, now);
            return Err(over(client, &format!("{most} requests a minute"), wait));
        }
        if most_open > 0 && account.open >= most_open {
            let wait = account.usual_duration.unwrap_or_default() / most_open as f64;
            return Err(over(client, &format!("{most_open} requests at once"), wait));
        }
        account.open += 1;
        Ok(Permit {
            limits: self.clone(),
            client: client.clone(),
            began: now,
            request: (most > 0).then(|| Reserved::in_window(&mut account.requests, 1, now)),
            tokens: None,
            is_open: AtomicBool::new(true),
        })
    }

    /// `None` for a client with no limit by the minute.
    pub(crate) fn allowance(&self, client: &ClientSpec, now: Instant) -> Option<Allowance> {
        if client.requests_per_minute == 0 && client.tokens_per_minute == 0 {
            return None;
        }
        let quota = |window: &Window, limit: u64| {
            let remaining = limit.saturating_sub(window.used(now));
            (limit > 0).then(|| Quota { limit, remaining, full_in: window.time_until(0, now) })
        };
        let accounts = self.0.lock();
        let account = accounts.get(&client.id)?;
        Some(Allowance {
            requests: quota(&account.requests, client.requests_per_minute),
            tokens: quota(&account.tokens, client.tokens_per_minute),
        })
    }

    /// The requests that run or wait, of each client that has any.
    pub(crate) fn open_requests(&self) -> HashMap<ClientId, u64> {
        let accounts = self.0.lock();
        accounts.iter().filter(|(_, it)| it.open > 0).map(|(&id, it)| (id, it.open)).collect()
    }

    pub(crate) fn forget_idle(&self, now: Instant) {
        self.0
            .lock()
            .retain(|_, it| it.open > 0 || it.requests.used(now) > 0 || it.tokens.used(now) > 0);
    }

    pub(crate) fn recent_use(&self, now: Instant) -> RecentUse {
        let accounts = self.0.lock();
        let of = |(id, it): (&ClientId, &Account)| {
            (id.0, [it.requests.amounts(now), it.tokens.amounts(now)])
        };
        RecentUse(accounts.iter().map(of).collect())
    }

    /// Call before any request.
    pub(crate) fn restore(&self, recent: RecentUse, now: Instant) {
        let mut accounts = self.0.lock();
        for (id, amounts) in recent.0 {
            let Account { requests, tokens, .. } = accounts.entry(ClientId(id)).or_default();
            for (window, amounts) in [requests, tokens].into_iter().zip(amounts) {
                amounts.into_iter().for_each(|(age, amount)| _ = window.add(amount, now - age));
            }
        }
    }
}

impl Permit {
    /// Sets aside the tokens that the request is expected to take. A request that is refused here
    /// does not count as one.
    pub(crate) fn reserve(
        &mut self,
        prompt: Tokens,
        output: Tokens,
        now: Instant,
    ) -> Result<(), Problem> {
        let most = self.client.tokens_per_minute;
        if most == 0 {
            return Ok(());
        }
        let mut accounts = self.limits.0.lock();
        let account = accounts.entry(self.client.id).or_default();
        let wanted = (prompt + output).whole().clamp(1, most);
        if prompt.whole() <= most && account.tokens.used(now) <= most - wanted {
            self.tokens = Some(Reserved::in_window(&mut account.tokens, wanted, now));
            return Ok(());
        }
        if let Some(Reserved { amount, kept_under }) = self.request.take() {
            account.requests.give_back(amount, kept_under);
        }
        let limit = format!("{most} tokens a minute");
        let mut problem = over(&self.client, &limit, account.tokens.time_until(most - wanted, now));
        if prompt.whole() > most {
            problem.message +=
                &format!(", which this prompt of about {} is over alone", prompt.whole());
            problem.is_hopeless = true;
        }
        Err(problem)
    }

    /// The engine has done its work. The place is freed before the client has the reply's end, on
    /// which it may send its next request at once.
    pub(crate) fn release(&self, now: Instant) {
        self.close(Some(now - self.began));
    }

    /// Call once, with the tokens that the request took.
    pub(crate) fn settle(&self, used: u64, now: Instant) {
        let Some(Reserved { amount, kept_under }) = self.tokens else { return };
        let mut accounts = self.limits.0.lock();
        let tokens = &mut accounts.entry(self.client.id).or_default().tokens;
        match used.checked_sub(amount) {
            Some(more) => _ = tokens.add(more, now),
            None => tokens.give_back(amount - used, kept_under),
        }
    }

    fn close(&self, took: Option<Millis>) {
        if self.is_open.swap(false, Relaxed)
            && let Some(account) = self.limits.0.lock().get_mut(&self.client.id)
        {
            account.open -= 1;
            if let Some(took) = took {
                let usual = account.usual_duration.get_or_insert(took);
                *usual += DURATION_STEP * (took - *usual);
            }
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.close(None);
    }
}

impl Reserved {
    fn in_window(window: &mut Window, amount: u64, now: Instant) -> Self {
        Self { amount, kept_under: window.add(amount, now) }
    }
}

fn over(client: &ClientSpec, limit: &str, wait: Millis) -> Problem {
    Problem::limited(format!("the client `{}` is limited to {limit}", client.name), wait)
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
                Err(problem) => {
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
            permit.reserve(Tokens(tokens), Tokens(100.0), now).map(|()| permit)
        };
        let first = ask(700.0, at(0.0)).unwrap();
        assert_eq!(ask(300.0, at(10.0)).err().unwrap().retry_after, Some(50));
        first.settle(500, at(11.0));
        ask(300.0, at(12.0)).unwrap().settle(2000, at(30.0));
        assert_eq!(ask(1.0, at(80.0)).err().unwrap().retry_after, Some(10));
        assert!(ask(1001.0, at(90.0)).err().unwrap().is_hopeless);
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
        assert_eq!(limits.admit(&client, at(20.0)).err().unwrap().retry_after, Some(10));
        drop((second, third));
        limits.forget_idle(at(20.0));
        assert!(limits.0.lock().is_empty());
    }

    #[test]
    fn a_successor_goes_on_with_the_same_minute() {
        let (limits, client) = limited(1, 0, 0);
        drop(limits.admit(&client, at(100.0)));
        let successor = Arc::<Limits>::default();
        successor.restore(limits.recent_use(at(120.0)), at(0.0));
        assert_eq!(successor.admit(&client, at(0.0)).err().unwrap().retry_after, Some(40));
    }
}
