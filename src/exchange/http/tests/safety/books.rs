//! The facts that exchanges give, kept as the database keeps them.

use std::collections::HashMap;

use super::*;
use crate::clients::{Claim, Counts, Day, ObjectKey, Ownership, UsageQuery, UsageRow};
use crate::exchange::{Fact, StoredThing};
use crate::facts::{Database, DatabasePath, Grain, UsageSelection};

#[derive(Default)]
pub(super) struct Books {
    pub(super) owners: Vec<Ownership>,
    used: Counts,
    open_bills: HashMap<StoredThing, Counts>,
}

impl Books {
    /// Returns what the fact has booked.
    pub(super) fn keep(&mut self, fact: &Fact) -> Counts {
        let booked = match *fact {
            Fact::Used(counts) => Some(counts),
            Fact::Owned(owner) => {
                self.owners.push(owner);
                None
            }
            Fact::Owed(place, estimate) => {
                self.open_bills.insert(place, estimate).map(|_| panic!("owed twice"))
            }
            Fact::Reported(place, counts) => self.open_bills.remove(&place).map(|_| counts),
            Fact::Moved(..) | Fact::Running(_) | Fact::Uploaded(..) | Fact::Indebted(_) => None,
        };
        self.used.add(booked.unwrap_or_default());
        booked.unwrap_or_default()
    }

    pub(super) fn knows(&self, id: &str) -> bool {
        self.owners.iter().any(|it| it.key == ObjectKey::of(id))
    }

    pub(super) fn is_owed(&self, id: &str, holder: u64) -> bool {
        self.open_bills.contains_key(&StoredThing { key: ObjectKey::of(id), holder })
    }

    /// Writes them to a real file, which is never closed, and reads them from it again.
    pub(super) async fn check_they_outlast_a_crash(&self) {
        let folder = tempfile::tempdir().unwrap();
        let open = async || {
            let database = Database::start().unwrap();
            database
                .move_to(DatabasePath { path: folder.path().join("db"), lasts: true })
                .await
                .unwrap();
            database
        };
        let row = |counts| UsageRow {
            day: Day::of(SystemTime::now()),
            client: "a".into(),
            user: "ann".into(),
            model: "m".into(),
            counts,
        };
        let (before, mut all) = (open().await, self.used);
        before.book(row(self.used));
        for (place, &estimate) in &self.open_bills {
            before.open_bill(place.key, place.holder, row(estimate));
            all.add(estimate);
        }
        before.add_owners(&Vec::from_iter(
            self.owners.iter().map(|&ownership| Claim { ownership, made_ms: 1 }),
        ));
        before.committed().await;

        let (after, mut found) = (open().await, Counts::default());
        let selection = UsageSelection { query: UsageQuery::default(), grain: Grain::Runs };
        let rows = after.usage_after(&selection, None).await.unwrap();
        rows.iter().for_each(|it| found.add(it.row.counts));
        assert_eq!(found, all);
        for owner in &self.owners {
            let found = after.owners_of(&[owner.key]).await.unwrap();
            assert!(found.iter().any(|it| (it.holder, it.owner) == (owner.holder, owner.owner)));
        }
    }
}
