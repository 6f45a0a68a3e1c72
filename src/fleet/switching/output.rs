//! What an engine or a command prints. Each line goes to the log, and the last few are kept.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

const KEPT_LINES: usize = 6;
/// A longer line is logged in parts, and kept only to this many characters.
const LONGEST_LINE: u64 = 4096;
const LONGEST_KEPT: usize = 200;
/// So that an event has room for it.
const LONGEST_TAIL: usize = 360;

#[derive(Default)]
pub(super) struct Output {
    last: Mutex<VecDeque<String>>,
}

impl Output {
    /// Returns once all writers are gone.
    pub(super) async fn follow(&self, backend: &str, source: impl AsyncRead + Unpin) {
        let (mut source, mut bytes) = (BufReader::new(source), Vec::new());
        while (&mut source)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut bytes)
            .await
            .is_ok_and(|n| n > 0)
        {
            let line = String::from_utf8_lossy(&bytes).replace(char::is_control, " ");
            bytes.clear();
            if !line.trim().is_empty() {
                log::info!("engine {backend}: {}", line.trim_end());
                let mut last = self.last.lock();
                last.push_back(line.trim().chars().take(LONGEST_KEPT).collect());
                if last.len() > KEPT_LINES {
                    last.pop_front();
                }
            }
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

    #[tokio::test]
    async fn any_output_leaves_a_short_tail_on_one_line() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let mut bytes = vec![0; rng.usize(..20_000)];
            rng.fill(&mut bytes);
            bytes.extend(b"\nout of \x1b[1mmemory\r\n\n");
            let output = Output::default();
            output.follow("a", &bytes[..]).await;
            let tail = output.tail();
            assert!(tail.ends_with("out of  [1mmemory") && tail.len() <= LONGEST_TAIL, "{tail}");
        }
    }
}
