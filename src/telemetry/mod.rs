//! What the gateway says about the requests that it served: Prometheus metrics and the access log.

mod access_line;
mod log_writer;
mod metrics;
mod record;
mod totals;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use arc_swap::ArcSwapOption;
use prometheus::proto::MetricFamily;

use crate::config::{LogFormat, Settings};
use log_writer::LogWriter;
use metrics::Metrics;
pub(crate) use record::{Outcome, RequestRecord};
pub(crate) use totals::Totals;

pub(crate) struct Telemetry {
    metrics: Metrics,
    access_log: ArcSwapOption<AccessLog>,
}

struct AccessLog {
    format: LogFormat,
    writer: Arc<LogWriter>,
}

impl Telemetry {
    /// Fails when the access log cannot be opened.
    pub(crate) fn new(settings: &Settings) -> io::Result<Self> {
        let metrics = Metrics::new().map_err(io::Error::other)?;
        let telemetry = Self { metrics, access_log: ArcSwapOption::empty() };
        telemetry.reconfigure(settings)?;
        Ok(telemetry)
    }

    /// Counts and logs a request that has ended. It never waits for I/O.
    pub(crate) fn record(&self, record: &RequestRecord<'_>) {
        thread_local!(static LINE: RefCell<String> = const { RefCell::new(String::new()) });
        self.metrics.record(record);
        if let Some(log) = &*self.access_log.load() {
            LINE.with_borrow_mut(|line| {
                line.clear();
                access_line::write(line, log.format, SystemTime::now(), record);
                if !log.writer.push(line) {
                    self.metrics.count_dropped_line();
                }
            });
        }
    }

    /// Counts an attempt on `backend` that failed and was followed by another.
    pub(crate) fn retry(&self, backend: &str, reason: &'static str) {
        self.metrics.count_retry(backend, reason);
    }

    /// Counts a reload or an upgrade.
    pub(crate) fn change(&self, kind: &'static str, succeeded: bool) {
        self.metrics.count_change(kind, succeeded);
    }

    /// Applies the access-log settings. On an error the old ones stay.
    pub(crate) fn reconfigure(&self, settings: &Settings) -> io::Result<()> {
        let writer = match &*self.access_log.load() {
            _ if settings.access_log == "off" => None,
            Some(log) if log.writer.target() == settings.access_log => Some(log.writer.clone()),
            _ => Some(Arc::new(LogWriter::open(&settings.access_log)?)),
        };
        let format = settings.access_log_format;
        self.access_log.store(writer.map(|writer| Arc::new(AccessLog { format, writer })));
        Ok(())
    }

    /// Opens the access log again by its name, after it was rotated.
    pub(crate) fn reopen_logs(&self) -> io::Result<()> {
        self.access_log.load_full().map_or(Ok(()), |log| log.writer.reopen())
    }

    /// Waits, for a bounded time, until every line so far is written.
    pub(crate) fn flush(&self) {
        if let Some(log) = self.access_log.load_full() {
            log.writer.flush();
        }
    }

    /// Drops the series of backends that are gone.
    pub(crate) fn retain_backends(&self, is_current: impl Fn(&str) -> bool) {
        self.metrics.retain_backends(&is_current);
    }

    /// The counters and histograms. Gauges are read from the router when they are asked for.
    pub(crate) fn gather(&self) -> Vec<MetricFamily> {
        self.metrics.gather()
    }

    /// The totals of the whole gateway, and of each backend.
    pub(crate) fn totals(&self) -> (Totals, HashMap<String, Totals>) {
        totals::sum(&self.gather())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logging_to(path: &std::path::Path) -> Settings {
        Settings { access_log: path.display().to_string(), ..Settings::default() }
    }

    #[test]
    fn a_rotated_log_is_reopened_and_loses_no_line() {
        let dir = tempfile::tempdir().unwrap();
        let (path, rotated) = (dir.path().join("access.log"), dir.path().join("access.log.1"));
        let telemetry = Telemetry::new(&logging_to(&path)).unwrap();
        telemetry.record(&RequestRecord { id: "before", ..RequestRecord::default() });
        telemetry.flush();
        std::fs::rename(&path, &rotated).unwrap();
        telemetry.reopen_logs().unwrap();
        telemetry.record(&RequestRecord { id: "after", ..RequestRecord::default() });
        telemetry.flush();
        for (file, id) in [(rotated, "id=before"), (path, "id=after")] {
            let text = std::fs::read_to_string(file).unwrap();
            assert!(text.contains(id) && text.lines().count() == 1, "{text}");
        }
    }

    #[test]
    fn a_log_that_cannot_be_opened_leaves_the_old_one() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("access.log");
        let telemetry = Telemetry::new(&logging_to(&path)).unwrap();
        let error = telemetry.reconfigure(&logging_to(&dir.path().join("no/such"))).unwrap_err();
        assert!(error.to_string().contains("no/such"));
        telemetry.record(&RequestRecord::default());
        telemetry.flush();
        assert_eq!(std::fs::read_to_string(path).unwrap().lines().count(), 1);
    }
}
