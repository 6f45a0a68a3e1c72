//! What an engine or a command prints. Each line goes to the log, and the last few are kept.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anstream::adapter::strip_str;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

const KEPT_LINES: usize = 6;
/// A longer line is logged in parts, and kept only to this many characters.
const LONGEST_LINE: u64 = 4096;
const LONGEST_KEPT: usize = 200;
/// So that an event has room for it.
const LONGEST_TAIL: usize = 360;

/// In one period, so many bytes go to the log. A line counts for more, as the log adds to it.
const PERIOD: Duration = Duration::from_secs(10);
const BYTES_A_PERIOD: usize = 256 << 10;
const BYTES_ADDED: usize = 64;

/// Keeps an engine that prints without end from filling the disk.
struct LineBudget {
    since: Instant,
    used: usize,
}

impl LineBudget {
    /// What the log gets in the line's place.
    fn pass<'a>(&mut self, line: &'a str, now: Instant) -> Option<&'a str> {
        if now - self.since >= PERIOD {
            *self = Self { since: now, used: 0 };
        }
        let had_room = self.used <= BYTES_A_PERIOD;
        self.used += line.len() + BYTES_ADDED;
        let has_room = self.used <= BYTES_A_PERIOD;
        had_room.then_some(if has_room { line } else { "(it prints too much; some is left out)" })
    }
}

#[derive(Default)]
pub(super) struct EngineOutput {
    last: Mutex<VecDeque<String>>,
}

impl EngineOutput {
    /// Returns once all writers are gone.
    pub(super) async fn follow(&self, backend: &str, source: impl AsyncRead + Unpin) {
        let (mut source, mut bytes) = (BufReader::new(source), Vec::new());
        let mut allowance = LineBudget { since: Instant::now(), used: 0 };
        while (&mut source)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut bytes)
            .await
            .is_ok_and(|n| n > 0)
        {
            let line = strip_str(&String::from_utf8_lossy(&bytes)).to_string();
            let line = line.replace(char::is_control, " ");
            bytes.clear();
            if !line.trim().is_empty() {
                if let Some(line) = allowance.pass(line.trim_end(), Instant::now()) {
                    log::info!("engine {backend}: {line}");
                }
                let mut last = self.last.lock();
                last.push_back(line.trim().chars().take(LONGEST_KEPT).collect());
                if last.len() > KEPT_LINES {
                    last.pop_front();
                }
            }
            // A flood must not hold up the probes, which run on this thread.
            tokio::task::consume_budget().await;
        }
    }

    /// Takes the last line if it has this start, and gives the rest of it.
    pub(super) fn take_last(&self, start: &str) -> Option<String> {
        let line = self.last.lock().pop_back_if(|line| line.starts_with(start))?;
        Some(line[start.len()..].into())
    }

    /// The last lines, as one.
    pub(super) fn tail(&self) -> String {
        tail(&Vec::from(self.last.lock().clone()).join(" | "))
    }
}

/// The end of a text, on one line.
pub(super) fn tail(text: &str) -> String {
    let start = text.ceil_char_boundary(text.len().saturating_sub(LONGEST_TAIL));
    text[start..].replace(char::is_control, " ").trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_with_one_notice_until_the_next_period() {
        let (since, line) = (Instant::now(), "x".repeat(1024 - BYTES_ADDED));
        let mut allowance = LineBudget { since, used: 0 };
        let passed = Vec::from_iter((0..9999).filter_map(|_| allowance.pass(&line, since)));
        assert!(passed.len() == 257 && passed[256].contains("left out"));
        assert_eq!(allowance.pass("a", since + PERIOD), Some("a"));
    }

    #[tokio::test]
    async fn any_output_leaves_a_short_tail_on_one_line() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let mut bytes = vec![0; rng.usize(..20_000)];
            rng.fill(&mut bytes);
            bytes.extend(b"\nout of \x1b[1mmemory\r\n\n");
            let output = EngineOutput::default();
            output.follow("a", &bytes[..]).await;
            let tail = output.tail();
            assert!(tail.ends_with("out of memory") && tail.len() <= LONGEST_TAIL, "{tail}");
        }
    }
}
