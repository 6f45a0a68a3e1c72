//! What outlives a process: its facts, in the database, and what it has learned, in caches.

mod caches;
mod earlier;
mod file;
mod home;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use self::caches::CacheFile;
pub(super) use self::caches::SavedState;
pub(super) use self::earlier::EarlierUsage as OldUsage;
pub(super) use self::file::FileFormat;
use super::listen::sockets::Socket;
use crate::config::Settings;
use crate::disk;
use crate::facts::{self, DatabasePath, Import};
use crate::gateway::{AddedBackend, Gateway};
use crate::journal::{EventKind, Level};
use crate::routing::DrainMark;

pub(super) struct State {
    gateway: Arc<Gateway>,
    /// The first, after which default files are named.
    listener: Option<Socket>,
    /// For the facts while they need not last. `None` leaves them in memory.
    passing: Option<DatabasePath>,
    /// The `state_file` beside which dio 0.6.0's files have been taken in.
    imported: Mutex<Option<PathBuf>>,
    /// What a running 0.6.0 has handed over, until it has stepped down.
    handed_usage: Mutex<Option<OldUsage>>,
}

/// What the old process of an upgrade has passed on.
pub(super) struct Handed {
    pub(super) database: Option<DatabasePath>,
    pub(super) state: String,
    pub(super) history: String,
    /// From dio 0.6.0, whose facts are in no database.
    pub(super) usage: Option<OldUsage>,
    pub(super) added: Vec<AddedBackend>,
}

impl State {
    pub(super) fn new(
        gateway: &Arc<Gateway>,
        listener: Option<&Socket>,
        passing: Option<PathBuf>,
    ) -> io::Result<Self> {
        check_state_file(&gateway.settings())?;
        Ok(Self {
            gateway: gateway.clone(),
            listener: listener.cloned(),
            passing: passing.map(|path| DatabasePath { path, lasts: false }),
            imported: Mutex::default(),
            handed_usage: Mutex::default(),
        })
    }

    /// For a start with nothing to take over. What cannot be read shows in the status.
    pub(super) async fn load(&self) {
        let gateway = &self.gateway;
        self.remove_passing();
        if let Some(state_file) = &gateway.settings().state_file {
            earlier::remove_temporaries(state_file);
        }
        let settings = gateway.settings();
        let state_file = home::state_file(&settings, self.listener.as_ref()).ok().flatten();
        *gateway.storage.loss.lock() = state_file.as_deref().and_then(home::signs_of_loss);
        let by_default = state_file.filter(|_| settings.state_file.is_none());
        let neighbour = by_default.and_then(|it| home::neighbours(&it).pop());
        self.place().await;
        let marks = gateway.facts.marks().await.unwrap_or_default();
        gateway.load_entries().await;
        start_fleet(gateway, &gateway.added_backends()).await;
        let mut caches = self.state_file().map(|path| CacheFile::read(&path)).unwrap_or_default();
        caches.journal.events = gateway.facts.events().await.unwrap_or_default();
        caches.restore(gateway, marks.clone());
        if let Some(other) = neighbour {
            let other = other.with_extension("");
            let text = format!(
                "this address has no usage or owners yet; if the gateway has only moved, set state_file to {}",
                other.display()
            );
            gateway.note(EventKind::Storage, Level::Warn, &text);
        }
        *gateway.storage.saved_marks.lock().await = marks;
    }

