//! The facts in the files of dio 0.5.0 and 0.6.0, and in what a running 0.6.0 hands over.
//!
//! They are read apart from what was learned, so that no spoilt number beside them can matter.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::file::FileFormat;
use crate::clients::{Claim, ObjectKey, UsageRow};
use crate::config::ClientId;
use crate::disk;
use crate::facts::{Import, Unavailable};
use crate::gateway::{AddedBackend, BACKEND, Gateway};
use crate::journal::{Event, EventKind, Level};
use crate::routing::DrainMark;

const LONGEST_HEADER: u64 = 100;

#[derive(Deserialize)]
pub(super) struct EarlierState {
    #[serde(default)]
    added: Vec<AddedBackend>,
    router: EarlierRouter,
}

#[derive(Deserialize)]
struct EarlierRouter {
    #[serde(default)]
    backends: Vec<EarlierBackend>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EarlierBackend {
    id: String,
    address: String,
    drained: bool,
    /// The keys of all its stored things.
    responses: Vec<u64>,
    /// The client of each. dio 0.5.0 had none, so its things are the unnamed client's.
    owners: Vec<u64>,
}

#[derive(Deserialize, Serialize)]
pub(in crate::server) struct EarlierUsage {
    /// The same in all copies of one gateway's usage, and in the store.
    pub(super) record: u64,
    pub(super) rows: Vec<UsageRow>,
}

#[derive(Deserialize)]
struct EarlierHistory {
    #[serde(default)]
    events: Vec<Event>,
}

impl FileFormat for EarlierState {
    const KIND: &str = "dio-state";
}

impl FileFormat for EarlierUsage {
    const KIND: &str = "dio-usage";
}

impl FileFormat for EarlierHistory {
    const KIND: &str = "dio-history";
}

impl EarlierState {
    /// One for each backend, drained or not.
    pub(super) fn marks(&self) -> Vec<DrainMark> {
        self.router.backends.iter().map(EarlierBackend::mark).collect()
    }

    pub(super) fn owners(&self) -> Vec<Claim> {
        let of_backend = self.router.backends.iter().flat_map(|backend| {
            let holder = backend.mark().holder();
            let owners = backend.owners.iter().map(|&id| ClientId(id));
            let owners = owners.chain(std::iter::repeat(ClientId::UNNAMED));
            let claim =
                move |(&key, owner)| Claim::of_unknown_kind(ObjectKey(key), holder, owner, 0);
            backend.responses.iter().zip(owners).map(claim)
        });
        of_backend.collect()
    }
}

impl EarlierBackend {
    fn mark(&self) -> DrainMark {
        DrainMark { address: self.address.clone(), id: self.id.clone(), drained: self.drained }
    }
}

/// Takes in what is new in the files. They stay as they are.
pub(super) async fn import(gateway: &Gateway, state_file: &Path) -> Result<(), Unavailable> {
    let of_state = |state: EarlierState| Import {
        marks: Some(DrainMark::telling(state.marks())),
        backends: Some(
            state
                .added
                .iter()
                .map(|it| ([BACKEND, &it.id].concat(), serde_json::json!(it).to_string()))
                .collect(),
        ),
        owners: state.owners(),
        ..Import::default()
    };
    let of_usage =
        |it: EarlierUsage| Import { usage: Some((it.record, it.rows)), ..Import::default() };
    let of_history = |it: EarlierHistory| Import { events: it.events, ..Import::default() };
    import_file(gateway, state_file.into(), of_state).await?;
    import_file(gateway, usage_file(state_file), of_usage).await?;
    import_file(gateway, state_file.with_added_extension("history"), of_history).await
}

async fn import_file<T: FileFormat + Send + 'static>(
    gateway: &Gateway,
    path: PathBuf,
    facts_of: impl FnOnce(T) -> Import,
) -> Result<(), Unavailable> {
    let (shown, peeked) = (path.display().to_string(), path.clone());
    let note = format!("imported {}", path.file_name().unwrap_or_default().display());
    let Ok(Some(header)) = disk::run(move || first_line(&peeked)).await else { return Ok(()) };
    if gateway.facts.note::<String>(&note).await?.as_ref() == Some(&header) {
        return Ok(());
    }
    match tokio::task::spawn_blocking(move || T::read(&path)).await {
        Ok(Ok(Some(read))) => {
            gateway.facts.import(Import { file: Some((note, header)), ..facts_of(read) }).await?;
            log::info!("the facts in {shown} are now in the database too");
        }
        Ok(Err(why)) => {
            gateway.note(
                EventKind::Storage,
                Level::Error,
                &format!("{shown} is left out, because {why}"),
            );
        }
        Ok(Ok(None)) | Err(_) => {}
    }
    Ok(())
}

/// Call once the process that has `handed` over this usage has stepped down.
pub(super) async fn rewind(
    gateway: &Gateway,
    state_file: PathBuf,
    handed: EarlierUsage,
) -> Result<(), Unavailable> {
    let record = handed.record;
    let differences = move || {
        let file =
            EarlierUsage::read(&usage_file(&state_file)).ok()?.filter(|it| it.record == record)?;
        let place = |row: &UsageRow| (row.day, row.client.clone(), row.model.clone());
        let in_file =
            HashMap::<_, _>::from_iter(file.rows.iter().map(|row| (place(row), row.counts)));
        let differing = handed.rows.into_iter().filter_map(|row| {
            let counts = in_file.get(&place(&row)).copied().unwrap_or_default();
            (counts != row.counts).then_some(UsageRow { counts, ..row })
        });
        Some(differing.collect())
    };
    match tokio::task::spawn_blocking(differences).await {
        Ok(Some(rows)) => gateway.facts.rewind_import(record, rows).await,
        _ => Ok(()),
    }
}

/// A killed 0.6.0 leaves the file that it was writing, as `NAME[.usage|.history].HEX.tmp`.
pub(super) fn remove_temporaries(state_file: &Path) {
    let originals =
        [state_file.into(), usage_file(state_file), state_file.with_added_extension("history")];
    let is_temporary = |name: &str| {
        let parts = name.strip_suffix(".tmp").and_then(|name| name.rsplit_once('.'));
        parts.is_some_and(|(original, tag)| {
            tag.len() == 8
                && tag.bytes().all(|byte| byte.is_ascii_hexdigit())
                && originals.iter().any(|it| it.file_name().is_some_and(|it| it == original))
        })
    };
    for entry in fs::read_dir(disk::folder_of(state_file)).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_temporary) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn usage_file(state_file: &Path) -> PathBuf {
    state_file.with_added_extension("usage")
}

/// `None` if there is no such file. It is empty if the file cannot be read.
fn first_line(path: &Path) -> Option<String> {
    let mut line = String::new();
    if let Ok(file) = File::open(path) {
        let _ = BufReader::new(file.take(LONGEST_HEADER)).read_line(&mut line);
    }
    path.exists().then_some(line)
}
