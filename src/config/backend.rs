//! A backend as the operator describes it.

use std::path::PathBuf;
use std::time::Duration;

use super::{Secret, Tier};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BackendSpec {
    pub(crate) id: String,
    pub(crate) address: Address,
    /// `None` is discovered.
    pub(crate) engine: Option<Engine>,
    pub(crate) api_style: ApiStyle,
    /// Empty is discovered.
    pub(crate) models: Vec<String>,
    pub(crate) tier: Tier,
    pub(crate) total_vram_mb: f64,
    pub(crate) free_vram_mb: f64,
    pub(crate) api_key: Option<Secret>,
    pub(crate) probe_key: Option<Secret>,
    pub(crate) health_path: Option<String>,
    pub(crate) metrics_path: Option<String>,
    pub(crate) weight: u32,
    /// 0 is no limit.
    pub(crate) max_conns: usize,
    /// Requests that the engine runs at once; `None` is read or learned.
    pub(crate) slots: Option<usize>,
    /// 0 turns counting off.
    pub(crate) max_fails: u32,
    pub(crate) fail_timeout: Duration,
    pub(crate) backup: bool,
    pub(crate) down: bool,
    pub(crate) tls_verify: bool,
    pub(crate) tls_ca: Option<PathBuf>,
    pub(crate) tls_name: Option<String>,
}

impl BackendSpec {
    pub(crate) fn new(id: impl Into<String>, address: Address) -> Self {
        Self {
            id: id.into(),
            address,
            engine: None,
            api_style: ApiStyle::OpenAi,
            models: Vec::new(),
            tier: Tier::Small,
            total_vram_mb: 24_000.0,
            free_vram_mb: 24_000.0,
            api_key: None,
            probe_key: None,
            health_path: None,
            metrics_path: None,
            weight: 1,
            max_conns: 0,
            slots: None,
            max_fails: 3,
            fail_timeout: Duration::from_secs(10),
            backup: false,
            down: false,
            tls_verify: true,
            tls_ca: None,
            tls_name: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) target: Target,
    pub(crate) tls: bool,
    /// Put before every path: empty, or with a leading and no trailing slash.
    pub(crate) base_path: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// `host` is a name or an IP address, without brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

impl Address {
    /// The backend's own `Host` header.
    pub(crate) fn authority(&self) -> String {
        let Target::Tcp { host, port } = &self.target else {
            return "localhost".into();
        };
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        if *port == if self.tls { 443 } else { 80 } { host } else { format!("{host}:{port}") }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Engine {
    Vllm,
    Sglang,
    Tgi,
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
    Ollama,
    /// Any other server of the OpenAI API.
    #[default]
    OpenAi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ApiStyle {
    OpenAi,
    TgiGenerate,
}
