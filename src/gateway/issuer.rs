//! Keeps the issuer's keys fresh. The last that it published stand while it is away.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};
use url::Url;

use super::Gateway;
use crate::access::Issuer;
use crate::config::{Jwt, KeySource, safe_url};
use crate::disk;
use crate::fleet::web;
use crate::journal::{EventKind, Level, TroubleKind};

/// A key that was withdrawn is refused within this.
const REFRESH_EVERY: Duration = Duration::from_secs(30);
const RETRY_EVERY: Duration = Duration::from_secs(5);
/// Anybody can send a token that names an unknown key.
const SHORTEST_GAP: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(3);
const LARGEST_DOCUMENT: usize = 1 << 20;

/// The last attempt to get the keys.
pub(super) struct Fetch {
    rule: Arc<Jwt>,
    began: Instant,
    ended: Instant,
    has_failed: bool,
}

impl Gateway {
    pub(super) async fn keep_signing_keys(&self) {
        loop {
            self.fetch_signing_keys(|last| {
                last.began.elapsed() >= REFRESH_EVERY || last.has_failed
            })
            .await;
            sleep(SHORTEST_GAP).await;
        }
    }

    /// For a token whose key is not known. Requests that come together share one fetch.
    pub(crate) async fn refresh_signing_keys(&self) {
        let asked = Instant::now();
        self.fetch_signing_keys(|last| last.began < asked).await;
    }

    async fn fetch_signing_keys(&self, is_stale: impl Fn(&Fetch) -> bool) {
        let mut last = self.last_fetch.lock().await;
        let Some(rule) = self.settings().jwt.clone() else {
            return self.complaints.set(TroubleKind::Issuer, "", None);
        };
        if let Some(last) = last.as_ref().filter(|it| it.rule == rule) {
            if !is_stale(last) || (last.has_failed && last.ended.elapsed() < RETRY_EVERY) {
                return;
            }
            sleep_until(last.began + SHORTEST_GAP).await;
        }
        let (began, note) =
            (Instant::now(), format!("keys of {} from {}", rule.issuer, source(&rule)));
        let published = published(&rule).await;
        let fetched = published.and_then(|text| self.use_keys(&rule, text));
        match &fetched {
            // A failure shows in the database's health.
            Ok(Some(new)) => drop(self.facts.set_note(&note, &new.published).await),
            Err(_) if self.credentials.issuer.load().as_ref().is_none_or(|it| it.rule != rule) => {
                if let Ok(Some(saved)) = self.facts.note(&note).await {
                    let _ = self.use_keys(&rule, saved);
                }
            }
            _ => {}
        }
        let failure = fetched.err().map(|why| {
            format!(
                "the signing keys cannot be had from {}: {why}; those that are known go on working",
                source(&rule)
            )
        });
        *last = Some(Fetch { rule, began, ended: Instant::now(), has_failed: failure.is_some() });
        self.complaints.set(TroubleKind::Issuer, "", failure);
    }

    /// Gives them if they are new.
    fn use_keys(&self, rule: &Arc<Jwt>, published: String) -> Result<Option<Arc<Issuer>>, String> {
        let before = self.credentials.issuer.load_full().filter(|it| it.rule == *rule);
        if before.as_ref().is_some_and(|it| it.published == published) {
            return Ok(None);
        }
        let issuer = Arc::new(Issuer::new(rule.clone(), published)?);
        self.credentials.issuer.store(Some(issuer.clone()));
        if before.is_some() {
            self.note(
                EventKind::Admin,
                Level::Info,
                &format!("{} has changed its signing keys", rule.issuer),
            );
        }
        Ok(Some(issuer))
    }
}

fn source(rule: &Jwt) -> String {
    match &rule.keys {
        KeySource::Discovery(url) | KeySource::Url(url) => {
            url.origin().ascii_serialization() + url.path()
        }
        KeySource::File(path) => path.display().to_string(),
    }
}

async fn published(rule: &Jwt) -> Result<String, String> {
    match rule.keys.clone() {
        KeySource::Url(url) => get(url).await,
        KeySource::File(path) => disk::run(move || crate::config::read_text(&path))
            .await
            .flatten()
            .map_err(|it| it.to_string()),
        KeySource::Discovery(url) => {
            let document: Value =
                serde_json::from_str(&get(url).await?).map_err(|_| "it is not JSON")?;
            if document["issuer"] != *rule.issuer {
                return Err(format!(
                    "it calls its issuer {:.200}, which `issuer` must be",
                    document["issuer"].to_string()
                ));
            }
            get(safe_url(document["jwks_uri"].as_str().unwrap_or_default())?).await
        }
    }
}

async fn get(url: Url) -> Result<String, String> {
    let get = async {
        let request = web::client_for(&url).build()?.get(url).timeout(PATIENCE);
        let (mut reply, mut body) = (request.send().await?.error_for_status()?, Vec::new());
        while body.len() < LARGEST_DOCUMENT
            && let Some(part) = reply.chunk().await?
        {
            body.extend(part);
        }
        Ok(String::from_utf8_lossy(&body).into())
    };
    get.await.map_err(web::describe)
}
