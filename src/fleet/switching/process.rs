//! One engine's process: following it, claiming it and ending it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::sync::watch;
use tokio::time::timeout;

use super::output::EngineOutput;
use crate::routing::{Backend, SwitchFailure};

/// From TERM to KILL.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct Process {
    /// Without an extension.
    path: PathBuf,
    pub(super) output: EngineOutput,
    has_ended: watch::Sender<bool>,
    /// How it ended, unless that was asked for or has been told.
    exit: Mutex<Option<SwitchFailure>>,
    is_told_to_end: AtomicBool,
    /// `None` for one that an earlier process of the gateway had a backend for.
    pub(super) backend: Option<Arc<Backend>>,
    /// The lock on its record, and the backend for which it was taken.
    claim: Mutex<Option<(File, Arc<Backend>)>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ProcessRecord {
    pub(super) gateway: String,
    pub(super) id: String,
    pub(super) devices: Vec<String>,
    pub(super) model: Option<String>,
    pub(super) recipe: Option<u64>,
}

impl ProcessRecord {
    pub(super) fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }
}

impl Process {
    /// It counts as running until `source`, its output, ends.
    pub(super) fn follow(
        path: PathBuf,
        id: &str,
        backend: Option<&Arc<Backend>>,
        source: impl AsyncRead + Send + Unpin + 'static,
    ) -> Arc<Self> {
        let process = Arc::new(Self {
            path,
            output: EngineOutput::default(),
            has_ended: watch::Sender::new(false),
            exit: Mutex::default(),
            is_told_to_end: AtomicBool::new(false),
            backend: backend.cloned(),
            claim: Mutex::default(),
        });
        let (followed, id) = (process.clone(), id.to_owned());
        tokio::spawn(async move {
            followed.output.follow(&id, source).await;
            followed.note_end();
        });
        process
    }

    pub(super) fn record_path(&self) -> PathBuf {
        self.path.with_extension("json")
    }

    pub(super) fn claim(&self, backend: &Arc<Backend>) {
        let mut claim = self.claim.lock();
        let lock = || File::open(self.record_path()).ok().filter(|it| it.try_lock_shared().is_ok());
        let file = claim.take().map(|(file, _)| file).or_else(lock);
        *claim = file.map(|file| (file, backend.clone()));
    }

    /// A backend that has left keeps its claim until its requests have ended.
    pub(super) fn release_unless_among(&self, backends: &[Arc<Backend>]) {
        self.claim.lock().take_if(|(_, backend)| {
            backend.own_requests() == 0 && !backends.iter().any(|it| it.is(backend))
        });
    }

    /// Whether any process of any gateway has a backend for it, or still a request there.
    pub(super) fn is_claimed(&self) -> bool {
        File::open(self.record_path()).is_ok_and(|it| it.try_lock().is_err())
    }

    pub(super) fn runs(&self) -> bool {
        !*self.has_ended.borrow()
    }

    pub(super) fn exit(&self) -> Option<SwitchFailure> {
        self.exit.lock().clone()
    }

    pub(super) fn take_exit(&self) -> Option<SwitchFailure> {
        self.exit.lock().take()
    }

    /// Returns whether it has ended by then.
    pub(super) async fn ends_within(&self, limit: Duration) -> bool {
        timeout(limit, self.has_ended.subscribe().wait_for(|has_ended| *has_ended)).await.is_ok()
    }

    pub(super) fn is_ending(&self) -> bool {
        self.is_told_to_end.load(Relaxed)
    }

    pub(super) fn expect_end(&self) {
        self.is_told_to_end.store(true, Relaxed);
    }

    /// Returns whether it has ended.
    pub(super) async fn end(&self) -> bool {
        self.expect_end();
        for signal in [Signal::TERM, Signal::KILL] {
            let pid = fs::read_to_string(self.path.with_extension("pid")).unwrap_or_default();
            // To `kill`, a group of 1 is every process.
            let group =
                pid.trim().parse().ok().filter(|&pid: &i32| pid > 1).and_then(Pid::from_raw);
            if let Some(group) = group.filter(|_| self.runs()) {
                let _ = kill_process_group(group, signal);
            }
            if self.ends_within(GRACE).await {
                return true;
            }
        }
        false
    }

    fn note_end(&self) {
        let status = self.output.take_last("exit status ").filter(|it| it.parse::<u8>().is_ok());
        let cause = status.map_or("its process has ended".into(), |it| {
            format!("its process ended with status {it}")
        });
        if !self.is_told_to_end.load(Relaxed) {
            *self.exit.lock() = Some(SwitchFailure { cause, output: self.output.tail() });
        }
        self.has_ended.send_replace(true);
    }
}
