//! How each type of setting is read from a [`Node`] and written back.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value as Json;

use super::BadValue;
use super::node::{Node, NodeKind};
use super::reader::Reader;

/// Far below where adding a duration to a clock could overflow.
pub(super) const LONGEST: Duration = Duration::from_secs(30 * 86_400);

/// How a flag or a variable spells a value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    Switch,
    One,
    List,
    Map,
}

pub(super) trait Value: Sized {
    const SHAPE: Shape = Shape::One;
    /// Stands for the value in `--help`.
    const HINT: &'static str;
    const CHOICES: &'static [&'static str] = &[];

    fn read(node: &Node, reader: &mut Reader) -> Option<Self>;

    /// The values that one entry of a list stands for. `is_alone` says that it has no brackets.
    fn separate(text: &str, _is_alone: bool) -> Vec<&str> {
        vec![text]
    }

    /// What `read` turns into this value again.
    fn show(&self) -> Json;
}

/// Reads a scalar through `parse`.
pub(super) fn parsed<T, E: Display>(
    node: &Node,
    reader: &mut Reader,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Option<T> {
    let text = node.scalar(reader)?;
    reader.accept(&node.origin, parse(text))
}

impl Value for String {
    const HINT: &'static str = "TEXT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, |text| match text {
            "" => Err(BadValue::Empty),
            _ if text.contains(char::is_control) => Err(BadValue::Control),
            _ => Ok(text.into()),
        })
    }

    /// A path may hold a comma.
    fn separate(text: &str, is_alone: bool) -> Vec<&str> {
        text.split(if is_alone && !text.starts_with('/') { "," } else { ", " }).collect()
    }

    fn show(&self) -> Json {
        self.as_str().into()
    }
}

impl Value for PathBuf {
    const HINT: &'static str = "PATH";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        String::read(node, reader).map(|path| node.origin.resolve(path))
    }

    fn show(&self) -> Json {
        self.to_string_lossy().into()
    }
}

pub(super) fn switch(text: &str) -> Result<bool, BadValue> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(BadValue::NotBool(text.into())),
    }
}

impl Value for bool {
    const SHAPE: Shape = Shape::Switch;
    const HINT: &'static str = "BOOL";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, switch)
    }

    fn show(&self) -> Json {
        (*self).into()
    }
}

pub(super) fn number(text: &str) -> Result<f64, BadValue> {
    match text.replace('_', "").parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ if text.contains(',') => Err(BadValue::Comma(text.into())),
        _ => Err(BadValue::NotNumber(text.into())),
    }
}

impl Value for f64 {
    const HINT: &'static str = "NUMBER";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, number)
    }

    fn show(&self) -> Json {
        if self.fract() == 0.0 && self.abs() < 1e15 {
            (*self as i64).into()
        } else {
            (*self).into()
        }
    }
}

/// A whole number up to `most`. A count of bytes may end in a binary unit, as in `64m` or `1 GiB`.
fn whole(text: &str, is_bytes: bool, most: u64) -> Result<u64, BadValue> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = text.strip_prefix(digits).unwrap_or_default().to_ascii_lowercase();
    let (digits, shift) = match unit.as_str() {
        "k" | "kb" | "kib" if is_bytes => (digits, 10),
        "m" | "mb" | "mib" if is_bytes => (digits, 20),
        "g" | "gb" | "gib" if is_bytes => (digits, 30),
        _ => (text, 0),
    };
    let value = number(digits.trim_end())? * f64::from(1 << shift);
    // Beyond 2^53 a float skips whole numbers.
    let most = most.min(1 << 53);
    // "8.000" is eight thousand in much of the world.
    let is_grouped = shift == 0 && digits.ends_with(".000");
    if value.fract() != 0.0 || is_grouped || !(0.0..=most as f64).contains(&value) {
        return Err(BadValue::NotWhole { text: text.into(), most });
    }
    Ok(value as u64)
}

macro_rules! whole_numbers {
    ($($ty:ty),*) => {$(
        impl Value for $ty {
            const HINT: &'static str = "N";

            fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
                let is_bytes = reader.subject.contains("bytes");
                parsed(node, reader, |text| whole(text, is_bytes, Self::MAX as u64).map(|n| n as Self))
            }

            fn show(&self) -> Json {
                (*self).into()
            }
        }
    )*};
}

