//! What the two processes tell each other.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::admin::AddedBackend;
use crate::clients::RecentUse;
use crate::server::control::Load;
use crate::server::listen::sockets::Name;
use crate::server::state::SavedUsage;

/// Set for the new process, to the path on which it receives the sockets.
pub(super) const TRANSFER_VARIABLE: &str = "DIO_INTERNAL_UPGRADE";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case", tag = "step")]
pub(super) enum Step {
    Hello,
    WantState,
    Ready { version: String, control: Option<PathBuf> },
    Failed { reason: String },
}

#[derive(Deserialize, Serialize)]
pub(super) struct Offer {
    /// The transfer names each socket by its index here.
    pub(super) sockets: Vec<Name>,
    pub(super) added: Vec<AddedBackend>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Snapshot {
    /// In the state file's format.
    pub(super) state: String,
    /// Of the old process, and of older ones that still drain.
    pub(super) loads: Vec<(u32, Load)>,
    /// dio 0.5.0 sends none.
    pub(super) clients: Option<ClientsSoFar>,
    /// In its file's format. dio 0.5.0 sends none.
    pub(super) history: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub(in crate::server) struct ClientsSoFar {
    pub(in crate::server) usage: SavedUsage,
    pub(in crate::server) recent: RecentUse,
    /// By which other gateways know that the two processes are one gateway.
    pub(in crate::server) lineage: u64,
}
