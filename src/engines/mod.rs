//! What is particular to each kind of engine, as data and pure functions. No I/O.
//!
//! To add an engine, write a module with its [`Profile`] and name it in the list below.

mod errors;
mod facts;
mod health;
mod llama_cpp;
mod ollama;
mod openai;
mod profile;
mod prometheus;
mod quirks;
mod recognition;
mod sglang;
mod sleep;
#[cfg(test)]
mod tests;
mod text;
mod tgi;
mod vllm;

pub(crate) use self::facts::{EngineFacts, Gauges, ModelFacts, Nature, Probe};
pub(crate) use self::health::{KEY_REJECTED, health};
pub(crate) use self::ollama::GREETING as OLLAMA_GREETING;
pub(crate) use self::openai::{MODELS_PATH, models};
pub(crate) use self::profile::{Build, DetailsPage, OwnList, Profile, Routes, SelfLoading};
pub(crate) use self::quirks::{ChatContinuation, Quirks, SystemOrder, ToolChoices};
#[cfg(any(test, fuzzing))]
pub(crate) use self::recognition::gauges;
pub(crate) use self::recognition::{
    INFERENCE_PATHS, by_metrics, by_model_list, gauges_by_rank, nature,
};
pub(crate) use self::sleep::{Asking, Loading, ModelSleep, Post, ServerSleep, Sleep};
pub(crate) use self::text::json;

/// An engine's whole answer to one call.
pub(crate) type EngineReply = http::Response<bytes::Bytes>;

macro_rules! engines {
    ($($(#[$attribute:meta])* $variant:ident = $name:literal in $module:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub(crate) enum Engine {
            $($(#[$attribute])* #[serde(rename = $name)] $variant,)*
        }

        impl Engine {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];
            pub(crate) const NAMES: &[&str] = &[$($name),*];

            /// As settings, reports and saved state spell it.
            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub(crate) fn profile(self) -> &'static Profile {
                match self { $(Self::$variant => &$module::PROFILE),* }
            }
        }
    };
}

engines! {
    Vllm = "vllm" in vllm,
    Sglang = "sglang" in sglang,
    Tgi = "tgi" in tgi,
    LlamaCpp = "llama.cpp" in llama_cpp,
    Ollama = "ollama" in ollama,
    /// Any other server of the OpenAI API.
    #[default]
    OpenAi = "openai" in openai,
}

impl Engine {
    /// By any of its names, in any case and with any punctuation.
    pub(crate) fn named(text: &str) -> Option<Self> {
        let plain = |name: &str| name.to_ascii_lowercase().replace(['.', '-', '_'], "");
        let text = plain(text);
        Self::ALL.iter().copied().find(|engine| {
            engine.profile().other_names.iter().chain([&engine.name()]).any(|n| plain(n) == text)
        })
    }

    pub(crate) fn quirks(self) -> &'static Quirks {
        &self.profile().quirks
    }

    /// False for a server that is only known to speak the OpenAI API.
    pub(crate) fn is_recognised(self) -> bool {
        self != Self::OpenAi
    }
}
