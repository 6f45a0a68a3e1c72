//! People: how they sign in, their limits and keys, and what they may spend.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use ring::signature::{Ed25519KeyPair, KeyPair};

use crate::operator::*;
use crate::support::*;

const ISSUER: &str = "https://sso.invalid";

fn key_pair(seed: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
}

/// Ann's, of the group `ml`, with these claims changed.
fn token(algorithm: &str, signer: Option<u8>, claims: Value) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let usual =
        json!({"iss": ISSUER, "aud": "dio", "sub": "ann", "groups": ["ml"], "exp": now + 600});
    let parts = [json!({"alg": algorithm, "kid": "one"}), with(usual, claims)];
    let text = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    let signature = signer.map(|seed| BASE64.encode(key_pair(seed).sign(text.as_bytes())));
    format!("{text}.{}", signature.unwrap_or_default())
}

impl Dio {
    async fn chat_as(&self, key: &str) -> Reply {
        self.send_as(key, CHAT, &with(chat("hi"), json!({"max_tokens": 20, "mock_tokens": 20})))
            .await
    }

    /// Returns the key and its id.
    fn add_key(&self, args: &[&str]) -> (String, String) {
        let output = self.command(&[&["key", "add"], args].concat());
        let listed: Value = self.ok(&["key", "list", "--json"]).parse().unwrap();
        let keys = listed.as_array().or(listed["keys"].as_array()).unwrap();
        let mut ids = keys.iter().map(|key| key["id"].as_str().unwrap());
        let id = ids.find(|id| String::from_utf8_lossy(&output.stderr).contains(id));
        (str::from_utf8(&output.stdout).unwrap().trim().into(), id.unwrap().into())
    }

    async fn own_usage(&self, key: &str) -> Value {
        Reply::of(self.get("/v1/usage").bearer_auth(key)).await.json()
    }
}

#[tokio::test]
async fn a_token_names_a_person_and_a_bad_one_is_refused_with_its_cause() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let (keys, x) = (folder.path().join("keys"), BASE64.encode(key_pair(1).public_key()));
    let set = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": "one", "x": x}]});
    std::fs::write(&keys, set.to_string()).unwrap();
    let rest = format!(
        "security: {{jwt: {{issuer: '{ISSUER}', audience: dio, keys: {keys:?}}}}}\n\
         clients: [{{name: research, groups: [ml], each_user: {{requests_per_minute: 2}}}}]"
    );
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], &rest)).await;
    let signed = |claims| token("EdDSA", Some(1), claims);
    for (bad, status, cause) in [
        (signed(json!({"exp": 1})), 401, "has expired"),
        (token("none", None, json!({})), 401, "not signed"),
        (token("EdDSA", Some(2), json!({})), 401, "signature is wrong"),
        (signed(json!({"aud": "mail"})), 401, "another audience"),
        (signed(json!({"iss": "https://other.invalid"})), 401, "another issuer"),
        (signed(json!({"groups": ["sales"]})), 403, "in no client's group"),
    ] {
        let reply = dio.chat_as(&bad).await;
        assert!(reply.status == status && reply.body.contains(cause), "{cause}: {reply:?}");
    }
    assert!(fleet[0].requests().is_empty());

    let (ann, bob) = (signed(json!({})), signed(json!({"sub": "bob"})));
    for (person, status) in [(&ann, 200), (&ann, 200), (&ann, 429), (&bob, 200)] {
        assert_eq!(dio.chat_as(person).await.status, status);
    }
    assert!(dio.chat_as(&ann).await.body.contains("ann"));
    assert_eq!(fleet[0].requests()[0].header("authorization"), None);
    until("it is booked", async || dio.own_usage(&bob).await["usage"][0]["requests"] == 1).await;
    let own = dio.own_usage(&bob).await;
    assert_eq!([&own["client"], &own["user"]], ["research", "bob"]);
}

#[tokio::test]
async fn only_a_trusted_proxy_names_a_person() {
    let fleet = mocks::<1>(Config::instant());
    for (trusted, statuses) in [("127.0.0.1", [200, 403]), ("10.0.0.0/8", [401, 401])] {
        let rest = format!(
            "security: {{user_header: x-user, groups_header: x-groups, trusted_proxies: [{trusted}]}}\n\
             clients: [{{name: research, groups: [ml]}}]"
        );
        let dio = Dio::with_yaml(&yaml(&fleet, &[0], &rest)).await;
        for (groups, status) in ["staff, ml", "sales"].into_iter().zip(statuses) {
            let request = dio.post(CHAT).header("x-user", "ann").header("x-groups", groups);
            assert_eq!(Reply::of(request.json(&chat("hi"))).await.status, status, "{groups}");
        }
    }
}

