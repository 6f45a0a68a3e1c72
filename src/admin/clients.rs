//! Today's busiest clients, for `dio status --json` and the dashboard.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::clients::{Counts, Day, NearLimit, Sum, UsageQuery};
use crate::config::Priority;
use crate::gateway::Gateway;

const MOST_LISTED: usize = 50;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ClientsStatus {
    pub(crate) configured: usize,
    pub(crate) batch_queue_depth: usize,
    /// Those that were limited today first, then those with open requests, and then by tokens.
    busiest: Vec<ClientStatus>,
    /// The fullest first.
    near: Vec<NearLimit>,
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
        let query = UsageQuery { from: today, to: today, local: true, ..UsageQuery::default() };
        for Sum { heading, counts, .. } in gateway.usage(&query).await.unwrap_or_default() {
            let client = all.entry(heading.client.unwrap_or_default()).or_default();
            client.today.insert(heading.model.unwrap_or_default(), counts);
        }
        let open = gateway.clients.limits.open_requests();
        for client in settings.clients.all() {
            if let Some(&open) = open.get(&client.id) {
                all.entry(client.name.clone()).or_default().open = open;
            }
        }
        let mut all = Vec::from_iter(all);
        all.sort_by_cached_key(|(_, client)| {
            Reverse((
                client.today.values().any(|it| it.limited > 0),
                client.open > 0,
                client.tokens(),
            ))
        });
        let busiest = all.into_iter().take(MOST_LISTED).map(|(name, client)| ClientStatus {
            priority: settings.clients.named(&name).map(|it| it.priority.name().into()),
            name,
            ..client
        });
        let mut near = gateway.clients.limits.near(gateway.now());
        near.extend(gateway.clients.quotas.all().iter().filter_map(|purse| purse.near()));
        near.sort_by(|a, b| b.part.total_cmp(&a.part).then_with(|| a.who.cmp(&b.who)));
        near.truncate(MOST_LISTED);
        Self {
            configured: settings.clients.all().len(),
            batch_queue_depth: gateway.router.queue_depth_of(Priority::Batch),
            busiest: busiest.collect(),
            near,
        }
    }
}

impl ClientStatus {
    fn tokens(&self) -> u64 {
        self.today.values().map(|it| it.tokens()).fold(0, u64::saturating_add)
    }
}
