//! The engines on demand, as `dio status` and the dashboard show them.

use serde::{Deserialize, Serialize};

use crate::gateway::Gateway;
use crate::model::Millis;
use crate::routing::{DeviceView, LifeChange, SwitchingView, WaitView};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SwitchingStatus {
    pub(crate) devices: Vec<DeviceStatus>,
    /// At this gateway, the longest first.
    pub(crate) waiting: Vec<WaitStatus>,
    /// The earliest first.
    pub(crate) timeline: Vec<ChangeStatus>,
    /// The store is away, so nothing is switched.
    pub(crate) frozen: bool,
    pub(crate) now_ms: u64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct DeviceStatus {
    /// `None` stands for the engines that name no device.
    pub(crate) name: Option<String>,
    pub(crate) size_bytes: Option<u64>,
    /// From 0 to 1, or more if it was found overfilled.
    pub(crate) used: f64,
    pub(crate) engines: Vec<EngineStatus>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct EngineStatus {
    pub(crate) backend: String,
    pub(crate) state: String,
    /// It takes memory, or is about to.
    pub(crate) active: bool,
    pub(crate) models: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct WaitStatus {
    pub(crate) model: String,
    pub(crate) batch: bool,
    pub(crate) requests: usize,
    pub(crate) longest_ms: Millis,
    pub(crate) reason: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ChangeStatus {
    pub(crate) at_ms: u64,
    pub(crate) backend: String,
    pub(crate) state: String,
    /// It goes on from the backend's id. Empty for a step that is no news.
    pub(crate) text: String,
}

impl SwitchingStatus {
    pub(super) fn of(gateway: &Gateway) -> Self {
        let SwitchingView { devices, waits, timeline, is_frozen } =
            gateway.router.switcher().switching_view(gateway.now());
        let wait = |it: WaitView| WaitStatus {
            model: it.model.to_string(),
            batch: it.is_batch,
            requests: it.requests,
            longest_ms: it.longest,
            reason: it.why.into(),
        };
        let change = |it: LifeChange| ChangeStatus {
            at_ms: gateway.unix_ms(it.at) as u64,
            backend: it.backend.to_string(),
            state: it.state.into(),
            text: it.text,
        };
        Self {
            devices: devices.into_iter().map(DeviceStatus::of).collect(),
            waiting: waits.into_iter().map(wait).collect(),
            timeline: timeline.into_iter().map(change).collect(),
            frozen: is_frozen,
            now_ms: gateway.unix_now(),
        }
    }
}

impl DeviceStatus {
    fn of(device: DeviceView) -> Self {
        let engines = device.engines.into_iter().map(|it| EngineStatus {
            backend: it.backend.id.to_string(),
            state: it.state.into(),
            active: it.is_active,
            models: it.models.iter().map(|name| name.to_string()).collect(),
        });
        Self {
            name: device.name,
            size_bytes: device.size.map(|it| it.0),
            used: device.used_share,
            engines: engines.collect(),
        }
    }
}
