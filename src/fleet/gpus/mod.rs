//! The GPUs that backends name, read through NVML. The library is loaded when the first is named.

mod room;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{Bits, NvmlError};
use serde::{Deserialize, Serialize};

use self::room::{GpuRoom, Memory};
use super::Fleet;
use crate::routing::Backend;

const PERIOD: Duration = Duration::from_secs(1);
/// NVML does not load until the driver runs, which at boot may be after the gateway.
const LOAD_AGAIN_AFTER: Duration = Duration::from_secs(5);
const MEGABYTE: u64 = 1 << 20;
/// Newer drivers have these, which nvml-wrapper does not name.
const BOARD_LIMIT: ThrottleReasons = ThrottleReasons::from_bits_retain(0x200);
const RELIABILITY: ThrottleReasons = ThrottleReasons::from_bits_retain(0x400);
/// The weightiest first. An idle GPU's low clocks are no throttle.
const THROTTLES: [(ThrottleReasons, &str); 8] = [
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "heat"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "heat"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "its power supply"),
    (ThrottleReasons::HW_SLOWDOWN, "its hardware"),
    (ThrottleReasons::APPLICATIONS_CLOCKS_SETTING, "a limit on its clocks"),
    (ThrottleReasons::SW_POWER_CAP, "its power cap"),
    (BOARD_LIMIT, "its board's limit"),
    (RELIABILITY, "its reliability policy"),
];

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct GpuReading {
    /// As the backend names it.
    name: String,
    /// A GPU that shares the host's memory, or is split by MIG, may not say.
    total_mb: Option<u64>,
    free_mb: Option<u64>,
    /// Taken by processes that came after the engine.
    others_mb: u64,
    temperature_c: Option<u32>,
    throttled_by: Option<String>,
}

impl GpuReading {
    /// What these GPUs add to the story of a slow backend.
    pub(crate) fn describe(all: &[Self]) -> Option<String> {
        let hottest =
            all.iter().max_by_key(|gpu| (gpu.throttled_by.is_some(), gpu.temperature_c))?;
        let mut text = match &hottest.throttled_by {
            Some(cause) => format!("GPU {} is throttled by {cause}", hottest.name),
            None => format!("GPU {} is not throttled", hottest.name),
        };
        text.extend(hottest.temperature_c.map(|degrees| format!(", at {degrees} °C")));
        let shared = all.iter().filter(|gpu| gpu.others_mb > 0).max_by_key(|gpu| gpu.others_mb);
        text.extend(
            shared.map(|gpu| {
                format!("; other processes have {} MB of GPU {}", gpu.others_mb, gpu.name)
            }),
        );
        Some(text)
    }
}

/// The latest readings, by backend.
#[derive(Default)]
pub(crate) struct Gpus(ArcSwap<HashMap<Arc<str>, Vec<GpuReading>>>);

impl Gpus {
    pub(crate) fn of(&self, backend: &str) -> Vec<GpuReading> {
        self.0.load().get(backend).cloned().unwrap_or_default()
    }
}

pub(super) async fn watch(fleet: Arc<Fleet>) {
    let mut reader = GpuReader::default();
    loop {
        let fleet = fleet.clone();
        if fleet.groups.lock().iter().any(|it| !it.spec.gpus.is_empty()) || !reader.rooms.is_empty()
        {
            // A driver that is in trouble can block for long.
            let read = tokio::task::spawn_blocking(move || {
                reader.read_all(&fleet);
                reader
            });
            reader = read.await.unwrap_or_default();
        }
        tokio::time::sleep(PERIOD).await;
    }
}

#[derive(Default)]
struct GpuReader {
    nvml: Option<Nvml>,
    failed_to_load_at: Option<Instant>,
    /// By backend and GPU.
    rooms: HashMap<(Arc<str>, String), GpuRoom>,
    /// The GPUs whose failure has been logged.
    failing: HashSet<String>,
}

