//! The routers that a benchmark compares.

use serde_json::json;

use super::error::BadContender;
use super::rivals::Rival;
use crate::config::{self, Settings, StrategyName};
use crate::routing::{self, Candidate, Policy};

#[derive(Clone)]
pub(crate) struct Contender {
    pub(crate) name: String,
    pub(crate) kind: Kind,
}

#[derive(Clone)]
pub(crate) enum Kind {
    /// Gateways that take requests in turn, with the text of their settings file.
    Dio { settings: String, gateways: usize },
    /// The gateway with another ranking, in virtual time.
    Custom(Policy),
    /// Another rule for swapping models, with the device of each model.
    Swapper(Rival, Vec<usize>),
    /// A shell command that starts a router on a simulated fleet.
    Command(String),
    /// A router or engine that is already running.
    Url(String),
}

/// The rule of arXiv 2603.15202: prefill tokens to go, times requests in flight.
struct LMetric;

impl routing::Strategy for LMetric {
    fn score(&self, at: &Candidate<'_>) -> f64 {
        let uncached = (at.prompt_tokens - at.cached_tokens).max(1.0);
        (at.queued_tokens + uncached) * (at.in_flight + 1) as f64
    }
}

/// A threshold rule: follow a match of 30% or more, up to a lead of 64 requests.
struct CacheAware;

impl routing::Strategy for CacheAware {
    fn score(&self, at: &Candidate<'_>) -> f64 {
        let matched = at.cached_tokens / at.prompt_tokens.max(1.0);
        at.in_flight as f64 - if matched > 0.3 { 64.0 * matched } else { 0.0 }
    }
}

impl Contender {
    /// Reads a rule's name, or `STRATEGY[,SECTION.KEY=VALUE]...`.
    pub(crate) fn parse(text: &str) -> Result<Contender, BadContender> {
        let kind = match text {
            "lmetric" => Kind::Custom(Policy::default().with_strategy(LMetric)),
            "cache_aware" => Kind::Custom(Policy::default().with_strategy(CacheAware)),
            _ => Kind::Dio { settings: settings_file(text)?, gateways: 1 },
        };
        Ok(Contender { name: text.into(), kind })
    }

    /// Reads `NAME=COMMAND`.
    pub(crate) fn command(text: &str) -> Result<Contender, BadContender> {
        let (name, command) = text.split_once('=').ok_or(BadContender::Unnamed)?;
        Ok(Contender { name: name.into(), kind: Kind::Command(command.into()) })
    }

    pub(crate) fn url(text: &str) -> Result<Contender, BadContender> {
        let full = if text.contains("://") { text.into() } else { format!("http://{text}") };
        let url = url::Url::parse(&full)?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(BadContender::Scheme);
        }
        // The name goes into reports, so it leaves out any password.
        let name = url[url::Position::BeforeHost..].trim_end_matches('/').into();
        Ok(Contender { name, kind: Kind::Url(full) })
    }

    pub(crate) fn gateways(mut self, count: usize) -> Contender {
        if let Kind::Dio { gateways, .. } = &mut self.kind {
            *gateways = count;
        }
        self
    }

    pub(crate) fn named(self, name: &str) -> Contender {
        Contender { name: name.into(), ..self }
    }
}

pub(crate) fn load(settings: &str) -> Result<Settings, BadContender> {
    let loaded = config::from_yaml(settings, "--router").map_err(BadContender::Settings)?;
    Ok(loaded.settings)
}

fn settings_file(text: &str) -> Result<String, BadContender> {
    let mut parts = text.split(',');
    let strategy =
        StrategyName::parse(parts.next().unwrap_or("")).map_err(BadContender::Strategy)?;
    let mut file = json!({"backends": [], "scheduler": {"strategy": strategy.name()}});
    for part in parts {
        let setting =
            part.split_once('=').and_then(|(key, value)| Some((key.split_once('.')?, value)));
        let Some(((section @ ("server" | "scheduler" | "admission"), key), value)) = setting else {
            return Err(BadContender::NotSetting(part.into()));
        };
        file[section][key] = json!(value);
    }
    let file = file.to_string();
    load(&file).map(|_| file)
}
