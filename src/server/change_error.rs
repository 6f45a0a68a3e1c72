//! Why a reload, an upgrade or a drain did not happen in full.

use std::io;

use crate::config::ConfigErrors;
use crate::facts::Unavailable;

#[derive(Debug, thiserror::Error)]
pub(super) enum ChangeError {
    #[error("the gateway is stopping")]
    Stopping,
    #[error("this process has just been replaced; try again")]
    Replaced,
    #[error(transparent)]
    Config(#[from] ConfigErrors),
    #[error(
        "the running listeners are beyond loopback and would have no client_keys; \
         change listeners and keys together with `dio upgrade` or a restart"
    )]
    OpensListeners,
    #[error(
        "{closed} would lead nowhere, and {wanted} is not open; move a site with `dio upgrade` or a restart"
    )]
    MovesListener { closed: String, wanted: String },
    #[error("no backend {id:?}; there are: {}", known.join(", "))]
    NoBackend { id: String, known: Vec<String> },
    #[error("no model {model:?}; there are: {}", known.join(", ").escape_debug())]
    NoModel { model: String, known: Vec<String> },
    #[error("{id} is {mark}, but a restart would undo that: cannot write the database: {cause}")]
    Unsaved { id: String, mark: &'static str, cause: Unavailable },
    #[error(transparent)]
    Io(#[from] io::Error),
}
