use std::fs;
use std::path::Path;

use super::*;
use crate::clients::{Claim, Counts, ObjectKey, Ownership, UsageRow};
use crate::config::ClientId;
use crate::journal::{Event, EventKind, Level};
use crate::routing::DrainMark;

/// What [`fill`] left in the first release with a database. Every later one must load it.
const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/database-v1");

async fn opened(path: &Path) -> Database {
    let database = Database::start().unwrap();
    database.move_to(DatabasePath { path: path.into(), lasts: true }).await.unwrap();
    database
}

fn row(client: &str, requests: u64) -> UsageRow {
    let counts = Counts { requests, ..Counts::default() };
    UsageRow {
        day: "2026-12-30".parse().unwrap(),
        client: client.into(),
        user: "".into(),
        model: "m".into(),
        counts,
    }
}

fn claim(key: u64, owner: u64) -> Claim {
    Claim::of_unknown_kind(ObjectKey(key), u64::MAX, ClientId(owner), key)
}

fn marks() -> Vec<DrainMark> {
    vec![DrainMark { address: "gpu:8000".into(), id: "b0".into(), drained: true }]
}

const ADDED: (&str, Option<&str>) =
    ("backend late", Some(r#"{"id":"late","base_url":"http://late"}"#));

fn event() -> Event {
    Event::new(1000, EventKind::Start, Level::Info, "it has started")
}

impl Database {
    async fn requests(&self) -> u64 {
        let all = UsageSelection { query: Default::default(), grain: Grain::Runs };
        let (mut sum, mut page) = (0_u64, Vec::new());
        loop {
            page = self.usage_after(&all, page.last()).await.unwrap();
            sum = page.iter().map(|it| it.row.counts.requests).fold(sum, u64::saturating_add);
            if page.is_empty() {
                return sum;
            }
        }
    }

    async fn owners(&self, keys: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let found = self.owners_of(&Vec::from_iter(keys.into_iter().map(ObjectKey))).await.unwrap();
        found.iter().map(|it| it.owner.0).collect()
    }

    async fn fill(&self) {
        self.book(row("desk", 2));
        self.open_bill(ObjectKey(1), 1, row("desk", 1));
        self.add_owners(&[claim(1, 7)]);
        self.add_events(vec![event()]);
        self.change_marks(Vec::new(), marks()).await.unwrap();
        self.save_entries(vec![RegisterEntry {
            name: ADDED.0.into(),
            at_ms: 1,
            value: ADDED.1.map(Into::into),
        }])
        .await
        .unwrap();
        self.flush().await.unwrap();
    }

    async fn assert_is_filled(&self) {
        assert_eq!((self.requests().await, self.owners([1, 2]).await), (3, vec![7]));
        assert_eq!(
            (self.marks().await.unwrap(), self.events().await.unwrap()),
            (marks(), vec![event()])
        );
        let (entries, _) = self.entries_after(EntryCursor::default()).await.unwrap();
        assert_eq!(
            Vec::from_iter(entries.iter().map(|it| (&*it.name, it.value.as_deref()))),
            [ADDED]
        );
    }
}

#[tokio::test]
async fn version_1_loads() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("db"), VERSION_1).unwrap();
    opened(&folder.path().join("db")).await.assert_is_filled().await;
}

#[tokio::test]
async fn a_move_takes_everything_along_and_doubles_nothing() {
    let (folder, database) = (tempfile::tempdir().unwrap(), Database::start().unwrap());
    database.fill().await;
    for name in ["a", "b", "a"] {
        database
            .move_to(DatabasePath { path: folder.path().join(name), lasts: true })
            .await
            .unwrap();
    }
    database.close().await.unwrap();
    opened(&folder.path().join("a")).await.assert_is_filled().await;
}

#[tokio::test]
async fn two_processes_on_one_file_add_up_and_know_each_others_owners() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let both = [opened(&path).await, opened(&path).await];
    for (database, owner) in both.iter().zip([1, 2]) {
        // More than a page, some of it committed and some not.
        (0..3000).for_each(|client| database.book(row(&client.to_string(), 1)));
        database.flush().await.unwrap();
        (1500..4500).for_each(|client| database.book(row(&client.to_string(), 1)));
        assert_eq!(database.requests().await, owner * 6000);
        database.add_owners(&[claim(owner, owner), claim(9, owner)]);
        assert_eq!(database.owners([owner, 9]).await, [owner, 1]);
        database.committed().await;
    }
    assert_eq!(
        (both[0].requests().await, both[0].owners([1, 2, 9]).await),
        (12_000, vec![1, 2, 1])
    );
}

#[tokio::test]
async fn absurd_counts_stay_at_the_largest_and_stop_no_commit() {
    let database = Database::start().unwrap();
    for _ in 0..2 {
        database.book(row("a", u64::MAX));
        database.flush().await.unwrap();
    }
    assert_eq!(database.requests().await, i64::MAX as u64);
}

