//! A backend as the operator describes it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;

use super::address::url_path;
use super::field::{Field, field};
use super::node::Node;
use super::reader::{Reader, not_a_choice};
use super::rules::{amount, each, host, if_set, scale, within};
use super::template::Template;
use super::value::{Fraction, Value, parsed};
use super::{
    Address, ApiStyle, BadValue, Discover, MemorySize, OnDemand, PoolKind, PoolPlace, Quota,
    Secret, Tier,
};
use crate::engines::Engine;

macro_rules! backend {
    ($(
        $(#[doc = $doc:literal])*
        $name:ident: $ty:ty = $default:expr, $key:literal $(, $rule:expr)?;
    )*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct BackendSpec {
            pub(crate) id: String,
            pub(crate) address: Address,
            /// Its pools, where the settings name any.
            pub(crate) places: Vec<PoolPlace>,
            /// What those say that it is.
            pub(crate) kind: PoolKind,
            $($(#[doc = $doc])* pub(crate) $name: $ty,)*
        }

        impl BackendSpec {
            pub(crate) fn new(id: impl Into<String>, address: Address) -> Self {
                Self { id: id.into(), address, places: Vec::new(), kind: PoolKind::Engines, $($name: $default,)* }
            }
        }

        pub(super) static BACKEND_FIELDS: &[Field<BackendSpec>] =
            &[$(field!($name, $ty, [$($doc)*], $key $(, $rule)?),)*];
    };
}

backend! {
    /// How the URL's host is looked up. In Kubernetes it is `NAME[.NAMESPACE]`, and each Pod is a backend.
    discover: Discover = Discover::Dns, "discover";
    /// Route to each data-parallel rank of a vLLM or SGLang server, as its metrics show them.
    route_to_ranks: bool = true, "route_to_ranks";
    /// The server's kind. Unset, it is discovered.
    engine: Option<Engine> = None, "engine";
    /// `tgi_generate` translates requests for a TGI that has no OpenAI routes.
    api_style: ApiStyle = ApiStyle::OpenAi, "api_style";
    /// The models it serves. Empty, they are discovered.
    models: Vec<String> = Vec::new(), "models";
    /// For a model, this backend's own name for it.
    model_names: BTreeMap<String, String> = BTreeMap::new(), "model_names";
    /// What `/api/show` says that its models can do: `completion`, `tools`, `vision`, `thinking`, `embedding`.
    capabilities: Vec<String> = Vec::new(), "capabilities";
    /// The size class that `X-DIO-Tier` asks for.
    tier: Tier = Tier::Small, "tier";
    /// Its GPU memory.
    total_vram_mb: f64 = 24_000.0, "total_vram_mb", scale;
    /// Its free GPU memory, unless `gpus` are read.
    free_vram_mb: f64 = 24_000.0, "free_vram_mb", amount;
    /// Its GPUs on this host, by index or UUID as `nvidia-smi -L` lists them. They are read through NVML.
    gpus: Vec<String> = Vec::new(), "gpus", each(gpu);
    /// Names for the GPUs that it shares with other backends, so that engines [on demand](models.md) take turns there.
    devices: Vec<String> = Vec::new(), "devices", distinct;
    /// What it takes on each of its `devices`, such as `30GiB`. Unset, all.
    memory: Option<MemorySize> = None, "memory";
    /// How dio may wake and rest it. Unset, it is always up.
    on_demand: Option<Arc<OnDemand>> = None, "on_demand";
    /// Key sent to it. A server that is no known engine gets it only with probes, inference and `passthrough_allow`.
    api_key: Option<Secret> = None, "api_key";
    /// Headers to set on its requests. A paid API gets these, and not those of `server.set_headers`.
    set_headers: BTreeMap<String, Template> = BTreeMap::new(), "set_headers";
    /// Key sent with probes and scrapes only.
    probe_key: Option<Secret> = None, "probe_key";
    /// Path to probe. Unset, the one that suits the engine.
    health_path: Option<String> = None, "health_path", if_set(url_path);
    /// Path to scrape. Unset, the one that suits the engine.
    metrics_path: Option<String> = None, "metrics_path", if_set(url_path);
    /// Its relative speed: a prior for learned routing, exact under `round_robin`.
    weight: u32 = 1, "weight", within(1..=10_000);
    /// Most requests sent to it at once; 0 is no limit.
    max_conns: usize = 0, "max_conns", within(0..=1_000_000);
    /// Requests that the engine runs at once. Unset, it is read or learned.
    slots: Option<usize> = None, "slots", if_set(within(1..=1_000_000));
    /// Failures in a row, shown to be its fault, that take it out of use; 0 turns counting off.
    max_fails: u32 = 3, "max_fails";
    /// The longest rest between its trials while it is out. The first is 1 s, and each doubles.
    fail_timeout: Duration = Duration::from_secs(10), "fail_timeout";
    /// Use it only when the others are out or full.
    backup: bool = false, "backup";
    /// Makes it a canary, which gets this part of new conversations, such as `5%`.
    traffic_share: Option<Fraction> = None, "traffic_share";
    /// It is a paid API: a last resort, for clients with `allow_paid` only.
    paid: Option<bool> = None, "paid";
    /// Most requests sent to it in any 60 seconds; 0 is no limit. Unset, 60 if it is `paid`.
    requests_per_minute: Option<u64> = None, "requests_per_minute";
    /// The [budget](teams.md#budgets) for all that is sent to it.
    quota: Option<Quota> = None, "quota";
    /// Never use it.
    down: bool = false, "down";
    /// Check its certificate.
    tls_verify: bool = true, "tls_verify";
    /// PEM file of the authorities to trust, in place of the system's.
    tls_ca: Option<PathBuf> = None, "tls_ca";
    /// The name to ask for and to check. Unset, the URL's host.
    tls_name: Option<String> = None, "tls_name", if_set(host);
}

/// An outage must not run up a bill without bounds.
const PAID_REQUESTS_PER_MINUTE: u64 = 60;

impl BackendSpec {
    /// Stands for what its `run` starts. A process of another recipe must not answer for it.
    pub(crate) fn recipe(&self) -> Option<u64> {
        let run = self.on_demand.as_ref()?.run.as_ref()?;
        let text = format!("{}\0{}", run.text, self.models.first().unwrap_or(&self.id));
        Some(xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }

    pub(crate) fn is_marked_paid(&self) -> bool {
        self.paid == Some(true)
    }

    pub(crate) fn most_requests_a_minute(&self) -> Option<u64> {
        let if_paid = self.is_marked_paid().then_some(PAID_REQUESTS_PER_MINUTE);
        self.requests_per_minute.or(if_paid).filter(|&most| most > 0)
    }
}

fn distinct(mut names: Vec<String>) -> Result<Vec<String>, BadValue> {
    names.sort();
    names.dedup();
    Ok(names)
}

fn gpu(name: String) -> Result<String, BadValue> {
    let is_uuid = name.starts_with("GPU-") && valid_backend_id(&name);
    if is_uuid || name.parse::<u32>().is_ok() { Ok(name) } else { Err(BadValue::NotGpu(name)) }
}

/// Whether `id` can stand unescaped in a header, a path, a log line and a metric label.
pub(crate) fn valid_backend_id(id: &str) -> bool {
    id.len() <= 128
        && id.bytes().any(|byte| byte.is_ascii_alphanumeric())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._:-".contains(&byte))
}

impl Value for Engine {
    const HINT: &'static str = "NAME";
    const CHOICES: &'static [&'static str] = Engine::NAMES;

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        parsed(node, reader, |text| {
            Self::named(text).ok_or_else(|| not_a_choice(text, Self::CHOICES))
        })
    }

    fn show(&self) -> Json {
        self.name().into()
    }
}
