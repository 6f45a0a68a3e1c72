//! What is asked on the control socket, and what is answered.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clients::{UsageQuery, UsageRow};
use crate::cluster::Bulletins;
use crate::facts::DatabasePath;
use crate::gateway::OldClaim;
use crate::journal::{Story, StoryFilter};
use crate::routing::Wish;

/// In-flight requests by backend id, as dio 0.6.0 tells them.
pub(in crate::server) type ReleasedLoad = BTreeMap<String, usize>;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case", tag = "command")]
pub(crate) enum ControlRequest {
    Status,
    Reload,
    Upgrade,
    /// The reply is a status and a body.
    Admin(AdminCall),
    /// The reply is a [`WishProgress`](crate::routing::WishProgress).
    Switch {
        model: String,
        wish: Wish,
        begins: bool,
    },
    Usage(UsageQuery),
    /// Those of the `last` while, or all.
    Events {
        last: Option<Duration>,
    },
    /// The stories with this id, or else a list.
    Explain {
        id: Option<String>,
        #[serde(default)]
        filter: StoryFilter,
    },
    /// The reply is the process's id. Batches follow until the connection is closed.
    Record,
    /// From a process that still drains. The reply is a [`RoundReply`].
    Round {
        pid: u32,
        bulletins: Bulletins,
        /// Those that have ended since the last round.
        stories: Vec<Story>,
    },
    Leftovers(Leftovers),
    /// From a dio 0.6.0 that still drains. The reply is a [`LoadReply`].
    Load {
        pid: u32,
        in_flight: ReleasedLoad,
        /// The drain marks that it has been told of.
        drained: BTreeSet<String>,
    },
}

/// A request for the admin API. The socket's permissions stand in for the key.
#[derive(Deserialize, Serialize)]
pub(crate) struct AdminCall {
    pub(crate) method: String,
    /// With its query, after `/admin/`.
    pub(crate) path: String,
    pub(crate) body: serde_json::Value,
}

#[derive(Deserialize, Serialize)]
pub(in crate::server) struct RoundReply {
    pub(in crate::server) bulletins: Bulletins,
    pub(in crate::server) database: Option<DatabasePath>,
}

/// From a dio 0.6.0 that still drains: what it has counted and stored since it last told.
#[derive(Deserialize, Serialize)]
pub(crate) struct Leftovers {
    /// The same if it is sent again.
    pub(in crate::server) id: u64,
    pub(in crate::server) usage: Vec<UsageRow>,
    pub(in crate::server) stored: Vec<OldClaim>,
    #[serde(default)]
    pub(in crate::server) stories: Vec<Story>,
}

/// The reply to a request that failed: a message for the operator.
#[derive(Debug, Deserialize, Serialize, thiserror::Error)]
#[error("{0}")]
pub(in crate::server) struct ControlError(pub(in crate::server) String);

#[derive(Serialize)]
pub(in crate::server) struct LoadReply {
    pub(in crate::server) others: ReleasedLoad,
    /// For each backend, whether it is drained.
    pub(in crate::server) marks: BTreeMap<String, bool>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Reloaded {
    pub(crate) summary: String,
    pub(crate) notices: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Upgraded {
    pub(crate) old_pid: u32,
    pub(crate) pid: u32,
    pub(crate) version: String,
}
