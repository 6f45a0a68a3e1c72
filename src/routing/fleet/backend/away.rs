//! An engine on demand that gets no requests now, as pricing and the reports see it. `switching`
//! decides that, and keeps it up to date.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Instant, Millis};

/// A new time of a switch counts for this part of what is believed.
const LEARNING_RATE: f64 = 0.3;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Away {
    pub(crate) state: &'static str,
    /// For the operator. It may hold the engine's output, which no client is shown.
    pub(crate) reason: String,
    /// For a client that waits.
    pub(crate) why_wait: &'static str,
    pub(crate) obstacle: Option<WakeObstacle>,
    /// What a wake has taken before, and when the one under way began.
    pub(crate) takes: Millis,
    pub(crate) waking_since: Option<Instant>,
}

/// Why an engine cannot be woken.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WakeObstacle {
    pub(crate) cause: Arc<str>,
    pub(crate) until: Instant,
}

/// Each is `None` until it was timed. It is saved and told to other gateways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SwitchTimes {
    pub(crate) from_sleep: Option<Millis>,
    pub(crate) from_stop: Option<Millis>,
    pub(crate) rest: Option<Millis>,
}

impl SwitchTimes {
    pub(crate) fn learn(time: &mut Option<Millis>, took: Millis) {
        *time = Some(time.map_or(took, |known| known + LEARNING_RATE * (took - known)));
    }

    /// A file or a bulletin may hold anything.
    pub(crate) fn sound(self) -> Self {
        let keep = |time: Option<Millis>| time.filter(|it| (0.0..1e10).contains(&it.0));
        Self {
            from_sleep: keep(self.from_sleep),
            from_stop: keep(self.from_stop),
            rest: keep(self.rest),
        }
    }
}

impl Away {
    /// Before its first look.
    pub(crate) fn unknown() -> Self {
        Self {
            state: "starting",
            reason: "not probed yet".into(),
            why_wait: "the gateway is finding out whether the model is loaded",
            obstacle: None,
            takes: Millis::ZERO,
            waking_since: None,
        }
    }

    pub(crate) fn obstacle_at(&self, now: Instant) -> Option<&WakeObstacle> {
        self.obstacle.as_ref().filter(|it| now < it.until)
    }

    /// The greatest is the first that could serve.
    pub(crate) fn nearness(&self, now: Instant) -> impl Ord + use<> {
        (self.obstacle_at(now).is_none(), self.waking_since.is_some(), self.state == "waking")
    }

    /// At the least.
    pub(crate) fn ready_in(&self, now: Instant) -> Millis {
        (self.takes - (now - self.waking_since.unwrap_or(now))).max(Millis::ZERO)
    }
}
