//! What the gateway says about the requests that it served: Prometheus metrics and the access log.

mod access_line;
mod access_log;
mod by_client;
mod collector;
pub(crate) mod console;
mod log_writer;
mod metrics;
mod record;
mod tracing;

use std::io;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use prometheus::proto::MetricFamily;

use crate::config::Settings;
use crate::model::Totals;
pub(crate) use access_line::push_ip;
use access_log::AccessLog;
use by_client::ByClient;
use collector::Collector;
use metrics::{LabelTest, Metrics};
pub(crate) use record::{PLAIN, RequestRecord};
use tracing::Tracing;
pub(crate) use tracing::{AttemptTrace, RequestSpan};

pub(crate) struct Telemetry {
    pub(crate) by_client: ByClient,
    pub(crate) tracing: Option<Tracing>,
    metrics: Metrics,
    collector: Mutex<Collector>,
    access_log: ArcSwap<AccessLog>,
}

impl Telemetry {
    /// Fails when the access log cannot be opened.
    pub(crate) fn new(settings: &Settings) -> io::Result<Self> {
        let metrics = Metrics::new().map_err(io::Error::other)?;
        let access_log = AccessLog::open(settings, None, metrics.dropped_lines())?;
        Ok(Self {
            by_client: ByClient::default(),
            tracing: Tracing::from_environment(),
            metrics,
            collector: Mutex::default(),
            access_log: ArcSwap::from_pointee(access_log),
        })
    }

    /// Counts and logs a request that has ended. It never waits for I/O.
    pub(crate) fn record(&self, record: &RequestRecord<'_>) {
        self.collector.lock().add(record, &self.metrics);
        self.access_log.load().write(record);
    }

    /// Counts an attempt on `backend` that failed and was followed by another.
    pub(crate) fn retry(&self, backend: &str, reason: &'static str) {
        self.metrics.count_retry(backend, reason);
        self.collector.lock().totals.retried += 1;
    }

    /// Counts a reload or an upgrade.
    pub(crate) fn change(&self, kind: &'static str, succeeded: bool) {
        self.metrics.count_change(kind, succeeded);
    }

    /// Of the access log.
    pub(crate) fn lost_lines(&self) -> u64 {
        self.metrics.dropped_lines().get()
    }

    /// The access log that `settings` ask for, not yet in use. It may wait for a disk.
    pub(crate) fn open_log(&self, settings: &Settings) -> io::Result<AccessLog> {
        AccessLog::open(settings, Some(&self.access_log.load_full()), self.metrics.dropped_lines())
    }

    pub(crate) fn use_log(&self, log: AccessLog) {
        self.access_log.store(log.into());
    }

    /// Opens the access log again by its name, after it was rotated. It may wait for a disk.
    pub(crate) fn reopen_logs(&self) -> io::Result<()> {
        self.access_log.load_full().reopen()
    }

    /// Waits, for a bounded time, until every line and span so far is out. No span is sent after it.
    pub(crate) fn flush(&self) {
        self.tracing.iter().for_each(Tracing::flush);
        self.access_log.load_full().flush();
    }

    /// Drops the series with a label whose value names something that is gone.
    pub(crate) fn retain(&self, exists: &[LabelTest<'_>]) {
        self.collector.lock().flush(&self.metrics);
        self.metrics.retain(exists);
    }

    /// The counters and histograms. Gauges are read from the router when they are asked for.
    pub(crate) fn gather(&self) -> Vec<MetricFamily> {
        self.collector.lock().flush(&self.metrics);
        self.metrics.gather()
    }

    /// Of the whole gateway, but for `sent`, which the router counts.
    pub(crate) fn totals(&self) -> Totals {
        self.collector.lock().totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logging_to(path: &std::path::Path) -> Settings {
        Settings { access_log: crate::config::LogTarget::File(path.into()), ..Settings::default() }
    }

    fn without_log() -> Telemetry {
        let settings =
            Settings { access_log: crate::config::LogTarget::Off, ..Settings::default() };
        Telemetry::new(&settings).unwrap()
    }

    fn text(telemetry: &Telemetry) -> String {
        prometheus::TextEncoder::new().encode_to_string(&telemetry.gather()).unwrap()
    }

    #[test]
    fn each_scrape_has_every_request_once() {
        let telemetry = without_log();
        let (backend, model, output_tokens) = (Some("b"), Some("m"), Some(7));
        let record = RequestRecord { backend, model, output_tokens, ..RequestRecord::default() };
        for requests in [2, 4] {
            (0..2).for_each(|_| telemetry.record(&record));
            for page in [text(&telemetry), text(&telemetry)] {
                for line in [
                    format!(r#"model="m",outcome="ok",pool="",route=""}} {requests}"#),
                    format!(r#"kind="output",model="m",pool=""}} {}"#, 7 * requests),
                    format!(
                        r#"duration_seconds_count{{backend="b",model="m",pool=""}} {requests}"#
                    ),
                ] {
                    assert!(page.lines().any(|it| it.ends_with(&line)), "{line} in {page}");
                }
                assert!(!page.contains("cached\"") && !page.contains("first_token"), "{page}");
            }
        }
    }

    #[test]
    fn a_removed_backend_or_model_takes_its_series_along() {
        let telemetry = without_log();
        for name in ["stays", "leaves"] {
            telemetry.record(&RequestRecord { backend: Some(name), ..Default::default() });
            telemetry.retry(name, "connect");
            telemetry.record(&RequestRecord {
                model: Some(name),
                resumes: 1,
                ..Default::default()
            });
        }
        telemetry
            .retain(&[("backend", &|name| name == "stays"), ("model", &|name| name == "stays")]);
        assert!(text(&telemetry).contains("stays"));
        assert!(!text(&telemetry).contains("leaves"));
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
        let error = telemetry.open_log(&logging_to(&dir.path().join("no/such"))).err().unwrap();
        assert!(error.to_string().contains("no/such"));
        telemetry.record(&RequestRecord::default());
        telemetry.flush();
        assert_eq!(std::fs::read_to_string(path).unwrap().lines().count(), 1);
    }
}
