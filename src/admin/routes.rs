//! The gateway's own routes, each listed once.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Endpoint {
    Health,
    Live,
    Ready,
    Dashboard,
    Metrics,
    Status,
    Usage,
    Events,
    Charts,
    Stories,
    DebugMetrics,
    Workers,
    Engine,
    Affinity,
    Admission,
    Predictions,
    Explain,
    Refused,
    ResetStats,
    OriginalAdd,
    OriginalRemove,
    Description,
    Keys,
    Key,
    Backends,
    Backend,
    Drain,
    ClearRefused,
}

pub(super) struct AdminRoute<'a> {
    pub(super) endpoint: Endpoint,
    /// As the `Allow` header lists them.
    pub(super) methods: &'static str,
    /// What stands for the `*` in its path.
    pub(super) argument: &'a str,
}

const READ: &str = "GET, HEAD";

const ROUTES: &[(&str, &str, Endpoint)] = &[
    ("/health", READ, Endpoint::Health),
    ("/healthz", READ, Endpoint::Health),
    ("/livez", READ, Endpoint::Live),
    ("/readyz", READ, Endpoint::Ready),
    ("/", READ, Endpoint::Dashboard),
    ("/dashboard", READ, Endpoint::Dashboard),
    ("/metrics", READ, Endpoint::Metrics),
    ("/debug/status", READ, Endpoint::Status),
    ("/debug/usage", READ, Endpoint::Usage),
    ("/debug/events", READ, Endpoint::Events),
    ("/debug/charts", READ, Endpoint::Charts),
    ("/debug/requests", READ, Endpoint::Stories),
    ("/debug/metrics", READ, Endpoint::DebugMetrics),
    ("/debug/workers", READ, Endpoint::Workers),
    ("/debug/engine", READ, Endpoint::Engine),
    ("/debug/affinity", READ, Endpoint::Affinity),
    ("/debug/admission", READ, Endpoint::Admission),
    ("/debug/predictions", READ, Endpoint::Predictions),
    ("/debug/explain", "GET, HEAD, POST", Endpoint::Explain),
    ("/debug/refused", READ, Endpoint::Refused),
    ("/debug/reset_stats", "POST", Endpoint::ResetStats),
    ("/debug/backends", "POST", Endpoint::OriginalAdd),
    ("/debug/backends/*", "DELETE", Endpoint::OriginalRemove),
    ("/admin/openapi.json", READ, Endpoint::Description),
    ("/admin/keys", "GET, HEAD, POST", Endpoint::Keys),
    ("/admin/keys/*", "DELETE", Endpoint::Key),
    ("/admin/backends", "GET, HEAD, POST", Endpoint::Backends),
    ("/admin/backends/*/drain", "PUT, DELETE", Endpoint::Drain),
    ("/admin/backends/*", "GET, HEAD, DELETE", Endpoint::Backend),
    ("/admin/refused", "DELETE", Endpoint::ClearRefused),
];

pub(super) fn find(path: &str) -> Option<AdminRoute<'_>> {
    ROUTES.iter().find_map(|&(pattern, methods, endpoint)| {
        let argument = match pattern.split_once('*') {
            Some((start, end)) => path.strip_prefix(start)?.strip_suffix(end)?,
            None => (path == pattern).then_some("")?,
        };
        Some(AdminRoute { endpoint, methods, argument })
    })
}

/// Whether a normalised path on the data port is answered here and never by a backend. All of
/// `/debug` is, and `/` is not.
pub(crate) fn owns(path: &str) -> bool {
    match path.strip_prefix("/debug") {
        Some(rest) => rest.is_empty() || rest.starts_with('/'),
        None => path != "/" && find(path).is_some(),
    }
}

impl Endpoint {
    /// Even to be read, and even from loopback.
    pub(super) fn needs_key(self) -> bool {
        matches!(self, Self::Keys | Self::Backends | Self::Backend)
    }

    /// Anyone may ask these.
    pub(super) fn is_health(self) -> bool {
        matches!(self, Self::Health | Self::Live | Self::Ready)
    }
}