    /// Call after [`start_fleet`]. It fails rather than lose a fact that the old process has.
    pub(super) async fn take_over(&self, handed: Handed) -> io::Result<()> {
        let (gateway, Handed { database, state, history, usage, added }) = (&self.gateway, handed);
        match database {
            // A failure shows in the status.
            Some(location) => drop(gateway.facts.move_to(location).await),
            None => self.remove_passing(),
        }
        self.place().await;
        let facts = earlier::EarlierState::decode(state.as_bytes()).map_err(|reason| {
            io::Error::other(format!("cannot take over the state ({reason}); restart instead"))
        })?;
        if let Some(OldUsage { record, rows }) = &usage {
            let import = Import {
                usage: Some((*record, rows.clone())),
                owners: facts.owners(),
                ..Import::default()
            };
            if let Err(error) = gateway.facts.import(import).await {
                return Err(io::Error::other(format!("cannot write the database: {error}")));
            }
        }
        let caches = CacheFile::decode(&state, &history);
        gateway.facts.add_events(caches.journal.events.clone());
        // The running process's marks stand. The database adds those of backends that it lacks.
        let (saved, mut marks) = (gateway.facts.marks().await.unwrap_or_default(), facts.marks());
        let is_absent = |mark: &&DrainMark| marks.iter().all(|it| it.holder() != mark.holder());
        let absent = Vec::from_iter(saved.iter().filter(is_absent).cloned());
        marks.extend(absent);
        caches.restore(gateway, DrainMark::telling(marks));
        gateway.load_entries().await;
        if usage.is_some() {
            gateway.set_added_backends(&added).await;
        }
        *self.handed_usage.lock() = usage;
        *gateway.storage.saved_marks.lock().await = saved;
        Ok(())
    }

    /// Call once the old process has stepped down. A failure shows in the status.
    pub(super) async fn finish_take_over(&self) {
        let _ = self.gateway.save_marks().await;
        let handed = self.handed_usage.lock().take();
        if let Some((handed, state_file)) = handed.zip(self.gateway.settings().state_file.clone()) {
            let _ = earlier::rewind(&self.gateway, state_file, handed).await;
        }
    }

    /// Moves the database to where the settings want it. Facts that have a lasting place keep it
    /// until another is named.
    pub(super) async fn place(&self) {
        let (gateway, settings) = (&self.gateway, self.gateway.settings());
        let (listener, configured) = (self.listener.clone(), settings.state_file.clone());
        let wanted =
            disk::run(move || home::state_file(&settings, listener.as_ref())).await.flatten();
        let current = gateway.facts.health().location;
        let lasting = current.clone().filter(|it| it.lasts);
        *gateway.storage.homeless.lock() =
            wanted.as_ref().err().filter(|_| lasting.is_none()).map(io::Error::to_string);
        let wanted = wanted.ok().flatten().map(|path| home::location(&path));
        let wanted = wanted.or(lasting).or_else(|| self.passing.clone());
        if let Some(location) = wanted.filter(|it| current.as_ref() != Some(it)) {
            // After a failure the database keeps trying, and that shows in the status.
            let _ = gateway.facts.move_to(location).await;
        }
        if let Some(path) = configured.filter(|it| self.imported.lock().as_ref() != Some(it))
            && earlier::import(gateway, &path).await.is_ok()
        {
            *self.imported.lock() = Some(path);
        }
        gateway.look_at_storage();
    }

    /// Whether [`State::place`] has been kept from something that it may do later.
    pub(super) fn is_unsettled(&self) -> bool {
        let configured = self.gateway.settings().state_file.clone();
        self.gateway.storage.homeless.lock().is_some()
            || (configured.is_some()
                && configured != *self.imported.lock()
                && self.gateway.facts.health().trouble.is_none())
    }

    /// A failure is logged.
    pub(super) async fn save_caches(&self) {
        if let Some(state_file) = self.state_file() {
            caches::save(self.gateway.clone(), state_file).await;
        }
    }

    /// Processes that have it open can go on using it.
    pub(super) fn remove_passing(&self) {
        self.passing.iter().for_each(|it| facts::remove(&it.path));
    }

    fn state_file(&self) -> Option<PathBuf> {
        home::state_file_at(&self.gateway.facts.health().location?)
    }
}

/// Resolves the configured backends, and those that were added over HTTP.
pub(super) async fn start_fleet(gateway: &Gateway, added: &[AddedBackend]) {
    let specs = added.iter().filter_map(|backend| {
        // One that cannot be used shows in the status.
        backend.spec(&gateway.settings()).ok()
    });
    gateway.fleet.restore_added(specs.collect());
    gateway.fleet.apply(&gateway.settings()).await;
}

/// A mistake in the config is better told at once than by what is lost.
pub(crate) fn check_state_file(settings: &Settings) -> io::Result<()> {
    let Some(path) = settings.state_file.as_ref().filter(|it| !home::location(it).path.exists())
    else {
        return Ok(());
    };
    home::check_writable(path).map_err(|error| {
        io::Error::new(error.kind(), format!("state_file {}: {error}", path.display()))
    })
}
