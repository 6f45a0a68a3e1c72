//! The ways a mock can be told to fail.

use std::str::FromStr;

/// "Work" is every request but the probes: health, metrics, version and the model list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Work gets this status.
    Status(u16),
    /// Work is read, and its connection closed with no answer.
    Reset,
    /// Every path gets 503.
    Loading,
    /// The engine takes no steps until healed. Probes answer, and streams get their headers.
    Hang,
    /// Nothing answers or moves until healed.
    Frozen,
    /// Probes wait this many milliseconds.
    SlowProbes(u64),
    /// Work waits this many milliseconds before anything is sent.
    DelayHeaders(u64),
    /// A reply breaks after this many tokens, if it has more.
    AtToken(usize, Break),
    EndlessMetrics,
    /// A request with `stream_options` gets 400.
    RefuseStreamOptions,
}

/// How a stream breaks. A JSON reply stalls, gets 500 for `Error`, and is otherwise cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Break {
    Cut,
    /// Silence until healed; the reply then goes on.
    Stall,
    /// An error event, then `[DONE]`.
    Error,
    /// The body ends properly, with no finish reason and no `[DONE]`.
    CleanEnd,
    /// Half of the next event, then a cut.
    HalfEvent,
    EndlessEvent,
}

impl Fault {
    pub const SPELLINGS: &str = "status=CODE, reset, loading, hang, frozen, slow-probes=MS, \
        delay-headers=MS, endless-metrics, refuse-stream-options; after N tokens: cut=N, stall=N, \
        error=N, clean-end=N, half-event=N, endless-event=N";
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Fault, String> {
        let unknown = || format!("{text:?} is not a fault; use one of {}", Fault::SPELLINGS);
        let Some((name, number)) = text.split_once('=') else {
            return match text {
                "reset" => Ok(Fault::Reset),
                "loading" => Ok(Fault::Loading),
                "hang" => Ok(Fault::Hang),
                "frozen" => Ok(Fault::Frozen),
                "endless-metrics" => Ok(Fault::EndlessMetrics),
                "refuse-stream-options" => Ok(Fault::RefuseStreamOptions),
                _ => Err(unknown()),
            };
        };
        let number: u32 = number.parse().map_err(|_| unknown())?;
        let at = |how| Ok(Fault::AtToken(number as usize, how));
        match name {
            "status" if (200..600).contains(&number) => Ok(Fault::Status(number as u16)),
            "slow-probes" => Ok(Fault::SlowProbes(number.into())),
            "delay-headers" => Ok(Fault::DelayHeaders(number.into())),
            "cut" => at(Break::Cut),
            "stall" => at(Break::Stall),
            "error" => at(Break::Error),
            "clean-end" => at(Break::CleanEnd),
            "half-event" => at(Break::HalfEvent),
            "endless-event" => at(Break::EndlessEvent),
            _ => Err(unknown()),
        }
    }
}

/// The faults in force, each with the requests that it has left.
#[derive(Default)]
pub(crate) struct Faults(Vec<(Fault, Option<u32>)>);

impl Faults {
    pub(crate) fn add(&mut self, fault: Fault, times: Option<u32>) {
        self.0.push((fault, times));
    }

    pub(crate) fn has(&self, fault: Fault) -> bool {
        self.0.iter().any(|(active, _)| *active == fault)
    }

    /// Spends one use of the first fault that `pick` accepts.
    pub(crate) fn take<T>(&mut self, pick: impl Fn(Fault) -> Option<T>) -> Option<T> {
        self.0.iter_mut().filter(|(_, left)| *left != Some(0)).find_map(|(fault, left)| {
            let picked = pick(*fault)?;
            *left = left.map(|left| left - 1);
            Some(picked)
        })
    }

    pub(crate) fn take_one(&mut self, fault: Fault) -> bool {
        self.take(|active| (active == fault).then_some(())).is_some()
    }
}
