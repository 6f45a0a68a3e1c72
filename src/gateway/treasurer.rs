//! Saves this process's stakes in the quotas, and reads the others'.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::Gateway;
use super::notifier::Notice;
use crate::clients::{Day, Debt, Payer, Purse, PurseId, Stake};
use crate::journal::{Event, EventKind, Level};
use crate::model::Millis;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The quotas of clients and backends are read this often, used here or not, for the dashboard.
const READ_EVERY: Millis = Millis::seconds(30.0);
/// The longest that a reply waits for its tokens to be saved.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(20);

/// Stakes from the store, which go to the database with the next offers.
pub(super) type Heard = Vec<(PurseId, Stake)>;

impl Gateway {
    /// `None` for a payer with no quota.
    pub(crate) fn purse(&self, payer: Payer<'_>) -> Option<Arc<Purse>> {
        payer.quota()?;
        self.clients.quotas.purse(payer, Day::of(SystemTime::now()), fastrand::u64(..))
    }

    /// Waits until what all gateways have used of it is known as of the last second.
    pub(crate) async fn read_purse(&self, purse: &Arc<Purse>) {
        let since = self.now() - Millis::seconds(1.0);
        purse.waiters.until(PATIENCE, || self.clients.quotas.refresh(purse, since)).await;
    }

    pub(super) async fn keep_quotas(&self) {
        let (quotas, mut read_at, mut was_shared) = (&self.clients.quotas, None, false);
        loop {
            quotas.keeper().until(LOOK_EVERY, || quotas.take_urgency()).await;
            let now = self.now();
            if read_at.is_none_or(|at| now - at >= READ_EVERY) {
                read_at = Some(now);
                quotas.forget_old(Day::of(SystemTime::now()));
                let settings = self.settings();
                let clients = settings.clients.all().iter().map(|it| Payer::Client(it));
                let payers = clients.chain(settings.backends.iter().map(Payer::Backend));
                payers
                    .filter_map(|it| self.purse(it))
                    .for_each(|it| _ = quotas.refresh(&it, now - READ_EVERY));
            }
            // A store that is back may lack what was spent meanwhile, or all.
            if !std::mem::replace(&mut was_shared, self.store.is_shared()) && was_shared {
                quotas.all().iter().for_each(|it| _ = quotas.refresh(it, now));
            }
            self.trade_stakes(false).await;
        }
    }

    /// With `is_last`, all that is not spent is given back.
    pub(crate) async fn trade_stakes(&self, is_last: bool) {
        let mut heard = self.heard_stakes.lock().await;
        let offers = self.clients.quotas.offers(is_last, self.now(), self.unix_now());
        if offers.is_empty() && heard.is_empty() {
            return;
        }
        let kept = self.facts.trade_stakes(offers.clone(), std::mem::take(&mut *heard)).await.ok();
        let accounts = offers.iter().map(|(purse, stake)| (purse.account, *stake));
        let shared = self.store.trade_stakes(&Vec::from_iter(accounts), kept.as_deref()).await;
        let alone_among = (shared.is_none() && self.settings().cluster_url.is_some())
            .then(|| self.gateway_count());
        for (at, (purse, own)) in offers.iter().enumerate() {
            let mut known =
                kept.as_ref().map(|all| Vec::from_iter(all[at].iter().map(|(it, _)| *it)));
            for stake in shared.iter().flat_map(|all| &all[at]) {
                let known = known.get_or_insert_default();
                if stake.holder != own.holder && !known.contains(stake) {
                    known.push(*stake);
                    heard.push((purse.account, *stake));
                }
            }
            if let Some(mark) =
                purse.hear(known.as_deref(), alone_among, self.now(), self.unix_now())
            {
                self.note_mark(purse, mark);
            }
        }
        if kept.is_none() {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
    }

    /// People are too many to tell of.
    fn note_mark(&self, purse: &Purse, percent: u64) {
        if purse.covers.as_ref().is_some_and(|(_, user)| user.is_some())
            || self.handing_over.load(Relaxed)
        {
            return;
        }
        let (title, quota) = (&purse.title, purse.quota());
        let text = format!(
            "{title} has used {percent}% of its quota of {quota}, which returns at {}",
            purse.returns_at()
        );
        let event = Event::new(self.unix_now(), EventKind::Quota, Level::Warn, &text);
        self.journal.note(event.clone());
        let PurseId { id, first_day } = purse.account;
        self.notify(Notice {
            topic: format!("quota {id} {first_day} {} {percent}", quota.most),
            state: "passed",
            event,
        });
    }
}

/// Ends once a crash could no longer refund these tokens.
pub(crate) async fn until_saved(debt: Debt) {
    debt.0.waiters.until(PATIENCE, || debt.is_saved()).await;
}
