//! Quotas in tokens or money, for a day, a week or a month.
//!
//! Requests take from a [`Purse`] in memory. The shell saves and reads its stakes, as `books` tells.
//!
//! A request sets aside twice its estimated prompt, and its output limit or else a long reply. A
//! quota counts from when it was set, and a person has one in each client that they use. A
//! backend's count starts again when its address or its `models` change.

mod books;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub(crate) use self::books::Stake;
use self::books::{QuotaBooks, QuotaVerdict};
use super::{Day, Limited, NearLimit};
use crate::api::Problem;
use crate::config::{BackendSpec, ClientId, ClientSpec, Quota, TokenPrice, Unit};
use crate::model::{Bill, Instant, Millis};
use crate::waiters::Waiters;

/// Beyond these, those that are at rest are forgotten, and read again when they are used.
const MOST_PURSES: usize = 200_000;
/// How long a request waits for what other requests have set aside.
const PATIENCE: Millis = Millis::seconds(10.0);
const LOOK_AGAIN: Millis = Millis(100.0);
/// A prompt alone may take a quota over by this part of it.
const OVERSHOOTS: u64 = 20;
/// The operator is told when a quota passes these percentages.
const MARKS: [u64; 2] = [80, 100];

/// No lock is taken under a purse's.
#[derive(Default)]
pub(crate) struct Quotas {
    purses: Mutex<HashMap<PurseId, Arc<Purse>>>,
    agenda: Arc<Agenda>,
}

/// What the shell has to do.
#[derive(Default)]
struct Agenda {
    busy: Mutex<Vec<Arc<Purse>>>,
    is_urgent: AtomicBool,
    keeper: Waiters,
}

/// One payer's quota in one period. It is the same on every gateway.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct PurseId {
    pub(crate) id: u64,
    pub(crate) first_day: Day,
}

#[derive(Clone, Copy)]
pub(crate) enum Payer<'a> {
    /// Or one of its people.
    Client(&'a ClientSpec),
    Backend(&'a BackendSpec),
}

pub(crate) struct Purse {
    pub(crate) account: PurseId,
    pub(crate) title: String,
    /// The client and the person whose usage it covers. A backend has none.
    pub(crate) covers: Option<(Arc<str>, Option<Arc<str>>)>,
    quota: Quota,
    /// The first day of the next period.
    pub(crate) until: Day,
    books: Mutex<QuotaBooks>,
    is_busy: AtomicBool,
    /// The highest of the marks that it is known to have passed.
    mark: Mutex<Option<u64>>,
    /// Requests that wait for room, or for their tokens to be saved.
    pub(crate) waiters: Arc<Waiters>,
}

/// One request's part of a quota. Dropping it gives back what it has not spent.
pub(crate) struct Draw {
    purse: Arc<Purse>,
    agenda: Arc<Agenda>,
    spent: u64,
    set_aside: u64,
}

/// A reply must not go on until the purse's saved stake owes this much.
pub(crate) struct Debt(pub(crate) Arc<Purse>, u64);

impl Payer<'_> {
    pub(crate) fn quota(self) -> Option<Quota> {
        match self {
            Self::Client(client) => client.quota,
            Self::Backend(backend) => backend.quota,
        }
    }

    /// A backend goes by its address and its models, since its id may follow its place in a list.
    fn id(self) -> u64 {
        match self {
            Self::Client(client) => client.id.0,
            Self::Backend(it) => {
                let models = Vec::from_iter(
                    it.models.iter().chain(it.model_names.keys()).map(String::as_str),
                );
                ClientId::of(&format!("(backend) {} {}", it.address, models.join(" "))).0
            }
        }
    }
}

impl Quotas {
    /// `None` for a payer with no quota. `holder` names this process's stake if the purse is new.
    pub(crate) fn purse(&self, payer: Payer<'_>, today: Day, holder: u64) -> Option<Arc<Purse>> {
        let quota = payer.quota()?;
        let (first_day, until) = today.period(quota.per);
        let id = xxh3_64_with_seed(&[quota.unit as u8, quota.per as u8], payer.id());
        let mut purses = self.purses.lock();
        let new = || {
            let (title, covers) = match payer {
                Payer::Client(it) => (it.title(), Some((it.name.clone(), it.user.clone()))),
                Payer::Backend(it) => (format!("the backend `{}`", it.id), None),
            };
            let (is_busy, mark, waiters) = Default::default();
            let (account, books) =
                (PurseId { id, first_day }, Mutex::new(QuotaBooks::new(quota.most, holder)));
            Arc::new(Purse { account, title, covers, quota, until, books, is_busy, mark, waiters })
        };
        let purse = purses.entry(PurseId { id, first_day }).or_insert_with(new).clone();
        drop(purses);
        purse.books.lock().set_most(quota.most);
        Some(purse)
    }

