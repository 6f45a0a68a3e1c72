//! What the old process counts and stores while it drains, on its way to the new one.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;

use crate::gateway::Gateway;
use crate::server::control::{self, Leftovers, Request};

const PATIENCE: Duration = Duration::from_secs(5);
/// Each draining process has one batch on its way, so few ids need be kept.
const IDS_KEPT: usize = 1024;

#[derive(Default)]
pub(in crate::server) struct LeftoverPost {
    /// It is sent again until it is answered.
    unanswered: tokio::sync::Mutex<Option<Request>>,
    /// The ids of the batches that this process has taken in.
    received: Mutex<VecDeque<u64>>,
}

impl LeftoverPost {
    /// Passes on all that is new.
    pub(in crate::server) async fn send(
        &self,
        gateway: &Gateway,
        to: &Path,
    ) -> std::io::Result<()> {
        let mut unanswered = self.unanswered.lock().await;
        if let Some(request) = &*unanswered {
            control::ask::<()>(to, request, PATIENCE).await?;
        }
        let (usage, stored) =
            (gateway.clients.usage.take_news(), gateway.router.stored.take_news());
        let stories = gateway.journal.take_news();
        let has_news = !usage.is_empty() || !stored.is_empty() || !stories.is_empty();
        *unanswered = has_news.then(|| {
            Request::Leftovers(Leftovers { id: fastrand::u64(..), usage, stored, stories })
        });
        if let Some(request) = &*unanswered {
            control::ask::<()>(to, request, PATIENCE).await?;
        }
        *unanswered = None;
        Ok(())
    }

    pub(in crate::server) fn receive(&self, gateway: &Gateway, leftovers: Leftovers) {
        let mut received = self.received.lock();
        if received.contains(&leftovers.id) {
            return;
        }
        received.truncate(IDS_KEPT - 1);
        received.push_front(leftovers.id);
        gateway.router.stored.add_news(&leftovers.stored);
        leftovers.stories.into_iter().for_each(|it| gateway.journal.stories.lock().add_told(it));
        leftovers.usage.into_iter().for_each(|row| gateway.clients.usage.add(row));
    }
}
