//! The types of single settings.

use std::borrow::Cow;

macro_rules! choices {
    ($($name:ident { $($variant:ident = $text:literal),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name { $($variant),* }

        impl $name {
            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }
        }
    )*};
}

choices! {
    Strategy { Phased = "phased", Nlms = "nlms", Rls = "rls", Ewma = "ewma", Static = "static",
        RoundRobin = "round_robin", LeastLoaded = "least_loaded", Sticky = "sticky", Hash = "hash", IpHash = "ip_hash" }
    NlmsMode { Dual = "dual", Single = "single" }
    Ablation { Full = "full", NoQueue = "no_queue", NoVram = "no_vram", NoVramHard = "no_vram_hard",
        NoTier = "no_tier", NoCache = "no_cache", NoDual = "no_dual" }
    AdmissionMode { Empirical = "empirical", Strict = "strict", RankOnly = "rank_only", Absolute = "absolute" }
    SloTarget { FirstToken = "first_token", Total = "total" }
    Overflow { Clamp = "clamp", Reject = "reject" }
    UnknownModel { Reject = "reject", Forward = "forward" }
    LogFormat { Text = "text", Json = "json" }
    Tier { Small = "small", Large = "large" }
}

/// A key. It never shows in output.
#[derive(Clone, PartialEq)]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn new(key: impl Into<String>) -> Self {
        Self(key.into())
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<hidden>")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Listener {
    /// `host:port`, `[v6]:port` or `unix:PATH`.
    pub(crate) address: String,
    pub(crate) tls: bool,
}

/// Text with nginx variables.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Template(String);

/// What a [`Template`] can say about a request.
pub(crate) struct Variables<'a> {
    pub(crate) headers: &'a http::HeaderMap,
    pub(crate) uri: &'a http::Uri,
    pub(crate) client: Option<std::net::SocketAddr>,
    pub(crate) server_port: Option<u16>,
    pub(crate) tls: bool,
    pub(crate) request_id: &'a str,
    /// The chosen backend's authority; empty before one is chosen.
    pub(crate) proxy_host: &'a str,
}

impl Template {
    pub(crate) fn render(&self, _variables: &Variables<'_>) -> String {
        self.0.clone()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Locations(Vec<String>);

impl Locations {
    /// The path that a normalised request path is served as, or `None` for a 404.
    pub(crate) fn map<'a>(&self, path: &'a str) -> Option<Cow<'a, str>> {
        Some(Cow::Borrowed(path))
    }
}
