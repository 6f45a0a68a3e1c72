//! Single values by name, as JSON.

use rusqlite::{Connection, OptionalExtension, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Database, Unavailable};
use crate::disk;

impl Database {
    pub(crate) async fn note<T: DeserializeOwned + Send + 'static>(
        &self,
        name: &str,
    ) -> Result<Option<T>, Unavailable> {
        let name = name.to_owned();
        self.read(move |view| get(view.connection, &name)).await
    }

    pub(crate) async fn set_note(
        &self,
        name: &str,
        value: impl Serialize,
    ) -> Result<(), Unavailable> {
        let (name, value) = (name.to_owned(), json!(value));
        self.write(disk::PATIENCE, move |transaction| set(transaction, &name, &value)).await
    }
}

pub(super) fn get<T: DeserializeOwned>(connection: &Connection, name: &str) -> Result<Option<T>> {
    let select = "SELECT value FROM notes WHERE name = ?";
    let text: Option<String> = connection.query_row(select, [name], |row| row.get(0)).optional()?;
    Ok(text.and_then(|text| serde_json::from_str(&text).ok()))
}

pub(super) fn set(connection: &Connection, name: &str, value: &impl Serialize) -> Result<()> {
    let values = [name, &json!(value).to_string()];
    connection.execute("REPLACE INTO notes VALUES (?, ?)", values).map(drop)
}
