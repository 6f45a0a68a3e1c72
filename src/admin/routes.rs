//! The gateway's own routes, each listed once.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AdminEndpoint {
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
    pub(super) endpoint: AdminEndpoint,
    /// As the `Allow` header lists them.
    pub(super) methods: &'static str,
    /// What stands for the `*` in its path.
    pub(super) argument: &'a str,
}

const READ: &str = "GET, HEAD";

const ROUTES: &[(&str, &str, AdminEndpoint)] = &[
    ("/health", READ, AdminEndpoint::Health),
    ("/healthz", READ, AdminEndpoint::Health),
    ("/livez", READ, AdminEndpoint::Live),
    ("/readyz", READ, AdminEndpoint::Ready),
    ("/", READ, AdminEndpoint::Dashboard),
    ("/dashboard", READ, AdminEndpoint::Dashboard),
    ("/metrics", READ, AdminEndpoint::Metrics),
    ("/debug/status", READ, AdminEndpoint::Status),
    ("/debug/usage", READ, AdminEndpoint::Usage),
    ("/debug/events", READ, AdminEndpoint::Events),
    ("/debug/charts", READ, AdminEndpoint::Charts),
    ("/debug/requests", READ, AdminEndpoint::Stories),
    ("/debug/metrics", READ, AdminEndpoint::DebugMetrics),
    ("/debug/workers", READ, AdminEndpoint::Workers),
    ("/debug/engine", READ, AdminEndpoint::Engine),
    ("/debug/affinity", READ, AdminEndpoint::Affinity),
    ("/debug/admission", READ, AdminEndpoint::Admission),
    ("/debug/predictions", READ, AdminEndpoint::Predictions),
    ("/debug/explain", "GET, HEAD, POST", AdminEndpoint::Explain),
    ("/debug/refused", READ, AdminEndpoint::Refused),
    ("/debug/reset_stats", "POST", AdminEndpoint::ResetStats),
    ("/debug/backends", "POST", AdminEndpoint::OriginalAdd),
    ("/debug/backends/*", "DELETE", AdminEndpoint::OriginalRemove),
    ("/admin/openapi.json", READ, AdminEndpoint::Description),
    ("/admin/keys", "GET, HEAD, POST", AdminEndpoint::Keys),
    ("/admin/keys/*", "DELETE", AdminEndpoint::Key),
    ("/admin/backends", "GET, HEAD, POST", AdminEndpoint::Backends),
    ("/admin/backends/*/drain", "PUT, DELETE", AdminEndpoint::Drain),
    ("/admin/backends/*", "GET, HEAD, DELETE", AdminEndpoint::Backend),
    ("/admin/refused", "DELETE", AdminEndpoint::ClearRefused),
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

impl AdminEndpoint {
    /// Even to be read, and even from loopback.
    pub(super) fn needs_key(self) -> bool {
        matches!(self, Self::Keys | Self::Backends | Self::Backend)
    }

    /// Anyone may ask these.
    pub(super) fn is_health(self) -> bool {
        matches!(self, Self::Health | Self::Live | Self::Ready)
    }
}
