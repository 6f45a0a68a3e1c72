//! The access log: where it goes, and in which format.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use prometheus::IntCounter;

use super::log_writer::{LogOptions, LogWriter};
use super::{RequestRecord, access_line, console};
use crate::config::{LogFormat, LogTarget, Settings};

/// Short enough to follow with `tail -f`.
const BATCH_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct AccessLog {
    target: LogTarget,
    format: LogFormat,
    /// `None` when the log is off.
    writer: Option<Arc<LogWriter>>,
}

impl AccessLog {
    /// Keeps the writer of `current` if the target stays. Otherwise it may wait for a disk.
    pub(super) fn open(
        settings: &Settings,
        current: Option<&Self>,
        lost_lines: IntCounter,
    ) -> io::Result<Self> {
        let (target, format) = (settings.access_log.clone(), settings.access_log_format);
        if let Some(current) = current.filter(|current| current.target == target) {
            return Ok(Self { target, format, writer: current.writer.clone() });
        }
        let on_failure = |error: &io::Error| log::error!("cannot write the access log: {error}");
        let options =
            LogOptions { name: "access-log", batch_pause: BATCH_PAUSE, lost_lines, on_failure };
        let writer = open_file(&target)?.map(|file| LogWriter::start(file, options)).transpose()?;
        Ok(Self { target, format, writer: writer.map(Arc::new) })
    }

    pub(super) fn write(&self, record: &RequestRecord<'_>) {
        thread_local!(static LINE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let Some(writer) = &self.writer else { return };
        LINE.with_borrow_mut(|line| {
            line.clear();
            access_line::write(line, self.format, SystemTime::now(), record);
            writer.push(line);
        });
    }

    pub(super) fn reopen(&self) -> io::Result<()> {
        if let Some((writer, file)) = self.writer.as_ref().zip(open_file(&self.target)?) {
            writer.switch_to(file);
        }
        Ok(())
    }

    pub(super) fn flush(&self) {
        self.writer.as_ref().inspect(|writer| writer.flush());
    }
}

fn open_file(target: &LogTarget) -> io::Result<Option<File>> {
    match target {
        LogTarget::Off => Ok(None),
        LogTarget::Stderr => console::duplicate(io::stderr()).map(Some),
        LogTarget::File(path) => {
            let file = File::options().append(true).create(true).mode(0o640).open(path);
            file.map(Some).map_err(|error| {
                io::Error::new(error.kind(), format!("access log {}: {error}", path.display()))
            })
        }
    }
}
