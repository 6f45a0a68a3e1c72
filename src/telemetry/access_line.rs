//! One line of the access log, as `key=value` text or as JSON, with the same fields.
//!
//! Each request pays for it, so numbers are written by `itoa`, which is several times faster than
//! `write!`.

use std::io::Write;
use std::net::IpAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use super::RequestRecord;
use crate::config::LogFormat;
use crate::model::Millis;

/// A client chooses the path, the id and the model, so their length is bounded here.
const LONGEST_VALUE: usize = 256;

/// By byte: whether a value may have it without quotes.
static IS_PLAIN: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], b'!');
    while byte <= b'~' {
        table[byte as usize] = !matches!(byte, b'"' | b'\\' | b'=');
        byte += 1;
    }
    table
};

pub(super) fn write(out: &mut Vec<u8>, format: LogFormat, at: SystemTime, r: &RequestRecord<'_>) {
    let mut line = LogLine { out, json: format == LogFormat::Json };
    let time = humantime::format_rfc3339_millis(at.max(UNIX_EPOCH));
    let _ = match line.json {
        true => write!(line.out, "{{\"time\":\"{time}\""),
        false => write!(line.out, "{time}"),
    };
    line.text("id", Some(r.id));
    if let Some(client) = r.client {
        line.key("client");
        line.quote_if_json();
        push_ip(line.out, client);
        line.quote_if_json();
    }
    line.text("client_name", r.client_name);
    line.text("user", r.user);
    line.text("priority", r.is_batch.then_some("batch"));
    line.text("method", Some(r.method));
    line.text("path", r.path.split('?').next());
    line.number("status", Some(r.status));
    line.text("outcome", Some(r.outcome.name()));
    line.text("pool", r.pool);
    line.text("model", r.model);
    line.flag("fallback", r.is_fallback.then_some(true));
    line.text("backend", r.backend);
    line.number("attempts", Some(r.attempts));
    line.number("resumes", (r.resumes > 0).then_some(r.resumes));
    line.flag("stream", r.stream.then_some(true));
    line.ms("queue_ms", (r.queue_ms > Millis::ZERO).then_some(r.queue_ms));
    line.ms("held_ms", (r.held_ms > Millis::ZERO).then_some(r.held_ms));
    line.ms("first_token_ms", r.first_token_ms);
    line.ms("total_ms", Some(r.total_ms));
    line.ms("predicted_ms", r.predicted_ms);
    let billed = |count: u64| (count > 0).then_some(count);
    line.number("prompt_tokens", billed(r.bill.prompt).or(r.prompt_tokens));
    line.number("cached_tokens", r.cached_tokens);
    line.number("output_tokens", billed(r.bill.output).or(r.output_tokens));
    line.flag("estimated", r.bill.is_estimated().then_some(true));
    line.flag("affinity_hit", r.affinity_hit);
    line.text("cause", r.cause);
    line.push(if line.json { "}\n" } else { "\n" });
}

pub(crate) fn push_ip(out: &mut Vec<u8>, ip: IpAddr) {
    let IpAddr::V4(ip) = ip else { return out.extend(ip.to_string().into_bytes()) };
    out.reserve("255.255.255.255.".len());
    for octet in ip.octets() {
        out.extend((octet >= 100).then_some(b'0' + octet / 100));
        out.extend((octet >= 10).then_some(b'0' + octet / 10 % 10));
        out.extend([b'0' + octet % 10, b'.']);
    }
    out.pop();
}

struct LogLine<'a> {
    out: &'a mut Vec<u8>,
    json: bool,
}

impl LogLine<'_> {
    fn push(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }

    fn quote_if_json(&mut self) {
        self.out.extend(self.json.then_some(b'"'));
    }

    fn key(&mut self, key: &str) {
        if self.json {
            self.push(",\"");
            self.push(key);
            self.push("\":");
        } else {
            self.out.push(b' ');
            self.push(key);
            self.out.push(b'=');
        }
    }

    fn number(&mut self, key: &str, value: Option<impl itoa::Integer>) {
        if let Some(value) = value {
            self.key(key);
            self.push(itoa::Buffer::new().format(value));
        }
    }

    fn flag(&mut self, key: &str, value: Option<bool>) {
        if let Some(value) = value {
            self.key(key);
            self.push(if value { "true" } else { "false" });
        }
    }

    /// Whole tenths print faster than a float, and are never `NaN`.
    fn ms(&mut self, key: &str, value: Option<Millis>) {
        if let Some(tenths) = value.map(|ms| (ms.0 * 10.0 + 0.5) as u64) {
            self.number(key, Some(tenths / 10));
            self.out.extend([b'.', b'0' + (tenths % 10) as u8]);
        }
    }

    fn text(&mut self, key: &str, value: Option<&str>) {
        let Some(value) = value else { return };
        self.key(key);
        if !(1..=LONGEST_VALUE).contains(&value.len())
            || !value.bytes().all(|it| IS_PLAIN[usize::from(it)])
        {
            return self.escaped(value);
        }
        self.quote_if_json();
        self.push(value);
        self.quote_if_json();
    }

    #[cold]
    fn escaped(&mut self, value: &str) {
        self.out.push(b'"');
        for c in value.chars().take(LONGEST_VALUE) {
            match c {
                '"' | '\\' => self.out.extend([b'\\', c as u8]),
                ' '..='~' => self.out.push(c as u8),
                _ => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        let _ = write!(self.out, "\\u{unit:04x}");
                    }
                }
            }
        }
        self.out.push(b'"');
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn line(format: LogFormat, record: &RequestRecord<'_>) -> String {
        let mut out = Vec::new();
        write(&mut out, format, UNIX_EPOCH, record);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn text_has_no_query_string() {
        let record = RequestRecord {
            id: "r1",
            client: Some([10, 0, 255, 17].into()),
            method: "POST",
            path: "/v1/completions?api_key=secret",
            status: 200,
            backend: Some("gpu 0"),
            attempts: 1,
            total_ms: Millis(12.34),
            ..RequestRecord::default()
        };
        assert_eq!(
            line(LogFormat::Text, &record),
            "1970-01-01T00:00:00.000Z id=r1 client=10.0.255.17 method=POST path=/v1/completions \
             status=200 outcome=ok backend=\"gpu 0\" attempts=1 total_ms=12.3\n"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_stays_one_printable_line(text in "(?s).{0,40}", ms in any::<f64>()) {
            let client = Some([127, 0, 0, 1].into());
            let record = RequestRecord { model: Some(&text), total_ms: Millis(ms), client, ..Default::default() };
            for format in [LogFormat::Text, LogFormat::Json] {
                prop_assert!(line(format, &record).trim_end().chars().all(|c| matches!(c, ' '..='~')));
            }
            let parsed: serde_json::Value = serde_json::from_str(&line(LogFormat::Json, &record)).unwrap();
            prop_assert_eq!(&parsed["model"], &text);
        }
    }
}
