//! Writes log lines from a thread of its own, so that a slow disk or a full pipe stalls nothing else.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

/// Past this backlog, lines are dropped and counted. About 50,000 access lines.
const BACKLOG_BYTES: usize = 16 << 20;
/// The longest that a flush waits for a log that moves, and for one write that does not return. A
/// working log takes milliseconds.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);
const STUCK_AFTER: Duration = Duration::from_millis(500);
/// A pipe keeps writes up to this size whole when two processes share it, as in an upgrade.
const PIPE_BUF: usize = 4096;
/// An appended write to a file is whole at any size; this one keeps each write short.
const FILE_CHUNK: usize = 1 << 20;

pub(super) struct LogWriter(Arc<LogShared>);

struct LogShared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    lost_lines: IntCounter,
}

struct Backlog {
    lines: Vec<u8>,
    file: Arc<File>,
    /// When the write that is under way began.
    writing_since: Option<Instant>,
    closed: bool,
}

pub(super) struct LogOptions {
    /// Of the thread.
    pub(super) name: &'static str,
    /// Lines gather for this long, so that few of their writers pay for waking the thread.
    pub(super) batch_pause: Duration,
    /// Counts the lines that were dropped, or could not be written.
    pub(super) lost_lines: IntCounter,
    /// Called for the first of a run of failures.
    pub(super) on_failure: fn(&io::Error),
}

impl LogWriter {
    pub(super) fn start(file: File, options: LogOptions) -> io::Result<Self> {
        let writer = Self::without_thread(file, options.lost_lines.clone());
        let shared = writer.0.clone();
        std::thread::Builder::new()
            .name(options.name.into())
            .spawn(move || shared.run(&options))?;
        Ok(writer)
    }

    fn without_thread(file: File, lost_lines: IntCounter) -> Self {
        let backlog =
            Backlog { lines: Vec::new(), file: file.into(), writing_since: None, closed: false };
        Self(Arc::new(LogShared { backlog: backlog.into(), changed: Condvar::new(), lost_lines }))
    }

    pub(super) fn switch_to(&self, file: File) {
        // Closing the old one may wait for its disk, so that happens outside the lock.
        let old = std::mem::replace(&mut self.0.backlog.lock().file, file.into());
        drop(old);
    }

    /// Takes whole lines, and never waits for I/O.
    pub(super) fn push(&self, lines: &[u8]) {
        let mut backlog = self.0.backlog.lock();
        let waiting = backlog.lines.len();
        if waiting >= BACKLOG_BYTES {
            return self.0.count_lost(lines);
        }
        backlog.lines.extend_from_slice(lines);
        drop(backlog);
        if waiting == 0 {
            self.0.changed.notify_all();
        }
    }

    /// Waits until every line so far is written, unless the log is stuck or slow.
    pub(super) fn flush(&self) {
        let (limit, mut backlog) = (Instant::now() + FLUSH_LIMIT, self.0.backlog.lock());
        while backlog.writing_since.is_some() || !backlog.lines.is_empty() {
            let now = Instant::now();
            let deadline = limit.min(backlog.writing_since.unwrap_or(now) + STUCK_AFTER);
            if deadline <= now {
                return;
            }
            self.0.changed.wait_until(&mut backlog, deadline);
        }
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        self.0.backlog.lock().closed = true;
        self.0.changed.notify_all();
    }
}

impl LogShared {
    fn run(&self, options: &LogOptions) {
        let (mut batch, mut failing, mut ends_mid_line) = (Vec::new(), false, false);
        while let Some(file) = self.next_batch(&mut batch) {
            // A line that a full disk cut short must not swallow the next.
            if ends_mid_line && (&*file).write_all(b"\n").is_ok() {
                ends_mid_line = false;
            }
            let mut rest = &batch[..];
            let result = self.write(&file, &mut rest);
            if let Err(error) = &result {
                self.count_lost(rest);
                let written = &batch[..batch.len() - rest.len()];
                ends_mid_line |= written.last().is_some_and(|&byte| byte != b'\n');
                if !failing {
                    (options.on_failure)(error);
                }
            }
            failing = result.is_err();
            batch.clear();
            self.backlog.lock().writing_since = None;
            self.changed.notify_all();
            std::thread::sleep(options.batch_pause);
        }
    }

    /// `None` once the writer is gone and nothing is left.
    fn next_batch(&self, batch: &mut Vec<u8>) -> Option<Arc<File>> {
        let mut backlog = self.backlog.lock();
        self.changed.wait_while(&mut backlog, |it| it.lines.is_empty() && !it.closed);
        std::mem::swap(&mut backlog.lines, batch);
        backlog.writing_since = Some(Instant::now());
        (!batch.is_empty()).then(|| backlog.file.clone())
    }

    /// Leaves in `rest` what was not written.
    fn write(&self, mut file: &File, rest: &mut &[u8]) -> io::Result<()> {
        let chunk = if file.metadata()?.is_file() { FILE_CHUNK } else { PIPE_BUF };
        while !rest.is_empty() {
            let window = &rest[..rest.len().min(chunk)];
            let end = memchr::memrchr(b'\n', window).map_or(window.len(), |at| at + 1);
            match file.write(&window[..end]) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => *rest = &rest[written..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
            self.backlog.lock().writing_since = Some(Instant::now());
        }
        Ok(())
    }

    fn count_lost(&self, lines: &[u8]) {
        self.lost_lines.inc_by(memchr::memchr_iter(b'\n', lines).count() as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_writer_costs_lines_and_not_memory() {
        let lost = IntCounter::new("lost", "lost").unwrap();
        let stuck = LogWriter::without_thread(tempfile::tempfile().unwrap(), lost.clone());
        let line = "x".repeat((1 << 20) - 1) + "\n";
        (0..100).for_each(|_| stuck.push(line.as_bytes()));
        assert_eq!(stuck.0.backlog.lock().lines.len(), BACKLOG_BYTES);
        assert_eq!(lost.get(), 100 - (BACKLOG_BYTES >> 20) as u64);
    }
}