whole_numbers!(u16, u32, u64, usize);

impl Value for Duration {
    const HINT: &'static str = "TIME";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let per_second = if reader.subject.ends_with("_ms") { 1000.0 } else { 1.0 };
        parsed(node, reader, |text| {
            let duration = match number(text) {
                Ok(bare) => Self::try_from_secs_f64(bare / per_second).ok(),
                Err(_) => humantime::parse_duration(text).ok(),
            };
            duration
                .filter(|&duration| duration <= LONGEST)
                .ok_or_else(|| BadValue::NotTime(text.into()))
        })
    }

    fn show(&self) -> Json {
        humantime::format_duration(*self).to_string().into()
    }
}

impl<T: Value> Value for Option<T> {
    const SHAPE: Shape = T::SHAPE;
    const HINT: &'static str = T::HINT;
    const CHOICES: &'static [&'static str] = T::CHOICES;

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        match &node.kind {
            NodeKind::Text(text) if text.is_empty() => Some(None),
            _ => T::read(node, reader).map(Some),
        }
    }

    fn show(&self) -> Json {
        self.as_ref().map_or(Json::Null, T::show)
    }
}

impl<T: Value> Value for Vec<T> {
    const SHAPE: Shape = Shape::List;
    const HINT: &'static str = T::HINT;

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut values = Self::new();
        for item in node.items() {
            let pieces = item.as_text().map(|text| T::separate(text, node.as_text().is_some()));
            let Some(mut pieces) = pieces.filter(|pieces| pieces.len() > 1) else {
                values.extend(T::read(item, reader));
                continue;
            };
            pieces.retain(|piece| !piece.trim().is_empty());
            let message = format!("read as a list of {}; write it as [a, b]", pieces.len());
            reader.notice(&item.origin, message);
            let pieces = pieces.into_iter().map(|piece| Node::text(&item.origin, piece));
            values.extend(pieces.filter_map(|piece| T::read(&piece, reader)));
        }
        Some(values)
    }

    fn show(&self) -> Json {
        self.iter().map(T::show).collect()
    }
}

macro_rules! maps {
    ($($ty:ty = $hint:literal),*) => {$(
        impl Value for BTreeMap<String, $ty> {
            const SHAPE: Shape = Shape::Map;
            const HINT: &'static str = $hint;

            fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
                let entries = node.entries(reader).iter();
                let read = entries.filter_map(|e| Some((e.key.clone(), Value::read(&e.value, reader)?)));
                Some(read.collect())
            }

            fn show(&self) -> Json {
                self.iter().map(|(key, value)| (key, value.show())).collect()
            }
        }
    )*};
}

maps!(String = "NAME=TEXT", Duration = "NAME=TIME", Vec<String> = "NAME=TEXT");

/// A part of a whole, written as `5%` or `0.05`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fraction(pub(crate) f64);

impl Value for Fraction {
    const HINT: &'static str = "PERCENT";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, |text| {
            let part = match text.strip_suffix('%') {
                Some(percent) => number(percent.trim_end())? / 100.0,
                // A bare 1 could be meant as 1%.
                None => Some(number(text)?).filter(|&part| part < 1.0).unwrap_or(f64::NAN),
            };
            (0.0..=1.0).contains(&part).then_some(Self(part)).ok_or(BadValue::NotPart(text.into()))
        })
    }

    fn show(&self) -> Json {
        format!("{}%", (self.0 * 1e8).round() / 1e6).into()
    }
}

impl Value for http::Method {
    const HINT: &'static str = "METHOD";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let method = node.scalar(reader)?.to_ascii_uppercase().parse();
        reader.accept(&node.origin, method)
    }

    fn show(&self) -> Json {
        self.as_str().into()
    }
}

impl Value for http::HeaderName {
    const HINT: &'static str = "NAME";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let name = node.scalar(reader)?.parse();
        reader.accept(&node.origin, name)
    }

    fn show(&self) -> Json {
        self.as_str().into()
    }
}
