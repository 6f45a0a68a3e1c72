//! What the two processes tell each other.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::clients::RecentUse;
use crate::cluster::Bulletins;
use crate::config::Guards;
use crate::facts::DatabasePath;
use crate::gateway::AddedBackend;
use crate::server::control::ReleasedLoad;
use crate::server::listen::sockets::SocketName;
use crate::server::state::OldUsage;

/// Set for the new process, to the path on which it receives the sockets.
pub(super) const TRANSFER_VARIABLE: &str = "DIO_INTERNAL_UPGRADE";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case", tag = "step")]
pub(super) enum UpgradeStep {
    Hello {
        /// False from a release that could not take its facts over.
        #[serde(default)]
        has_database: bool,
    },
    WantState,
    Ready {
        version: String,
        control: Option<PathBuf>,
    },
    Failed {
        reason: String,
    },
}

#[derive(Deserialize, Serialize)]
pub(super) struct Offer {
    /// The transfer names each socket by its index here.
    pub(super) sockets: Vec<SocketName>,
    pub(super) added: Vec<AddedBackend>,
    /// dio 0.6.0 sends none.
    pub(super) guards: Option<Guards>,
}

#[derive(Deserialize, Serialize)]
pub(in crate::server) struct HandedState {
    /// This and `history` are in the format of the caches' files.
    pub(in crate::server) state: String,
    pub(in crate::server) history: String,
    /// Of the old process, and of older ones that still drain. dio 0.6.0 has `loads` instead.
    #[serde(default)]
    pub(in crate::server) bulletins: Bulletins,
    #[serde(default, skip_serializing)]
    pub(in crate::server) loads: Vec<(u32, ReleasedLoad)>,
    #[serde(alias = "clients")]
    pub(in crate::server) limits: LimitsSoFar,
    pub(in crate::server) database: Option<DatabasePath>,
}

#[derive(Deserialize, Serialize)]
pub(in crate::server) struct LimitsSoFar {
    pub(in crate::server) recent: RecentUse,
    /// By which other gateways know that the two processes are one gateway.
    pub(in crate::server) lineage: u64,
    /// Only from dio 0.6.0, which has no database.
    pub(in crate::server) usage: Option<OldUsage>,
}