impl GpuReader {
    fn read_all(&mut self, fleet: &Fleet) {
        let (mut before, mut readings) = (std::mem::take(&mut self.rooms), HashMap::new());
        for backend in fleet.router.backends().iter() {
            let (member, mut gpus, mut least_free) = (backend.member(), Vec::new(), None::<f64>);
            let life = life_of(backend, fleet);
            for name in &member.spec.gpus {
                let key = (backend.id.clone(), name.clone());
                let mut room = before.remove(&key).unwrap_or_default();
                if let Some((reading, memory)) = self.read(name) {
                    let measured = memory.map(|memory| room.measure(&memory, life.as_deref()));
                    let (others, free) = measured.unzip();
                    least_free = least_free.into_iter().chain(free).reduce(f64::min);
                    let others = others.unwrap_or(0);
                    gpus.push(GpuReading { others_mb: others / MEGABYTE, ..reading });
                }
                self.rooms.insert(key, room);
            }
            if let Some(free) = least_free {
                // Zero means that nothing is known.
                backend.set_free_vram((free * member.spec.total_vram_mb).max(1.0));
            } else if fleet.gpus.0.load().contains_key(&backend.id) {
                backend.set_free_vram(member.spec.free_vram_mb);
            }
            if !gpus.is_empty() {
                readings.insert(backend.id.clone(), gpus);
            }
        }
        fleet.gpus.0.store(Arc::new(readings));
    }

    fn nvml(&mut self) -> Option<&Nvml> {
        let is_due = self.failed_to_load_at.is_none_or(|at| at.elapsed() >= LOAD_AGAIN_AFTER);
        if self.nvml.is_none() && is_due {
            match Nvml::init() {
                Ok(nvml) => self.nvml = Some(nvml),
                Err(error) => {
                    if self.failed_to_load_at.replace(Instant::now()).is_none() {
                        log::warn!("no GPU is read until NVML loads: {error}");
                    }
                }
            }
        }
        self.nvml.as_ref()
    }

    fn read(&mut self, name: &str) -> Option<(GpuReading, Option<Memory>)> {
        let read = read_device(self.nvml()?, name);
        match &read {
            Ok(_) => _ = self.failing.remove(name),
            Err(error) if self.failing.insert(name.into()) => {
                log::warn!("GPU {name} cannot be read: {error}")
            }
            Err(_) => {}
        }
        read.ok()
    }
}

/// Changes when the engine loads a model, which may be a new process. `None` while it does not run.
fn life_of(backend: &Backend, fleet: &Fleet) -> Option<String> {
    let facts = backend.facts().unwrap_or_default();
    let loaded = facts.models.iter().flatten().filter(|model| model.loaded == Some(true));
    let names = Vec::from_iter(loaded.map(|model| model.name.as_str()));
    backend.condition(fleet.clock.now()).is_running().then(|| names.join(" "))
}

fn read_device(nvml: &Nvml, name: &str) -> Result<(GpuReading, Option<Memory>), NvmlError> {
    let device = match name.parse() {
        Ok(index) => nvml.device_by_index(index)?,
        Err(_) => nvml.device_by_uuid(name)?,
    };
    let memory = match device.memory_info() {
        Ok(memory) => Some(memory),
        Err(NvmlError::NotSupported | NvmlError::NoPermission) => None,
        Err(error) => return Err(error),
    };
    // Only the strict call's error gives the bits that the crate does not know.
    let throttles = match device.current_throttle_reasons_strict() {
        Err(NvmlError::IncorrectBits(Bits::U64(bits))) => ThrottleReasons::from_bits_retain(bits),
        read => read.unwrap_or(ThrottleReasons::NONE),
    };
    let throttle = THROTTLES.into_iter().find(|(bit, _)| throttles.contains(*bit));
    let processes = device.running_compute_processes().unwrap_or_default().into_iter();
    let processes = processes.filter_map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
        UsedGpuMemory::Unavailable => None,
    });
    let reading = GpuReading {
        name: name.into(),
        total_mb: memory.as_ref().map(|memory| memory.total / MEGABYTE),
        free_mb: memory.as_ref().map(|memory| memory.free / MEGABYTE),
        others_mb: 0,
        temperature_c: device.temperature(TemperatureSensor::Gpu).ok(),
        throttled_by: throttle.map(|(_, cause)| cause.into()),
    };
    Ok((reading, memory.map(|memory| Memory { free: memory.free, processes: processes.collect() })))
}
