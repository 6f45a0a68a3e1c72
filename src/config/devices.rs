//! The devices that backends share, and the memory that each backend takes of them.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde_json::Value as Json;

use super::draft::Draft;
use super::node::{Node, NodeKind};
use super::reader::{Reader, nearest};
use super::value::{Shape, Value, number, parsed};
use super::{BackendSpec, BadValue};

const UNITS: [(&str, u32); 3] = [("T", 40), ("G", 30), ("M", 20)];

/// An amount of memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MemorySize(pub(crate) u64);

/// Their sizes, by name. A device needs no entry.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Devices(BTreeMap<String, Option<MemorySize>>);

impl Devices {
    pub(crate) fn size(&self, device: &str) -> Option<MemorySize> {
        self.0.get(device).copied().flatten()
    }

    /// In bytes. A device of no size has one place.
    pub(crate) fn capacity(&self, device: &str) -> u64 {
        self.size(device).map_or(1, |size| size.0)
    }

    /// The part of that capacity which a backend takes: all, unless both sizes are known.
    pub(crate) fn need(&self, device: &str, backend: &BackendSpec) -> u64 {
        self.size(device).and(backend.memory).map_or(self.capacity(device), |memory| memory.0)
    }

    /// The part that is taken by backends which are always up.
    pub(crate) fn taken_for_good<'a>(
        &self,
        device: &str,
        backends: impl IntoIterator<Item = &'a BackendSpec>,
    ) -> u64 {
        let stay = |it: &&BackendSpec| it.on_demand.is_none() && it.is_on(device);
        backends
            .into_iter()
            .filter(stay)
            .map(|it| self.need(device, it))
            .fold(0, u64::saturating_add)
    }
}

impl BackendSpec {
    pub(crate) fn is_on(&self, device: &str) -> bool {
        self.devices.iter().any(|it| it == device)
    }
}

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

impl Value for Devices {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "NAME=SIZE";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if matches!(node.kind, NodeKind::List(_)) {
            let why =
                "give each its size, as in `gpu0: 80GiB`; one with no size needs no entry here";
            return reader.accept(&node.origin, Err(why));
        }
        let mut sizes = BTreeMap::new();
        for entry in node.entries(reader) {
            let size = if entry.value.is_null() { None } else { Value::read(&entry.value, reader) };
            sizes.insert(entry.key.clone(), size.flatten());
        }
        Some(Self(sizes))
    }

    fn show(&self) -> Json {
        self.0.iter().map(|(name, size)| (name, size.show())).collect()
    }
}

/// Every engine on demand must be able to fit, and a misspelt name must not make a second device.
pub(super) fn check(Draft { settings, reader, backend_origins, .. }: &mut Draft) {
    let (devices, backends) = (&settings.devices, &settings.backends);
    let is_unused = |name: &&String| !backends.iter().any(|backend| backend.is_on(name));
    let unused = Vec::from_iter(devices.0.keys().filter(is_unused));
    let mut spellings = HashMap::<_, _>::from_iter(devices.0.keys().map(|it| (plainly(it), it)));
    for (backend, origin) in backends.iter().zip(&*backend_origins) {
        if backend.devices.is_empty() && backend.memory.is_some() {
            reader.error(origin, "`memory` needs `devices`, to say where it is taken");
        }
        if backend.devices.is_empty() && backend.on_demand.is_some() && backends.len() > 1 {
            reader.notice(origin, "it has no `devices`, so it runs beside all other backends");
        }
        for device in &backend.devices {
            let first = *spellings.entry(plainly(device)).or_insert(device);
            if first != device {
                let why = "would be two devices; spell them alike, or name them further apart";
                reader.error(origin, format!("`{first}` and `{device}` {why}"));
                continue;
            }
            let size = devices.size(device);
            if size.is_none() && backend.memory.is_some() {
                let guess = nearest(device, devices.0.keys().map(String::as_str));
                let guess = guess.filter(|it| it != device).map(|it| format!("; is it `{it}`?"));
                let text = format!("`{device}` has no size in `devices`, so it holds one engine");
                reader.notice(origin, text + &guess.unwrap_or_default());
            } else if let Some(name) = nearest(device, unused.iter().map(|it| it.as_str()))
                && !devices.0.contains_key(device)
            {
                reader.notice(origin, format!("`{device}` is not in `devices`; is it `{name}`?"));
            }
            let taken = devices.taken_for_good(device, backends);
            let left = devices.capacity(device).saturating_sub(taken);
            if backend.on_demand.is_none() || devices.need(device, backend) <= left {
                continue;
            }
            let why = match (size, backend.memory) {
                (Some(size), Some(memory)) if taken == 0 => format!("it takes {memory} of {size}"),
                (Some(_), Some(memory)) if left > 0 => format!(
                    "it takes {memory}, and the backends that are always up leave {}",
                    MemorySize(left)
                ),
                _ => "a backend that is always up is there; give the device a size, \
                    and each backend its `memory`"
                    .into(),
            };
            reader.error(origin, format!("it can never fit on `{device}`: {why}"));
        }
    }
}

/// The same for `gpu0`, `GPU0` and `gpu-0`, and not for `1-10` and `11-0`.
fn plainly(name: &str) -> Vec<String> {
    let name = Vec::from_iter(name.to_lowercase().chars());
    let parts = name.split(|c| !c.is_alphanumeric());
    parts
        .flat_map(|it| it.chunk_by(|a, b| a.is_numeric() == b.is_numeric()))
        .map(String::from_iter)
        .collect()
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
