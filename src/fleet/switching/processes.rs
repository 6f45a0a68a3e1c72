//! The processes that dio keeps for `run`, and what it leaves on disk for its next process.
//!
//! | File, named after the engine's address | Holds |
//! |---|---|
//! | `.out` | A named pipe with its output. It has a writer for as long as the engine has a process. |
//! | `.pid` | Its process group |
//! | `.json` | The gateway that started it, its id, devices, model and recipe. Each process that may have a request there holds a shared lock on it. |
//! | `.starting`, `.waking-*`, `.reload` | Nothing: each is an [`EngineNote`](super::notes::EngineNote) |
//!
//! The engine has the pipe open for reading too, so it outlives a gateway that crashes. Each
//! process of a gateway holds a shared lock on `GATEWAY.lock`, and the last to leave ends them all.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use super::hook::shell;
use super::process::{Process, ProcessRecord};
use crate::config::{BackendSpec, ShellCommand, Target};
use crate::routing::{Backend, Sight};

/// Runs `$1` and outlasts it, to tell how it ended and to end what it has left behind. The further
/// descriptor keeps the pipe open for a command that sends its output elsewhere.
const KEEPER: &str = r#"exec 3>&1
echo $$ >"$2" || exit
trap 'printf "\nexit status %s\n" $? >&3; kill -KILL 0' EXIT
trap 'status=$?; wait; exit $status' TERM
dio_run=$1; set --
eval "$dio_run" && wait"#;

#[derive(Default)]
pub(crate) struct Processes {
    /// The folder, which gateways may share, and this gateway's name.
    home: OnceLock<(PathBuf, String)>,
    /// `None` until the folder is needed.
    lock: Mutex<Option<File>>,
    is_closed: AtomicBool,
    /// By the name of their files.
    known: Mutex<HashMap<String, Arc<Process>>>,
}

impl Processes {
    pub(crate) fn set_home(&self, folder: PathBuf, gateway: String) {
        let _ = self.home.set((folder, gateway));
    }

    /// Blocks while the last process of an earlier gateway still ends its engines.
    pub(in crate::fleet) fn open(&self, is_needed: bool) -> io::Result<()> {
        let Some((folder, gateway)) = self.home.get() else { return Ok(()) };
        if self.lock.lock().is_some() || !(is_needed || folder.exists()) {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let found = folder.symlink_metadata()?;
        if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & 0o077 != 0 {
            return Err(io::Error::other(format!("{} is not a private folder", folder.display())));
        }
        let lock = File::create(folder.join(format!("{gateway}.lock")))?;
        lock.lock_shared()?;
        *self.lock.lock() = Some(lock);
        Ok(())
    }

    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        self.lock.lock().as_ref().and(self.home.get()).map(|(folder, _)| folder.join(name))
    }

    /// The one that runs, or that has ended since the last start. Another process may have begun it.
    pub(super) fn of(&self, backend: &Arc<Backend>) -> Option<Arc<Process>> {
        let process = self.find(&name_of(&backend.member().spec), &backend.id, Some(backend))?;
        process.claim(backend);
        Some(process)
    }

    /// Gives up the claims of backends that have left, once their requests have ended.
    pub(super) fn release_others_than(&self, backends: &[Arc<Backend>]) {
        for process in self.known.lock().values() {
            process.release_unless_among(backends);
        }
    }

    /// Whether the one that it knew of has ended unasked. It reads no file.
    pub(in crate::fleet) fn has_exited(&self, spec: &BackendSpec) -> bool {
        self.known.lock().get(&name_of(spec)).is_some_and(|it| it.exit().is_some())
    }

    /// What there is to report if its process was started for something else than it is now.
    pub(super) fn mismatch(&self, backend: &Arc<Backend>) -> Option<Sight> {
        let spec = &backend.member().spec;
        let recipe = spec.recipe()?;
        let record = ProcessRecord::read(&self.of(backend).filter(|it| it.runs())?.record_path())?;
        match self.is_own(&record) {
            true => (record.recipe != Some(recipe)).then_some(Sight::Outdated),
            false => (record.model.as_ref() != spec.models.first()).then_some(Sight::OtherModel),
        }
    }

    fn is_own(&self, record: &ProcessRecord) -> bool {
        self.home.get().is_some_and(|(_, gateway)| *gateway == record.gateway)
    }

