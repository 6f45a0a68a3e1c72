//! The routes by which an engine gives up its device's memory, and takes it again.
//!
//! vLLM is put to sleep at level 1. If somebody else chose level 2, its weights are reloaded as it
//! wakes. SGLang does not say whether it sleeps, so a gateway that starts asks it for a token.

use serde_json::{Value, json};

use super::{EngineReply, ModelFacts};

pub(crate) enum Sleep {
    /// The whole server sleeps.
    Server(ServerSleep),
    /// The server stays, and each of its models is loaded and unloaded.
    Models(ModelSleep),
}

pub(crate) struct ServerSleep {
    pub(crate) ask: Asking,
    pub(crate) sleep: Post,
    pub(crate) wake: Post,
    pub(crate) deep: Option<DeepSleep>,
    /// What it must be started with, for the message if it lacks the routes.
    pub(crate) options: &'static str,
}

/// Whether its metrics show a sleep that has dropped the weights, and the way back from that.
type DeepSleep = (fn(&EngineReply) -> bool, &'static [Post]);

/// How to find out whether a server sleeps.
pub(crate) enum Asking {
    /// This page has `is_sleeping`.
    Page(&'static str),
    /// This path generates a token, and fails after a while if it sleeps. So dio asks only when it
    /// does not know.
    Trial(&'static str),
}

pub(crate) struct ModelSleep {
    /// Tried in turn, until one takes the model.
    pub(crate) load: &'static [Post],
    pub(crate) unload: Post,
    /// `None` if this server cannot load on request.
    pub(crate) state: fn(&ModelFacts) -> Option<Loading>,
    pub(crate) options: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loading {
    NotLoaded,
    UnderWay,
    Loaded,
    Failed,
}

pub(crate) struct Post {
    pub(crate) path: &'static str,
    /// A JSON object.
    pub(crate) body: &'static str,
}

impl Post {
    pub(super) const fn to(path: &'static str) -> Self {
        Self { path, body: "{}" }
    }

    pub(crate) fn body_for(&self, model: &str) -> String {
        let mut body: Value = serde_json::from_str(self.body).unwrap_or_else(|_| json!({}));
        body["model"] = model.into();
        body.to_string()
    }
}
