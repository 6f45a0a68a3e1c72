//! How a mock server is set up.

use crate::Spec;

#[derive(Clone, Debug, clap::Args)]
pub struct Config {
    /// Sent in the X-Mock-Name header of every reply
    #[arg(long, default_value = "mock")]
    pub name: String,
    /// A model to serve; repeat for more
    #[arg(long = "model", value_name = "NAME", default_value = "mock-model")]
    pub models: Vec<String>,
    /// Require this bearer token on every path
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// Context length to report and enforce [default: none]
    #[arg(long, value_name = "TOKENS")]
    pub context: Option<usize>,
    /// Mean length of a reply whose request names none
    #[arg(long, value_name = "TOKENS", default_value_t = 24)]
    pub reply_tokens: usize,
    /// Close a connection that is idle for this long [default: never]
    #[arg(long, value_name = "MS")]
    pub keep_alive_ms: Option<u64>,
    /// Leave cached tokens out of a chat's usage, as vLLM does by default
    #[arg(long)]
    pub hide_cached_tokens: bool,
    /// Have vLLM's sleep routes, and take this long to wake
    #[arg(long, value_name = "MS", value_parser = crate::spec::non_negative)]
    pub wake_ms: Option<f64>,
    /// Take this long to fall asleep [default: 0]
    #[arg(long, value_name = "MS", requires = "wake_ms", value_parser = crate::spec::non_negative)]
    pub sleep_ms: Option<f64>,
    /// Start asleep
    #[arg(long, requires = "wake_ms")]
    pub asleep: bool,
    /// Keep recent requests for `Mock::requests`.
    #[arg(skip)]
    pub record: bool,
    #[arg(skip = Spec::GPU)]
    pub spec: Spec,
}

impl Config {
    /// An engine with these constants that serves `mock-model` and records requests.
    pub fn new(spec: Spec) -> Config {
        Config {
            name: "mock".into(),
            models: vec!["mock-model".into()],
            api_key: None,
            context: None,
            reply_tokens: 24,
            keep_alive_ms: None,
            hide_cached_tokens: false,
            wake_ms: None,
            sleep_ms: None,
            asleep: false,
            record: true,
            spec,
        }
    }

    /// Replies at once.
    pub fn instant() -> Config {
        Config::paced(0.0)
    }

    /// Takes `ms` for each token.
    pub fn paced(ms: f64) -> Config {
        Config::new(Spec::paced(ms))
    }

    pub fn named(self, name: &str) -> Config {
        Config { name: name.into(), ..self }
    }

    pub fn serving(self, models: &[&str]) -> Config {
        Config { models: models.iter().map(|&model| model.into()).collect(), ..self }
    }

    /// Starts asleep, and takes these times to wake and to sleep.
    pub fn sleeping(self, wake_ms: f64, sleep_ms: f64) -> Config {
        Config { wake_ms: Some(wake_ms), sleep_ms: Some(sleep_ms), asleep: true, ..self }
    }

    pub fn with_key(self, key: &str) -> Config {
        Config { api_key: Some(key.into()), ..self }
    }
}
