//! The process's standard error and output, written so that a full pipe blocks no thread.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::Duration;

use prometheus::IntCounter;

use super::log_writer::{LogOptions, LogWriter};

static CONSOLE: OnceLock<Console> = OnceLock::new();

struct Console {
    errors: LogWriter,
    output: LogWriter,
    lost_lines: IntCounter,
}

/// Standard error, for a logger. Each write must be whole lines.
pub(crate) struct ErrorStream(&'static Console);

impl Write for ErrorStream {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.errors.push(lines);
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn start() -> io::Result<ErrorStream> {
    let help = "Lines of the gateway's own log that were dropped, or could not be written.";
    let lost_lines = IntCounter::new("dio_log_dropped_total", help).map_err(io::Error::other)?;
    let writer = |name, file| {
        let (batch_pause, lost_lines) = (Duration::ZERO, lost_lines.clone());
        // There is nowhere left to report a failure.
        LogWriter::start(file, LogOptions { name, batch_pause, lost_lines, on_failure: |_| {} })
    };
    let errors = writer("stderr", duplicate(io::stderr())?)?;
    let output = writer("stdout", duplicate(io::stdout())?)?;
    Ok(ErrorStream(CONSOLE.get_or_init(|| Console { errors, output, lost_lines })))
}

/// The standard library's own handles have a lock, which a stuck write would keep.
pub(super) fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Prints whole lines on standard output, after all that has been logged. It waits as [`flush`] does.
pub(crate) fn print(lines: &str) {
    if let Some(console) = CONSOLE.get() {
        console.errors.flush();
        console.output.push(lines.as_bytes());
        console.output.flush();
    }
}

/// Waits, for a bounded time, until all that has been logged is written.
pub(crate) fn flush() {
    CONSOLE.get().inspect(|console| console.errors.flush());
}

/// `None` in a program that has a logger of its own.
pub(super) fn lost_lines() -> Option<IntCounter> {
    CONSOLE.get().map(|console| console.lost_lines.clone())
}
