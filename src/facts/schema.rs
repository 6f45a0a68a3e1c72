//! The tables, and how one database is merged into another.

use rusqlite::types::Value;
use rusqlite::{Connection, Result, params_from_iter};

use super::{DatabaseError, entries, owners, stakes};
use crate::clients::Counts;

/// A database's version is the number of these that it has had. A released one never changes.
const MIGRATIONS: [&str; 2] = [include_str!("schema_1.sql"), include_str!("schema_2.sql")];
/// Of two rows with one key in these tables, the one that is there already stays.
const FIRST_STAYS: [&str; 5] = ["notes", "imported_usage", "bills", "drain_marks", "events"];
/// So many rows are merged in one transaction, which keeps other processes waiting.
const MERGED_AT_ONCE: usize = 10_000;

/// Brings a database of an earlier version, or an empty one, up to date.
pub(super) fn migrate(connection: &mut Connection) -> Result<(), DatabaseError> {
    if missing(connection)?.is_empty() {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    missing(&transaction)?.iter().try_for_each(|step| transaction.execute_batch(step))?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
    Ok(transaction.commit()?)
}

/// The migrations that a database has yet to have.
pub(super) fn missing(connection: &Connection) -> Result<&'static [&'static str], DatabaseError> {
    let found: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    MIGRATIONS
        .get(found as usize..)
        .ok_or(DatabaseError::Version { found, known: MIGRATIONS.len() })
}

/// Adds what `source` has and `target` lacks, so doing it twice changes nothing. Of a damaged
/// source it takes what can be read.
pub(super) fn merge(source: &Connection, target: &mut Connection) -> Result<()> {
    for table in FIRST_STAYS {
        merge_table(source, target, table, "NOTHING")?;
    }
    merge_table(source, target, "owners", owners::ON_CONFLICT)?;
    merge_table(source, target, "stakes", stakes::ON_CONFLICT)?;
    merge_table(source, target, "entries", entries::ON_CONFLICT)?;
    let greater = |column: &str| format!("{column} = max({column}, excluded.{column})");
    let (counts, version) = (Counts::NAMES.map(greater).join(", "), greater("version"));
    merge_table(source, target, "usage", &format!("UPDATE SET {counts}, {version}"))?;
    merge_table(source, target, "sheets", &format!("UPDATE SET {version}"))
}

fn merge_table(
    source: &Connection,
    target: &mut Connection,
    table: &str,
    on_conflict: &str,
) -> Result<()> {
    // A damaged page ends a scan, and a second one from the other end gets what lies behind it.
    for order in ["", "ORDER BY 1 DESC"] {
        let Ok(mut select) = source.prepare(&format!("SELECT * FROM {table} {order}")) else {
            continue;
        };
        let (columns, mut is_whole) = (select.column_count(), true);
        let places = vec!["?"; columns].join(", ");
        let insert = format!("INSERT INTO {table} VALUES ({places}) ON CONFLICT DO {on_conflict}");
        let rows = select.query_map([], |row| (0..columns).map(|at| row.get(at)).collect())?;
        let mut rows = rows.map_while(|row: Result<Vec<Value>>| {
            is_whole &= row.is_ok();
            row.ok()
        });
        while let Some(first) = rows.next() {
            let transaction = target.transaction()?;
            for row in [first].into_iter().chain(rows.by_ref().take(MERGED_AT_ONCE)) {
                match transaction.prepare_cached(&insert)?.execute(params_from_iter(row)) {
                    Err(error) if !is_misfit(&error) => return Err(error),
                    _ => {}
                }
            }
            transaction.commit()?;
        }
        if is_whole {
            break;
        }
    }
    Ok(())
}

/// A damaged page can yield a row that the table does not take.
fn is_misfit(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(rusqlite::ErrorCode::ConstraintViolation)
}
