//! Why a reload, an upgrade or a switch did not happen in full.

use std::io;

use crate::config::ConfigErrors;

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
    #[error("no model {model:?}; there are: {}", known.join(", ").escape_debug())]
    NoModel { model: String, known: Vec<String> },
    #[error(transparent)]
    Io(#[from] io::Error),
}
