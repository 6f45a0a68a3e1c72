//! `GET /v1/usage`: a client's or a person's own usage this month, and what is left of their quotas.

use std::time::SystemTime;

use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Response};
use serde_json::json;

use crate::access::Identity;
use crate::api::Problem;
use crate::clients::{Column, Day, Payer, UsageQuery};
use crate::config::Period;
use crate::gateway::Gateway;
use crate::model::Millis;

pub(crate) const USAGE: &str = "/v1/usage";

pub(crate) async fn usage(gateway: &Gateway, who: &Identity) -> Result<Response<Bytes>, Problem> {
    let mut quotas = Vec::new();
    for account in who.accounts() {
        let Some(purse) = gateway.purse(Payer::Client(account)) else { continue };
        gateway.read_purse(&purse).await;
        let (quota, used) = (purse.quota(), purse.used().ok_or_else(unreadable)?);
        quotas.push(json!({
            "of": if account.user.is_some() { "user" } else { "client" },
            "unit": quota.unit.name(),
            "per": quota.per.name(),
            "limit": quota.unit.show(quota.most),
            "used": quota.unit.show(used),
            "left": quota.unit.show(quota.most.saturating_sub(used)),
            "returns_at": purse.returns_at(),
        }));
    }
    let today = Day::of(SystemTime::now());
    let query = UsageQuery {
        from: Some(today.period(Period::Month).0),
        to: Some(today),
        client: who.client.as_ref().map(|it| it.name.to_string()),
        user: who.person.as_ref().map(|it| it.name.to_string()),
        by: vec![Column::Model],
        local: false,
    };
    let _turn = gateway.usage_turn.lock().await;
    let usage = gateway.usage(&query).await.map_err(|_| unreadable())?;
    let month = format!("{:.7}", today.to_string());
    let report = json!({"client": query.client, "user": query.user, "month": month, "usage": usage, "quotas": quotas});
    let mut response = super::json_response(&report);
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

fn unreadable() -> Problem {
    Problem::unavailable("the usage cannot be read now", Millis::seconds(5.0))
}
