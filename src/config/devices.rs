//! The devices that backends share, and the memory that each backend takes of them.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value as Json;

use super::node::{Node, NodeKind};
use super::reader::{Origin, Reader, nearest};
use super::value::{Shape, Value};
use super::{BackendSpec, MemorySize};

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
pub(super) fn check(
    devices: &Devices,
    backends: &[BackendSpec],
    origins: &[Origin],
    reader: &mut Reader,
) {
    let is_unused = |name: &&String| !backends.iter().any(|backend| backend.is_on(name));
    let unused = Vec::from_iter(devices.0.keys().filter(is_unused));
    let mut spellings = HashMap::<_, _>::from_iter(devices.0.keys().map(|it| (plainly(it), it)));
    for (backend, origin) in backends.iter().zip(origins) {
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