    fn find(&self, name: &str, id: &str, backend: Option<&Arc<Backend>>) -> Option<Arc<Process>> {
        let known = self.known.lock().get(name).cloned();
        match known {
            Some(process) if process.runs() => Some(process),
            ended => self.adopt(name, id, backend).ok().flatten().or(ended),
        }
    }

    /// `None` if the pipe has no writer.
    fn adopt(
        &self,
        name: &str,
        id: &str,
        backend: Option<&Arc<Backend>>,
    ) -> io::Result<Option<Arc<Process>>> {
        let Some(path) = self.path(name) else { return Ok(None) };
        let without_waiting = OFlags::NONBLOCK.bits() as i32;
        let mut pipe = File::options()
            .read(true)
            .custom_flags(without_waiting)
            .open(path.with_extension("out"))?;
        let mut first = vec![0];
        match pipe.read(&mut first) {
            Ok(0) => return Ok(None),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => first.clear(),
            Err(error) => return Err(error),
        }
        let source = AsyncReadExt::chain(io::Cursor::new(first), Receiver::from_file(pipe)?);
        let process = Process::follow(path, id, backend, source);
        self.known.lock().insert(name.into(), process.clone());
        Ok(Some(process))
    }

    pub(super) fn start(&self, backend: &Arc<Backend>, command: &ShellCommand) -> io::Result<()> {
        let spec = &backend.member().spec;
        let name = name_of(spec);
        let (Some(path), Some((_, gateway))) = (self.path(&name), self.home.get()) else {
            return Err(io::Error::other(
                "`run` needs a private folder for the gateway; set runtime_dir",
            ));
        };
        if self.is_closed.load(Relaxed) {
            return Err(io::Error::other("the gateway is stopping"));
        }
        let record = ProcessRecord {
            gateway: gateway.clone(),
            id: spec.id.clone(),
            devices: spec.devices.clone(),
            model: spec.models.first().cloned(),
            recipe: spec.recipe(),
        };
        fs::write(path.with_extension("json"), serde_json::to_vec(&record)?)?;
        let (out, pid) = (path.with_extension("out"), path.with_extension("pid"));
        let _ = [&out, &pid].map(fs::remove_file);
        mkfifoat(CWD, &out, Mode::RUSR | Mode::WUSR)?;
        let pipe = File::options().read(true).write(true).open(&out)?;
        let process = self.adopt(&name, &spec.id, Some(backend))?;
        let keeper = shell(KEEPER, command, spec, pipe.into())
            .and_then(|mut it| it.args(["sh", &command.text]).arg(pid).spawn());
        let mut keeper = keeper.inspect_err(|_| process.iter().for_each(|it| it.expect_end()))?;
        tokio::spawn(async move { keeper.wait().await });
        Ok(())
    }

    /// This gateway's that run, but for those of these backends.
    pub(super) fn others_than(
        &self,
        backends: &[Arc<Backend>],
    ) -> Vec<(ProcessRecord, Arc<Process>)> {
        let Some(folder) = self.path("") else { return Vec::new() };
        let spared = LazyCell::new(|| {
            HashSet::<_>::from_iter(backends.iter().map(|it| name_of(&it.member().spec)))
        });
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let read = |path: PathBuf| {
            let name = path.file_name()?.to_str()?.strip_suffix(".json")?.to_owned();
            let record = (!spared.contains(&name)).then(|| ProcessRecord::read(&path))??;
            let record = Some(record).filter(|it| self.is_own(it))?;
            let process = self.find(&name, &record.id, None).filter(|it| it.runs());
            if process.is_none() {
                let _ = ["json", "out", "pid"]
                    .map(|extension| fs::remove_file(path.with_extension(extension)));
                self.known.lock().remove(&name);
            }
            Some((record, process?))
        };
        paths.filter_map(read).collect()
    }

    /// It starts no more. Returns whether it was the last process of its gateway.
    pub(super) fn leave(&self) -> bool {
        self.is_closed.store(true, Relaxed);
        self.lock
            .lock()
            .as_ref()
            .is_some_and(|lock| lock.unlock().is_ok() && lock.try_lock().is_ok())
    }
}

/// What the files of its engine are called.
pub(super) fn name_of(spec: &BackendSpec) -> String {
    let place = match &spec.address.target {
        Target::Tcp { host, port } => format!("{host}:{port}"),
        Target::Unix(path) => path.display().to_string(),
    };
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(place.as_bytes()))
}
