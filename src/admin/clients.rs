//! Today's busiest clients, for `dio status --json` and the dashboard.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::clients::{Counts, Day};
use crate::config::Priority;
use crate::gateway::{Gateway, UsageReader};

const MOST_LISTED: usize = 50;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ClientsStatus {
    pub(crate) configured: usize,
    pub(crate) batch_queue_depth: usize,
    /// Those with open requests first, and then by their tokens.
    busiest: Vec<ClientStatus>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct ClientStatus {
    name: Arc<str>,
    /// `None` for the unnamed client, and for one that was removed.
    priority: Option<String>,
    /// Requests that run or wait.
    open: u64,
    /// Since midnight in UTC, by model.
    today: BTreeMap<Arc<str>, Counts>,
}

impl ClientsStatus {
    /// Their usage is left out while the database does not answer.
    pub(super) async fn of(gateway: &Gateway) -> Self {
        let (settings, today) = (gateway.settings(), Some(Day::of(SystemTime::now())));
        let mut all = BTreeMap::<Arc<str>, ClientStatus>::new();
        if let Ok(mut rows) = UsageReader::open(gateway, today, today, true).await {
            while let Ok(Some(row)) = rows.next().await {
                all.entry(row.client).or_default().today.insert(row.model, row.counts);
            }
        }
        let open = gateway.clients.limits.open_requests();
        for client in settings.clients.all() {
            if let Some(&open) = open.get(&client.id) {
                all.entry(client.name.clone()).or_default().open = open;
            }
        }
        let mut all = Vec::from_iter(all);
        all.sort_by_cached_key(|(_, client)| Reverse((client.open > 0, client.tokens())));
        let busiest = all.into_iter().take(MOST_LISTED).map(|(name, client)| ClientStatus {
            priority: settings.clients.named(&name).map(|it| it.priority.name().into()),
            name,
            ..client
        });
        Self {
            configured: settings.clients.all().len(),
            batch_queue_depth: gateway.router.queue_depth_of(Priority::Batch),
            busiest: busiest.collect(),
        }
    }
}

impl ClientStatus {
    fn tokens(&self) -> u64 {
        let counts = self.today.values().flat_map(|it| [it.prompt_tokens, it.output_tokens]);
        counts.fold(0, u64::saturating_add)
    }
}
