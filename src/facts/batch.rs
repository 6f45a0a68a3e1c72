//! Facts that wait for their commit.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use super::bills::{BillChange, MOST_OPEN};
use crate::clients::{Claim, Counts, Day, ObjectKey, Ownership, UsageRow};
use crate::journal::{Event, MOST_EVENTS};

/// These are reached only while the disk takes nothing. What comes beyond them is dropped.
const MOST_USAGE_ROWS: usize = 200_000;
const MOST_OWNERS_OF_A_KIND: usize = 100_000;

#[derive(Default)]
pub(super) struct FactBatch {
    pub(super) usage: HashMap<UsageKey, Counts>,
    /// By key and holder.
    pub(super) owners: BTreeMap<(ObjectKey, u64), Claim>,
    /// How many of `owners` are responses.
    responses: usize,
    pub(super) bills: Vec<BillChange>,
    pub(super) events: VecDeque<Event>,
    /// Facts that found no room.
    pub(super) dropped: u64,
}

#[derive(Eq, Hash, PartialEq)]
pub(super) struct UsageKey {
    pub(super) day: Day,
    pub(super) client: Arc<str>,
    pub(super) user: Arc<str>,
    pub(super) model: Arc<str>,
}

impl UsageKey {
    pub(super) fn with(&self, counts: Counts) -> UsageRow {
        let Self { day, client, user, model } = self;
        UsageRow {
            day: *day,
            client: client.clone(),
            user: user.clone(),
            model: model.clone(),
            counts,
        }
    }
}

impl FactBatch {
    pub(super) fn is_empty(&self) -> bool {
        self.usage.is_empty()
            && self.owners.is_empty()
            && self.bills.is_empty()
            && self.events.is_empty()
    }

    pub(super) fn add_usage(&mut self, UsageRow { day, client, user, model, counts }: UsageRow) {
        let key = UsageKey { day, client, user, model };
        if self.usage.len() < MOST_USAGE_ROWS || self.usage.contains_key(&key) {
            self.usage.entry(key).or_default().add(counts);
        } else {
            self.dropped += 1;
        }
    }

    pub(super) fn add_owner(&mut self, new: Claim) {
        let Ownership { key, holder, is_response, .. } = new.ownership;
        let of_its_kind =
            if is_response { self.responses } else { self.owners.len() - self.responses };
        if of_its_kind >= MOST_OWNERS_OF_A_KIND {
            self.dropped += 1;
        } else if self.owners.get(&(key, holder)).is_none_or(|old| new.replaces(old)) {
            let old = self.owners.insert((key, holder), new);
            self.responses += usize::from(is_response);
            self.responses -= usize::from(old.is_some_and(|old| old.ownership.is_response));
        }
    }

    /// With no room, an estimate is booked as it is.
    pub(super) fn add_bill_change(&mut self, change: BillChange) {
        if self.bills.len() < MOST_OPEN {
            self.bills.push(change);
        } else if let Some(estimate) = change.estimate() {
            self.add_usage(estimate.clone());
        }
    }

    pub(super) fn add_event(&mut self, event: Event) {
        if self.events.len() == MOST_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    pub(super) fn append(&mut self, later: Self) {
        if self.usage.is_empty() {
            self.usage = later.usage;
        } else {
            later.usage.iter().for_each(|(key, &counts)| self.add_usage(key.with(counts)));
        }
        later.owners.into_values().for_each(|owner| self.add_owner(owner));
        later.bills.into_iter().for_each(|change| self.add_bill_change(change));
        later.events.into_iter().for_each(|event| self.add_event(event));
        self.dropped += later.dropped;
    }
}
