//! How a request ended, as the metrics and the log name it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Outcome {
    #[default]
    Ok,
    /// A 4xx, from the gateway or an engine.
    ClientError,
    ClientLeft,
    /// Refused by admission or by a full queue.
    Shed,
    /// Refused by one of its client's limits.
    Limited,
    NoBackend,
    Failed,
    Timeout,
}

impl Outcome {
    /// Of a request that the gateway, or a backend, answered with this status.
    pub(crate) fn of_status(status: u16) -> Self {
        match status {
            ..400 => Self::Ok,
            429 => Self::Failed,
            400..500 => Self::ClientError,
            503 => Self::NoBackend,
            _ => Self::Failed,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ClientError => "client_error",
            Self::ClientLeft => "client_left",
            Self::Shed => "shed",
            Self::Limited => "limited",
            Self::NoBackend => "no_backend",
            Self::Failed => "failed",
            Self::Timeout => "timeout",
        }
    }
}
