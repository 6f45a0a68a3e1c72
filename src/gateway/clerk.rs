//! The background work for quotas, keys, added backends and the webhook.

use std::sync::Arc;

use async_trait::async_trait;
use pingora_core::server::ShutdownWatch;
use pingora_core::services::background::BackgroundService;

use super::Gateway;

pub(crate) struct Clerk(pub(crate) Arc<Gateway>);

#[async_trait]
impl BackgroundService for Clerk {
    /// Runs on through a shutdown, since the requests that drain still spend.
    async fn start(&self, _shutdown: ShutdownWatch) {
        let gateway = &self.0;
        tokio::join!(
            gateway.keep_quotas(),
            gateway.keep_register(),
            gateway.keep_added_backends(),
            gateway.keep_signing_keys(),
            gateway.keep_notifying(),
        );
    }
}
