//! Prometheus's text format, as far as engines use it. A line that makes no sense is skipped.

use std::collections::BTreeSet;

pub(super) struct MetricsPage<'a>(Vec<Sample<'a>>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sample<'a> {
    name: &'a str,
    /// What stands between the braces.
    labels: &'a str,
    pub(super) value: f64,
}

impl<'a> MetricsPage<'a> {
    pub(super) fn parse(text: &'a str) -> Self {
        Self(text.lines().filter_map(Sample::parse).collect())
    }

    /// How many values `label` has in the series `name`, if they count up from 0.
    pub(super) fn ranks(&self, name: &str, label: &str) -> Option<usize> {
        let ranks: BTreeSet<u64> =
            self.series(name).filter_map(|it| it.label(label)?.parse().ok()).collect();
        (*ranks.last()? == ranks.len() as u64 - 1).then_some(ranks.len())
    }

    /// Without the series of the other ranks.
    pub(super) fn of_rank(&self, label: &str, rank: usize) -> Self {
        let is_kept =
            |sample: &&Sample<'_>| sample.number(label).is_none_or(|of| of == rank as f64);
        Self(self.0.iter().filter(is_kept).copied().collect())
    }

    pub(super) fn has_prefix(&self, prefix: &str) -> bool {
        self.0.iter().any(|sample| sample.name.starts_with(prefix))
    }

    /// The series with exactly this name.
    pub(super) fn series(&self, name: &str) -> impl Iterator<Item = &Sample<'a>> {
        self.0.iter().filter(move |sample| sample.name == name)
    }

    pub(super) fn sum(&self, name: &str) -> Option<f64> {
        sum(self.series(name).map(|sample| sample.value))
    }

    pub(super) fn mean(&self, name: &str) -> Option<f64> {
        Some(self.sum(name)? / self.series(name).count() as f64)
    }
}

/// `None` when there is nothing to add.
pub(super) fn sum(values: impl Iterator<Item = f64>) -> Option<f64> {
    values.reduce(|a, b| a + b).filter(|sum| sum.is_finite())
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let line = line.trim_start();
        let name_end = line.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':')?;
        let (name, rest) = line.split_at(name_end);
        // Histograms are most of a page, and nothing here reads them.
        if name.is_empty() || name.ends_with("_bucket") {
            return None;
        }
        let (labels, rest) = match rest.trim_start().strip_prefix('{') {
            Some(labelled) => split_unquoted(labelled, b'}')?,
            None => ("", rest),
        };
        let value: f64 = rest.split_whitespace().next()?.parse().ok()?;
        (value.is_finite() && value >= 0.0).then_some(Self { name, labels, value })
    }

    /// The label's value, with its escapes left in.
    pub(super) fn label(&self, wanted: &str) -> Option<&'a str> {
        let mut rest = self.labels;
        while !rest.is_empty() {
            let (pair, after) = split_unquoted(rest, b',').unwrap_or((rest, ""));
            let (name, quoted) = pair.split_once('=')?;
            if name.trim() == wanted {
                return quoted.trim().strip_prefix('"')?.strip_suffix('"');
            }
            rest = after;
        }
        None
    }

    pub(super) fn number(&self, label: &str) -> Option<f64> {
        self.label(label)?.parse::<u64>().ok().map(|number| number as f64)
    }
}

/// Splits at the first `delimiter` outside a quoted string.
fn split_unquoted(text: &str, delimiter: u8) -> Option<(&str, &str)> {
    let (mut quoted, mut escaped) = (false, false);
    let at = text.bytes().position(|byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        byte == delimiter && !quoted
    })?;
    Some((&text[..at], &text[at + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn comments_timestamps_and_nonsense_do_not_count() {
        let page = MetricsPage::parse(
            "# a 9\na 1 1700000000\r\n a {x=\"1\",} 2e0\na NaN\na -1\na{ 4\nab 8\na",
        );
        assert_eq!((page.sum("a"), page.mean("a"), page.sum("b")), (Some(3.0), Some(1.5), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn no_label_value_hides_the_next_or_the_number(text in r#"[a\\"{},=é #]{0,12}"#, value: u32) {
            let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
            let line = format!("m{{a=\"{escaped}\",b=\"7\"}} {value}");
            let sample = Sample::parse(&line).unwrap();
            prop_assert_eq!(sample.label("a"), Some(escaped.as_str()));
            prop_assert_eq!((sample.number("b"), sample.value), (Some(7.0), f64::from(value)));
        }

        #[test]
        fn any_text_gives_finite_sums(text in r#"(m|\{|\}|"|\\|=|,| |\n|é|1e308|NaN|-1|m 1e308\n){0,40}"#) {
            let page = MetricsPage::parse(&text);
            prop_assert!(page.sum("m").is_none_or(|sum| sum.is_finite() && sum >= 0.0));
            prop_assert!(page.series("m").all(|s| s.label("m").is_none_or(|v| text.contains(v))));
        }
    }
}
