//! vLLM's sleep routes, for a mock that was given the times of a switch.

use std::time::Duration;

use http::request::Parts;
use serde_json::json;

use super::routes::{Response, json_reply};
use super::state::Shared;

pub(super) const PATHS: [&str; 3] = ["/sleep", "/wake_up", "/is_sleeping"];

/// As in vLLM, it says that it sleeps from the end of a sleep to the end of a wake.
pub(super) async fn answer(shared: &Shared, head: &Parts) -> Response {
    let pause =
        |ms: Option<f64>| tokio::time::sleep(Duration::from_secs_f64(ms.unwrap_or(0.0) / 1e3));
    let has = |pair| head.uri.query().unwrap_or_default().split('&').any(|it| it == pair);
    let is_asleep = *shared.asleep.borrow();
    match head.uri.path() {
        "/sleep" if !is_asleep => {
            while has("mode=wait") && shared.stats().running > 0 {
                pause(Some(1.0)).await;
            }
            pause(shared.config.sleep_ms).await;
            let mut state = shared.state.lock();
            state.engine.drop_cache(has("reset_connector=false"));
            state.stats.sleeps += 1;
            shared.asleep.send_replace(true);
        }
        "/wake_up" if is_asleep => {
            pause(shared.config.wake_ms).await;
            shared.state.lock().stats.wakes += 1;
            shared.asleep.send_replace(false);
        }
        _ => {}
    }
    json_reply(200, &json!({"is_sleeping": *shared.asleep.borrow()}))
}
