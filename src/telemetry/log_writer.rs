//! Writes log lines from a thread of its own, so that a slow disk or a full pipe stalls no request.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Past this backlog, lines are dropped and counted.
const BACKLOG_BYTES: usize = 16 << 20;
/// Lines gather for this long, so that few requests pay for waking the thread.
const BATCH_PAUSE: Duration = Duration::from_millis(20);
const FLUSH_LIMIT: Duration = Duration::from_secs(2);
/// A pipe keeps writes up to this size whole when two processes share it, as in an upgrade.
const PIPE_BUF: usize = 4096;

pub(super) struct LogWriter {
    target: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    /// `None` is standard error.
    file: Option<Arc<File>>,
    writing: bool,
    closed: bool,
}

impl LogWriter {
    /// `target` is `stderr` or a file.
    pub(super) fn open(target: &str) -> io::Result<Self> {
        let writer = Self { target: target.into(), shared: Arc::default() };
        writer.reopen()?;
        let shared = writer.shared.clone();
        std::thread::Builder::new().name("access-log".into()).spawn(move || shared.run())?;
        Ok(writer)
    }

    pub(super) fn target(&self) -> &str {
        &self.target
    }

    pub(super) fn reopen(&self) -> io::Result<()> {
        if self.target != "stderr" {
            let file = File::options().append(true).create(true).mode(0o640).open(&self.target);
            let file = file.map_err(|error| {
                io::Error::new(error.kind(), format!("access log {}: {error}", self.target))
            })?;
            self.shared.state.lock().file = Some(Arc::new(file));
        }
        Ok(())
    }

    /// False when the line was dropped.
    pub(super) fn push(&self, line: &str) -> bool {
        let mut state = self.shared.state.lock();
        let backlog = state.lines.len();
        if backlog >= BACKLOG_BYTES {
            return false;
        }
        state.lines.extend_from_slice(line.as_bytes());
        drop(state);
        if backlog == 0 {
            self.shared.changed.notify_all();
        }
        true
    }

    pub(super) fn flush(&self) {
        let busy = |state: &mut State| state.writing || !state.lines.is_empty();
        self.shared.changed.wait_while_for(&mut self.shared.state.lock(), busy, FLUSH_LIMIT);
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.changed.notify_all();
    }
}

impl Shared {
    fn run(&self) {
        let mut batch = Vec::new();
        let mut failing = false;
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.lines.is_empty() && !state.closed);
            if state.lines.is_empty() {
                return;
            }
            std::mem::swap(&mut state.lines, &mut batch);
            state.writing = true;
            let file = state.file.clone();
            drop(state);

            let result = match file {
                Some(file) => (&*file).write_all(&batch),
                None => write_whole_lines(&mut io::stderr(), &batch),
            };
            if let (Err(error), false) = (&result, failing) {
                log::error!("cannot write the access log: {error}");
            }
            failing = result.is_err();
            batch.clear();
            self.state.lock().writing = false;
            self.changed.notify_all();
            std::thread::sleep(BATCH_PAUSE);
        }
    }
}

fn write_whole_lines(out: &mut impl Write, mut lines: &[u8]) -> io::Result<()> {
    while !lines.is_empty() {
        let window = &lines[..lines.len().min(PIPE_BUF)];
        let end = memchr::memrchr(b'\n', window).map_or(window.len(), |at| at + 1);
        out.write_all(&lines[..end])?;
        lines = &lines[end..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_writer_costs_lines_and_not_memory() {
        let stuck = LogWriter { target: "stderr".into(), shared: Arc::default() };
        let line = "x".repeat(1 << 20);
        assert_eq!((0..100).filter(|_| stuck.push(&line)).count(), BACKLOG_BYTES >> 20);
    }
}
