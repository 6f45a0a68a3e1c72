//! A scenario's models and devices, where there are more models than the devices hold.

use super::Ms;

/// Of a switch. The rest is the wake.
const SHARE_OF_SLEEP: f64 = 0.2;

/// Each model is installed on every device, and a device holds one at a time.
#[derive(Clone, Debug)]
pub(crate) struct Swapping {
    pub(crate) models: usize,
    pub(crate) devices: usize,
    pub(crate) switch: Ms,
    /// By conversation.
    pub(crate) model_of: Vec<usize>,
    /// The conversations of agents, which come first.
    pub(super) agents: usize,
    pub(super) until: Ms,
}

impl Swapping {
    pub(crate) fn model_name(model: usize) -> String {
        format!("model-{model}")
    }

    /// The model and the device of each engine.
    pub(crate) fn engines(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.devices).flat_map(|device| (0..self.models).map(move |model| (model, device)))
    }

    pub(crate) fn engine_of(&self, model: usize, device: usize) -> usize {
        device * self.models + model
    }

    pub(crate) fn sleep_time(&self) -> Ms {
        SHARE_OF_SLEEP * self.switch
    }

    pub(crate) fn wake_time(&self) -> Ms {
        self.switch - self.sleep_time()
    }
}