    /// Sets aside what `most` would cost.
    pub(crate) fn draw(
        &self,
        purse: &Arc<Purse>,
        most: Bill,
        price: TokenPrice,
        now: Instant,
    ) -> Result<Draw, Limited> {
        let need = purse.amount(most, price).max(1);
        let (verdict, is_known) = {
            let mut books = purse.books.lock();
            (books.take(need, now), books.used().is_some())
        };
        self.agenda.add(purse, verdict == QuotaVerdict::Unsettled);
        let (title, quota) = (&purse.title, purse.quota());
        let problem = match verdict {
            QuotaVerdict::Granted => {
                return Ok(Draw {
                    purse: purse.clone(),
                    agenda: self.agenda.clone(),
                    spent: 0,
                    set_aside: need,
                });
            }
            QuotaVerdict::Spent => Problem::spent(format!(
                "{title} has spent its quota of {quota}; it returns at {}",
                purse.returns_at()
            )),
            _ if !is_known => {
                Problem::unavailable(format!("the quota of {title} cannot be read now"), PATIENCE)
            }
            _ => Problem::limited(
                format!(
                    "{title} is near the end of its quota of {quota}, and open requests hold the rest"
                ),
                PATIENCE,
            ),
        };
        let patience = if verdict == QuotaVerdict::Spent { Millis::ZERO } else { PATIENCE };
        Err(Limited {
            problem,
            line: super::LimitLine::OfPurse(purse.waiters.clone()),
            patience,
            fits_in: LOOK_AGAIN,
        })
    }

    /// Work that went on in the background has turned out to be this much more than was counted.
    pub(crate) fn add_late(&self, purse: &Arc<Purse>, tokens: u64, nanos: u64) {
        let mut books = purse.books.lock();
        books.spent = books.spent.saturating_add(if purse.quota.unit == Unit::Tokens {
            tokens
        } else {
            nanos
        });
        drop(books);
        self.agenda.add(purse, true);
    }

    /// Has the others' stakes read again, unless that was done after `since`. Returns whether it was.
    pub(crate) fn refresh(&self, purse: &Arc<Purse>, since: Instant) -> bool {
        let mut books = purse.books.lock();
        let is_fresh = books.traded_at.is_some_and(|at| at >= since);
        books.traded_at.take_if(|_| !is_fresh);
        drop(books);
        if !is_fresh {
            self.agenda.add(purse, true);
        }
        is_fresh
    }

    /// The shell waits here, until [`Quotas::take_urgency`] is true.
    pub(crate) fn keeper(&self) -> &Waiters {
        &self.agenda.keeper
    }

    pub(crate) fn take_urgency(&self) -> bool {
        self.agenda.is_urgent.swap(false, Relaxed)
    }

    /// The stakes that are due to be saved. Each wants [`Purse::hear`] next.
    pub(crate) fn offers(
        &self,
        is_last: bool,
        now: Instant,
        unix_ms: u64,
    ) -> Vec<(Arc<Purse>, Stake)> {
        let mut offers = Vec::new();
        self.agenda.busy.lock().retain(|purse| {
            let mut books = purse.books.lock();
            let is_due = books.is_due(now);
            if is_due.is_some_and(|is_due| is_due || is_last) {
                offers.push((purse.clone(), books.offer(is_last, now, unix_ms)));
            }
            purse.is_busy.store(is_due.is_some(), Relaxed);
            is_due.is_some()
        });
        offers
    }

    pub(crate) fn all(&self) -> Vec<Arc<Purse>> {
        self.purses.lock().values().cloned().collect()
    }

    pub(crate) fn forget_old(&self, today: Day) {
        let mut purses = self.purses.lock();
        let is_crowded = purses.len() > MOST_PURSES;
        purses.retain(|_, purse| {
            purse.until > today && (!is_crowded || Arc::strong_count(purse) > 1)
        });
    }
}

impl Agenda {
    fn add(&self, purse: &Arc<Purse>, is_urgent: bool) {
        if !purse.is_busy.swap(true, Relaxed) {
            self.busy.lock().push(purse.clone());
        }
        if is_urgent && !self.is_urgent.swap(true, Relaxed) {
            self.keeper.wake();
        }
    }
}

impl Purse {
    pub(crate) fn quota(&self) -> Quota {
        Quota { most: self.books.lock().most, ..self.quota }
    }

