//! An amount of a device's memory, written with its unit.

use std::fmt;

use serde_json::Value as Json;

use super::BadValue;
use super::node::Node;
use super::reader::Reader;
use super::value::{Value, number, parsed};

const UNITS: [(&str, u32); 3] = [("T", 40), ("G", 30), ("M", 20)];

/// An amount of memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MemorySize(pub(crate) u64);

impl MemorySize {
    /// GB is GiB here, as it is on a GPU's data sheet.
    fn parse(text: &str) -> Result<Self, BadValue> {
        let digits = text.trim_end_matches(char::is_alphabetic);
        let unit = text[digits.len()..].to_ascii_uppercase();
        let is_it = |name: &str| matches!(unit.strip_prefix(name), Some("" | "B" | "I" | "IB"));
        let bad = || BadValue::NotMemory(text.into());
        let (_, shift) = UNITS.into_iter().find(|(name, _)| is_it(name)).ok_or_else(bad)?;
        let bytes = (number(digits.trim_end())? * (1_u64 << shift) as f64).round();
        if (1.0..=1e15).contains(&bytes) { Ok(Self(bytes as u64)) } else { Err(bad()) }
    }
}

impl fmt::Display for MemorySize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, shift) = if self.0 >> 30 > 0 { UNITS[1] } else { UNITS[2] };
        write!(f, "{}{name}iB", (self.0 as f64 / (1_u64 << shift) as f64 * 1e6).round() / 1e6)
    }
}

impl Value for MemorySize {
    const HINT: &'static str = "SIZE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, Self::parse)
    }

    fn show(&self) -> Json {
        self.to_string().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_needs_its_unit_and_reads_back_as_it_is_shown() {
        for text in ["24GiB", "24 GB", "24g", "24Gi", "24576MiB", "0.0234375T"] {
            assert_eq!(MemorySize::parse(text), Ok(MemorySize(24 << 30)), "{text}");
        }
        for text in ["24", "GiB", "-1G", "0G", "24 gigs", "1e30G", "2,5GB", "é"] {
            assert!(MemorySize::parse(text).is_err(), "{text}");
        }
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let text = format!(
                "{}{}iB",
                f64::from(rng.u32(10..10_000)) / 10.0,
                ["G", "M"][rng.usize(..2)]
            );
            assert_eq!(MemorySize::parse(&text).unwrap().to_string(), text);
        }
    }
}