#[tokio::test]
async fn only_the_latest_id_that_an_engine_chose_replaces_an_owner() {
    let fresh = |owner, made_ms| Claim {
        ownership: Ownership { is_fresh: true, ..claim(1, owner).ownership },
        made_ms,
    };
    let claims = [fresh(1, 10), fresh(2, 20), Claim { made_ms: 30, ..claim(1, 3) }];
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0], [2, 0, 1]] {
        for commits_each in [false, true] {
            let (database, mut cursor, mut seen) =
                (Database::start().unwrap(), OwnerCursor::default(), None);
            for at in order {
                database.add_owners(&[claims[at]]);
                if commits_each || at == order[2] {
                    database.committed().await;
                    let (new, end) = database.owners_after(cursor, 9).await.unwrap();
                    (cursor, seen) = (end, new.last().copied().or(seen));
                }
            }
            assert_eq!((database.owners([1]).await, seen), (vec![2], Some(claims[1])));
        }
    }
}

#[tokio::test]
async fn a_flood_of_responses_pushes_out_only_that_clients_oldest_responses() {
    let database = Database::start().unwrap();
    let response = |key, owner| Claim {
        ownership: Ownership { is_response: true, ..claim(key, owner).ownership },
        made_ms: key,
    };
    database.add_owners(&[claim(1, 1), response(2, 2)]);
    for keys in Vec::from_iter(3..5 + u64::from(most_owned(true, false))).chunks(10_000) {
        database.add_owners(&Vec::from_iter(keys.iter().map(|&key| response(key, 1))));
        database.flush().await.unwrap();
    }
    database.write(disk::PATIENCE, |it| owners::forget_excess(it, false)).await.unwrap();
    assert_eq!(
        (database.owners([1, 2, 5]).await, database.owners([3, 4]).await),
        (vec![1, 2, 1], vec![])
    );
}

#[tokio::test]
async fn a_bill_shows_as_its_estimate_until_it_is_settled_once() {
    let (database, [job, output, other]) = (Database::start().unwrap(), [1, 2, 3].map(ObjectKey));
    database.open_bill(job, 0, row("a", 100));
    database.open_bill(other, 0, row("a", 1000));
    database.move_bill(job, output, 0);
    assert_eq!(database.requests().await, 1100);
    let settle = |key| database.settle_bill(key, 0, row("a", 700).counts, Default::default());
    let settled = [settle(job).await, settle(output).await, settle(output).await];
    assert_eq!(settled, [None, Some(row("a", 600).counts), None]);
    let aged = database.write(disk::PATIENCE, |transaction| {
        transaction.execute("UPDATE bills SET opened_s = 0", [])?;
        bills::close_old(transaction, 1)
    });
    aged.await.unwrap();
    assert_eq!((settle(other).await, database.requests().await), (None, 1700));
}

#[tokio::test]
async fn of_a_damaged_file_the_rest_is_kept_and_the_file_set_aside() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let database = opened(&path).await;
    database.fill().await;
    database.add_owners(&Vec::from_iter((10..10_010).map(|key| claim(key, 8))));
    database.close().await.unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2 / 4096 * 4096;
    bytes[middle..middle + 4 * 4096].fill(0xa5);
    fs::write(&path, &bytes).unwrap();

    let database = opened(&path).await;
    let found = database.owners(10..10_010).await.len();
    database.owners_after(OwnerCursor::default(), 20_000).await.unwrap();
    assert!(found > 9000, "{found}");
    database.assert_is_filled().await;
    let aside = database.health().set_aside.unwrap();
    assert!(fs::read(aside).unwrap() == bytes);
}

#[tokio::test]
async fn a_later_releases_file_is_left_alone_and_no_owner_is_denied() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let (before, database) = (fs::read(&path).unwrap(), Database::start().unwrap());
    let moved = database.move_to(DatabasePath { path: path.clone(), lasts: true }).await;
    assert!(moved.unwrap_err().to_string().contains("version 99"));
    assert!(database.owners_of(&[ObjectKey(1)]).await.is_err());
    assert!(fs::read(&path).unwrap() == before);
}

#[tokio::test]
async fn a_file_can_be_read_where_nothing_can_be_written() {
    let folder = tempfile::tempdir().unwrap();
    let location = DatabasePath { path: folder.path().join("d b?"), lasts: true };
    fs::write(&location.path, VERSION_1).unwrap();
    assert!(file::Opened::read_only(&location).is_none(), "it has yet to be migrated");
    opened(&location.path).await.close().await.unwrap();
    let opened = file::Opened::read_only(&location).unwrap();
    assert_eq!(
        opened.connection.query_one("SELECT owner FROM owners", [], |row| row.get(0)),
        Ok(7)
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[tokio::test]
async fn trouble_lasts_until_what_waits_is_saved_though_other_writes_succeed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let (database, other) = (opened(&path).await, rusqlite::Connection::open(&path).unwrap());
    let refuse =
        "CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'full'); END";
    other.execute_batch(refuse).unwrap();
    database.add_events(vec![event()]);
    assert!(database.flush().await.is_err());
    database.set_note("small", 1).await.unwrap();
    assert!(database.health().trouble.is_some());
    other.execute_batch("DROP TRIGGER full").unwrap();
    database.flush().await.unwrap();
    assert_eq!(database.health().trouble, None);
}
