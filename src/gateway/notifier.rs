//! Posts events to the webhook, away from everything else.
//!
//! A post follows no redirect. Of gateways that share a store, only the first to notice tells,
//! but each tells of its own `storage`, `change` and `log`.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Gateway;
use crate::fleet::web;
use crate::journal::{EpisodeEdge, Event, TroubleKind};

/// Beyond these, the oldest are dropped.
const MOST_WAITING: usize = 1000;
/// Of the events that come together, and share a message.
const MOST_LISTED: usize = 20;
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSES_S: [u64; 4] = [0, 2, 10, 30];
/// Chat services take about one message a second.
const SHORTEST_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Notifier {
    waiting: Mutex<VecDeque<Notice>>,
    added: Notify,
}

pub(super) struct Notice {
    /// Of the gateways that share a store, only the first sends this topic in this state.
    pub(super) topic: String,
    pub(super) state: &'static str,
    pub(super) event: Event,
}

impl Gateway {
    pub(super) fn notify(&self, notice: Notice) {
        if self.settings().notify.is_some() {
            let mut waiting = self.notifier.waiting.lock();
            waiting.push_back(notice);
            if waiting.len() > MOST_WAITING {
                waiting.pop_front();
            }
            self.notifier.added.notify_one();
        }
    }

    pub(super) fn notify_of(&self, EpisodeEdge { trouble, is_over, event }: EpisodeEdge) {
        let kind = trouble.kind;
        // With no store to agree through, the first by name tells. The others miss one that is cut off.
        let is_anothers = |it: super::ClusterStatus| {
            !it.shared && it.lost.iter().any(|name| *name < self.store.name())
        };
        if kind == TroubleKind::Webhook
            || (kind == TroubleKind::Store && self.store.status().is_some_and(is_anothers))
        {
            return;
        }
        let gateway = if kind.is_of_one_gateway() { self.store.name() } else { String::new() };
        let topic = format!("{} {} {gateway}", kind.name(), trouble.subject);
        self.notify(Notice { topic, state: if is_over { "over" } else { "begun" }, event });
    }

    pub(super) async fn keep_notifying(&self) {
        loop {
            self.notifier.added.notified().await;
            let (all, mut events) =
                (std::mem::take(&mut *self.notifier.waiting.lock()), Vec::new());
            for Notice { topic, state, event } in all {
                events.extend(self.store.is_first_to_tell(&topic, state).await.then_some(event));
            }
            if let Some(message) = message(&self.store.name(), &events) {
                self.deliver(&message).await;
                sleep(SHORTEST_GAP).await;
            }
        }
    }

    async fn deliver(&self, message: &Value) {
        for pause in PAUSES_S {
            sleep(Duration::from_secs(pause)).await;
            let Some(url) = self.settings().notify.as_ref().and_then(|it| it.expose().parse().ok())
            else {
                return;
            };
            let post = async {
                web::client_for(&url)
                    .build()?
                    .post(url)
                    .timeout(PATIENCE)
                    .json(message)
                    .send()
                    .await?
                    .error_for_status()
            };
            let failure = post
                .await
                .err()
                .map(|error| format!("the webhook cannot be told: {}", web::describe(error)));
            let is_done = failure.is_none();
            self.complaints.set(TroubleKind::Webhook, "", failure);
            if is_done {
                return;
            }
        }
    }
}

/// The first event's fields, with the texts of all.
fn message(gateway: &str, events: &[Event]) -> Option<Value> {
    let listed = &events[..events.len().min(MOST_LISTED)];
    let mut lines = Vec::from_iter(
        listed.iter().map(|event| as_text(&format!("dio {gateway}: {}", event.text))),
    );
    lines.extend(
        (events.len() > listed.len()).then(|| format!("and {} more", events.len() - listed.len())),
    );
    let mut message = json!(listed.first()?);
    (message["text"], message["gateway"], message["events"]) =
        (lines.join("\n").into(), gateway.into(), json!(listed));
    Some(message)
}

/// Clients and engines have a hand in events. In a chat, theirs must call nobody and link nowhere.
fn as_text(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(").replace("://", ":\u{200b}//")
}

#[test]
fn a_clients_text_is_no_mention_and_no_link() {
    let text = as_text("<!channel> @here [pay](https://a.example)");
    assert!(["<!", "@h", "](", "://"].iter().all(|it| !text.contains(it)), "{text}");
}