    /// `None` until the other stakes have been read.
    pub(crate) fn used(&self) -> Option<u64> {
        self.books.lock().used()
    }

    /// Refuses a prompt of at least `tokens` that would take it far over, even if all were cached.
    pub(crate) fn check_prompt(&self, tokens: u64, price: TokenPrice) -> Result<(), Problem> {
        let (quota, least) =
            (self.quota(), Bill { prompt: tokens, cached: tokens, ..Bill::default() });
        let left = quota.most.saturating_sub(self.used().unwrap_or(0));
        if self.amount(least, price) <= left.saturating_add(quota.most / OVERSHOOTS) {
            return Ok(());
        }
        let (title, returns_at) = (&self.title, self.returns_at());
        Err(Problem::spent(format!(
            "the prompt is more than {title} has left of its quota of {quota}; it returns at {returns_at}"
        )))
    }

    pub(crate) fn near(&self) -> Option<NearLimit> {
        let quota = self.quota();
        let part = if quota.most == 0 { 1.0 } else { self.used()? as f64 / quota.most as f64 };
        let (who, limit) = (self.title.clone(), quota.to_string());
        (part >= NearLimit::FROM).then(|| NearLimit {
            who,
            limit,
            part,
            returns_at: Some(self.returns_at()),
        })
    }

    pub(crate) fn returns_at(&self) -> String {
        humantime::format_rfc3339_seconds(SystemTime::from(self.until)).to_string()
    }

    /// Ends a trade. Returns a percentage that the quota has just passed.
    pub(crate) fn hear(
        &self,
        read: Option<&[Stake]>,
        alone_among: Option<u64>,
        now: Instant,
        unix_ms: u64,
    ) -> Option<u64> {
        let mut books = self.books.lock();
        books.hear(read, alone_among, now, unix_ms);
        let (used, most) = (books.used(), books.most);
        drop(books);
        self.waiters.wake();
        let percent = u128::from(used?) * 100 / u128::from(most.max(1));
        let mark = MARKS.into_iter().rfind(|&mark| percent >= mark.into()).unwrap_or(0);
        let mut known = self.mark.lock();
        // The others' blocks make it waver, and only a larger quota brings it far down.
        let before = known.filter(|&known| percent + 10 >= known.into());
        *known = Some(mark.max(before.unwrap_or(0)));
        before.is_some_and(|before| mark > before).then_some(mark)
    }

    fn amount(&self, bill: Bill, price: TokenPrice) -> u64 {
        match self.quota.unit {
            Unit::Tokens => bill.total(),
            Unit::Nanos => price.of(bill.prompt, bill.cached, bill.output),
        }
    }
}

impl Draw {
    /// The request has taken this much in all. Gives what must be saved before the client has it.
    pub(super) fn spend(&mut self, so_far: Bill, price: TokenPrice) -> Option<Debt> {
        let spent = self.purse.amount(so_far, price);
        let set_aside = self.set_aside.saturating_add(self.spent).saturating_sub(spent);
        let mut books = self.purse.books.lock();
        books.spent = books.spent.saturating_sub(self.spent).saturating_add(spent);
        books.set_aside = books.set_aside.saturating_sub(self.set_aside).saturating_add(set_aside);
        let (debt, runs_low) =
            ((books.spent > books.covered).then_some(books.spent), books.runs_low());
        drop(books);
        (self.spent, self.set_aside) = (spent, set_aside);
        self.agenda.add(&self.purse, runs_low);
        debt.map(|owed| Debt(self.purse.clone(), owed))
    }

    /// Why a session that has no end of its own must end now.
    pub(super) fn overdraft(&self) -> Option<Problem> {
        let (purse, quota) = (&self.purse, self.purse.quota());
        (purse.used()? >= quota.most)
            .then(|| Problem::spent(format!("{} has spent its quota of {quota}", purse.title)))
    }
}

impl Drop for Draw {
    fn drop(&mut self) {
        let mut books = self.purse.books.lock();
        books.set_aside = books.set_aside.saturating_sub(self.set_aside);
        drop(books);
        self.purse.waiters.wake();
    }
}

impl std::fmt::Debug for Debt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.1, self.0.title)
    }
}

impl PartialEq for Debt {
    fn eq(&self, other: &Self) -> bool {
        (self.0.account, self.1) == (other.0.account, other.1)
    }
}

impl Debt {
    pub(crate) fn is_saved(&self) -> bool {
        let books = self.0.books.lock();
        books.covered >= self.1.min(books.spent)
    }
}
