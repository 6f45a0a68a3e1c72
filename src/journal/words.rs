//! Figures and times, as a sentence has them.

use std::time::{Duration, UNIX_EPOCH};

use super::UnixMs;
use crate::model::Millis;

const LONGEST_LINE: usize = 500;
/// RFC 3339 ends with the year 9999.
const LAST_TIME: UnixMs = 253_402_300_799_999;

pub(crate) fn span(Millis(ms): Millis) -> String {
    match ms.abs() {
        ..9.95 => format!("{ms:.1} ms"),
        ..999.5 => format!("{ms:.0} ms"),
        ..9950.0 => format!("{:.2} s", ms / 1e3),
        ..120e3 => format!("{:.1} s", ms / 1e3),
        ..7200e3 => format!("{:.0} min", ms / 60e3),
        _ => format!("{:.1} h", ms / 3600e3),
    }
}

pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(super) fn between(earlier: UnixMs, later: UnixMs) -> String {
    span(Millis(later.saturating_sub(earlier) as f64))
}

/// In UTC, as the logs have it.
pub(crate) fn time(at: UnixMs) -> String {
    let at = UNIX_EPOCH + Duration::from_millis(at.min(LAST_TIME));
    humantime::format_rfc3339_seconds(at).to_string()
}

/// Text that an engine or a client may have had a hand in, made short and safe for a log.
pub(super) fn one_line(text: &str) -> String {
    let end = text.floor_char_boundary(LONGEST_LINE);
    text[..end].replace(char::is_control, " ")
}