#[tokio::test]
async fn personal_keys_are_revoked_and_expire_with_no_reload_and_outlast_a_crash() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let state = folder.path().join("state");
    let rest = format!("server: {{state_file: {state:?}}}\nclients: [{{name: team, keys: [t]}}]");
    let config = yaml(&fleet, &[0], &rest);
    let dio = Dio::with_yaml(&config).await;
    assert!(dio.fails(&["key", "add", "nobody"]).contains("nobody"));
    let (ann, _) = dio.add_key(&["team", "--user", "ann", "--expires", "90d"]);
    let (bob, id) = dio.add_key(&["team", "--user", "bob"]);
    let (brief, _) = dio.add_key(&["team", "--expires", "2s"]);
    let listed = dio.ok(&["key", "list"]);
    assert!(listed.contains("ann") && listed.contains(&id) && !listed.contains(&ann), "{listed}");
    assert_eq!(dio.chat_as(&bob).await.status, 200);
    dio.ok(&["key", "revoke", &id]);
    dio.fails(&["key", "revoke", &id]);
    assert_eq!(dio.chat_as(&bob).await.status, 401);
    assert!(dio.ok(&["events"]).contains("for bob of team was revoked"));

    drop(dio);
    crate::admin_api::assert_no_file_has(folder.path(), &ann);
    let dio = Dio::with_yaml(&config).await;
    assert_eq!([dio.chat_as(&ann).await.status, dio.chat_as(&bob).await.status], [200, 401]);
    until("it expires", async || dio.chat_as(&brief).await.body.contains("has expired")).await;
}

#[tokio::test]
async fn usage_is_priced_by_month_and_person_and_a_new_price_leaves_the_past() {
    let fleet = mocks::<1>(Config::instant());
    let config = |output: u32| {
        let rest = format!(
            "models: {{prices: {{mock-model: {{input: 0, output: {output}}}}}}}\n\
             clients: [{{name: team, keys: [t], quota: {{cost: 100, per: month}}}}]"
        );
        yaml(&fleet, &[0], &rest)
    };
    let dio = Dio::with_yaml(&config(50_000)).await;
    let [ann, bob] = ["ann", "bob"].map(|name| dio.add_key(&["team", "--user", name]).0);
    dio.chat_as(&ann).await;
    dio.chat_as(&bob).await;
    dio.rewrite(&config(100_000));
    dio.ok(&["reload"]);
    dio.chat_as(&ann).await;

    let costs = |args: &[&str]| {
        let rows: Value = dio.ok(&[&["usage", "--json"], args].concat()).parse().unwrap();
        Value::from_iter(rows.as_array().unwrap().iter().map(|it| json!([it["user"], it["cost"]])))
    };
    let all = json!([["ann", 3.0], ["bob", 1.0]]);
    until("all is booked", async || costs(&["--by", "month,user"]) == all).await;
    assert_eq!(costs(&["--by", "user", "--user", "bob"]), json!([["bob", 1.0]]));
    assert_eq!(costs(&["--month", "2001-01"]), json!([]));
    assert!(dio.ok(&["usage", "--by", "month"]).contains("COST"));
    assert_eq!(dio.metric("dio_client_cost_total", "team").await, 4.0);

    let own = dio.own_usage(&bob).await;
    let quota = &own["quotas"][0];
    assert_eq!([&own["usage"][0]["cost"], &quota["used"], &quota["left"]], [1.0, 4.0, 96.0]);
    assert_eq!(Reply::of(dio.get("/v1/usage")).await.status, 401);
}

#[tokio::test]
async fn a_spent_quota_stays_spent_through_an_upgrade_and_a_restart() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let rest = format!(
        "server: {{state_file: {:?}}}\nclients:\n\
         - {{name: team, keys: [t], quota: {{tokens: 200, per: month}}}}\n\
         - {{name: lab, keys: [l], each_user: {{quota: {{tokens: 200, per: month}}}}}}",
        folder.path().join("state")
    );
    let config = yaml(&fleet, &[0], &rest);
    let dio = Dio::with_yaml(&config).await;
    let _successors = dio.successors();
    let [ann, bob] = ["ann", "bob"].map(|name| dio.add_key(&["lab", "--user", name]).0);
    for key in ["t", &ann] {
        let mut used = 0;
        while let Some(tokens) = dio.chat_as(key).await.json()["usage"]["total_tokens"].as_u64() {
            used += tokens;
            assert!(used < 250);
        }
        assert!(used >= 200, "{used}");
    }
    let check = async |dio: &Dio| {
        for key in ["t", &ann] {
            let reply = dio.chat_as(key).await;
            assert_eq!((reply.status, reply.header("x-should-retry")), (429, "false"), "{reply:?}");
            assert!(reply.body.contains("insufficient_quota") && reply.body.contains("returns at"));
        }
        assert_eq!(dio.chat_as(&bob).await.status, 200);
    };
    check(&dio).await;
    dio.ok(&["upgrade"]);
    check(&dio).await;
    dio.stop_successor().await;
    check(&Dio::with_yaml(&config).await).await;
}

#[tokio::test]
async fn a_huge_prompt_is_refused_and_of_refusals_and_prices_only_a_misspelt_one_is_trouble() {
    let fleet = mocks::<1>(Config::instant());
    let rest = "models: {prices: {mock-modle: {input: 1, output: 1}}}\n\
                clients: [{name: team, keys: [t], quota: {tokens: 1000, per: month}}]";
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], rest)).await;
    for _ in 0..8 {
        let reply = dio.send_as("t", CHAT, &chat(&"word ".repeat(5000))).await;
        assert!(reply.status == 429 && reply.body.contains("the prompt is more"), "{reply:?}");
        assert_eq!(Reply::of(dio.get("/wp-login.php")).await.status, 401);
    }
    assert_eq!(dio.chat_as("t").await.status, 200);
    let troubles = dio.admin("/debug/status").await.json()["troubles"].clone();
    let [only] = &troubles.as_array().unwrap()[..] else { panic!("{troubles}") };
    assert!(only["text"].as_str().unwrap().starts_with("mock-modle has a price"), "{only}");
}
