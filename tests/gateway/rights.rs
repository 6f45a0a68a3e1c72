//! What a named client may reach.

use http::Method;

use crate::clients::clients;
use crate::operator::*;
use crate::support::*;

const JSON: &str = "application/json";

/// `line` is a method and a path. A client's key is its name.
pub async fn ask(dio: &Dio, client: &str, line: &str, body: Value) -> Reply {
    let (method, path) = line.split_once(' ').unwrap();
    let request = dio.client.request(method.parse::<Method>().unwrap(), dio.url.clone() + path);
    let request = request.bearer_auth(client);
    Reply::of(if body.is_null() { request } else { request.json(&body) }).await
}

async fn two_teams<const N: usize>(fleet: &[Mock; N], rest: &str) -> Dio {
    let rest = format!("{rest}\n{}", clients(&[("a", ""), ("b", "")]));
    Dio::with_yaml(&yaml(fleet, &Vec::from_iter(0..N), &rest)).await
}

#[tokio::test]
async fn a_stored_thing_is_its_owners_wherever_it_is_named() {
    let fleet = mocks::<1>(Config::instant());
    for (path, reply) in [
        ("/v1/files", r#"{"id":"file-a"}"#),
        ("/v1/batches", r#"{"id":"batch-a"}"#),
        ("/v1/batches/batch-a", r#"{"id":"batch-a","output_file_id":"file-out"}"#),
        ("/open_session", r#""session-a""#),
    ] {
        fleet[0].stub(path, 200, JSON, reply);
    }
    let dio = two_teams(&fleet, "server: {passthrough: true}").await;
    for line in
        ["POST /v1/files", "POST /v1/batches", "GET /v1/batches/batch-a", "POST /open_session"]
    {
        assert_eq!(ask(&dio, "a", line, Value::Null).await.status, 200, "{line}");
    }
    let tool = json!({"type": "code_interpreter", "container": {"file_ids": ["file-a"]}});
    for (line, body) in [
        ("GET /v1/files/file-a/content", Value::Null),
        ("GET /v1/files/file-out/content", Value::Null),
        ("DELETE /v1/files/file-a", Value::Null),
        ("GET /download?file_id=file-a", Value::Null),
        ("POST /v1/vector_stores", json!({"file_ids": ["file-a"]})),
        ("POST /v1/responses", json!({"input": "x", "tools": [tool]})),
        ("POST /generate", json!({"text": "x", "session_params": {"id": "session-a"}})),
    ] {
        assert_eq!(ask(&dio, "a", line, body.clone()).await.backend(), "b0", "{line}");
        let unknown = |text: &str| text.replace("-a", "-z").replace("-out", "-z");
        let forgotten = unknown(&body.to_string()).parse().unwrap();
        for reply in
            [ask(&dio, "b", line, body).await, ask(&dio, "a", &unknown(line), forgotten).await]
        {
            assert_eq!((reply.status, reply.backend()), (404, ""), "{line}");
        }
    }
    assert_eq!(ask(&dio, "a", "GET /v1/files", Value::Null).await.status, 404);
    // A tool's arguments are the client's own text.
    let call = json!({"type": "tool_use", "id": "t", "name": "f", "input": {"file_id": "file-z"}});
    let turn = json!({"max_tokens": 5, "messages": [{"role": "assistant", "content": [call]}]});
    assert_eq!(ask(&dio, "b", "POST /v1/messages", turn).await.status, 200);
}

#[tokio::test]
async fn an_id_is_one_backends_and_leads_there() {
    let fleet = mocks::<2>(Config::instant());
    fleet.iter().for_each(|it| it.stub("/v1/conversations", 200, JSON, r#"{"id":"conv-1"}"#));
    let controls = "allow_engine_control: true";
    let rest = format!(
        "server: {{backend_routes: true}}\n{}",
        clients(&[("a", controls), ("b", controls)])
    );
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], &rest)).await;
    for (client, backend) in [("a", "b0"), ("b", "b1")] {
        ask(&dio, client, &format!("POST /backends/{backend}/v1/conversations"), json!({})).await;
    }
    for (client, backend) in [("a", "b0"), ("b", "b1")].repeat(5) {
        let turn = json!({"input": "x", "conversation": "conv-1"});
        assert_eq!(ask(&dio, client, "POST /v1/responses", turn).await.backend(), backend);
    }
    let line = "GET /v1/conversations/conv-1";
    assert_eq!(
        ask(&dio, "a", &line.replace(" /", " /backends/b1/"), Value::Null).await.status,
        404
    );
    dio.rewrite(&yaml(&fleet, &[1], &rest));
    dio.ok(&["reload"]);
    assert_eq!(ask(&dio, "a", line, Value::Null).await.status, 503);
    dio.rewrite(&yaml(&fleet, &[0, 1], &rest));
    dio.ok(&["reload"]);
    assert_eq!(ask(&dio, "a", line, Value::Null).await.backend(), "b0");
}

#[tokio::test]
async fn every_place_that_names_a_model_is_checked() {
    let fleet = mocks::<1>(Config::instant().serving(&["secret", "open"]));
    let rest = format!("server: {{passthrough: true}}\n{}", clients(&[("a", "models: [open]")]));
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], &rest)).await;
    let part =
        |model| format!("--b\r\nContent-Disposition: form-data; name=model\r\n\r\n{model}\r\n");
    let utf16 = |text: &str| String::from_iter(text.chars().flat_map(|c| [c, '\0']));
    let form = "multipart/form-data; boundary=b";
    for (path, kind, body, status) in [
        ("/v1/chat/completions?model=secret", JSON, r#"{"model":"open"}"#.into(), 403),
        ("/v1/chat/completions", JSON, r#"{"model":"secret","model":"open"}"#.into(), 403),
        ("/generate", JSON, r#"{"model":"open","lora_path":"secret"}"#.into(), 403),
        ("/openai/deployments/secret/chat/completions", JSON, r#"{"model":"open"}"#.into(), 403),
        ("/v1/audio/transcriptions", form, part("secret") + &part("open") + "--b--", 403),
        ("/v1/audio/speech", form, r#"{"model":"secret"}"#.into(), 403),
        ("/v1/audio/speech", JSON, r#"{"input":"the engine's first model answers"}"#.into(), 403),
        ("/v1/audio/speech?model=open", JSON, utf16(r#"{"model":"secret"}"#), 400),
    ] {
        let request =
            dio.post(path).bearer_auth("a").header("content-type", kind).body(body.clone());
        assert_eq!(Reply::of(request).await.status, status, "{path} {body}");
    }
    assert_eq!(fleet[0].stats().requests, 0);
}

#[tokio::test]
async fn a_named_client_gets_no_settings_and_no_unknown_write() {
    let fleet = mocks::<1>(Config::instant());
    let dio =
        two_teams(&fleet, "security: {client_keys: [old]}\nserver: {passthrough_allow: [/mine]}")
            .await;
    for (line, named, unnamed) in [
        ("GET /server_info", 403, 403),
        ("GET /Get_Server_Info/", 403, 403),
        ("GET /props", 403, 403),
        ("GET /slots", 403, 403),
        ("POST /custom", 403, 200),
        ("POST /mine/action", 200, 200),
        ("GET /custom", 200, 200),
        ("POST /v1/audio/speech", 200, 200),
    ] {
        let status = async |client| ask(&dio, client, line, Value::Null).await.status;
        assert_eq!((status("a").await, status("old").await), (named, unnamed), "{line}");
    }
    let open = Dio::start(&[&fleet[0]], &[]).await;
    assert_eq!(Reply::of(open.get("/server_info")).await.status, 403);
    assert_eq!(Reply::of(open.get("/props")).await.backend(), "b0");
}

#[tokio::test]
async fn no_engine_control_passes() {
    let fleet = mocks::<1>(Config::instant());
    let dio = two_teams(&fleet, "security: {share_caches: true}").await;
    let controls =
        json!({"ec_transfer_params": {}, "rid": "r", "session_params": {}, "bootstrap_host": "h"});
    for path in [CHAT, "/generate", "/v1/classify"] {
        let request = dio.post(path).bearer_auth("a").json(&with(chat("a"), controls.clone()));
        Reply::of(request.header("x-override-priority", "1").header("x-data-parallel-rank", "1"))
            .await;
        let seen = fleet[0].requests().pop().unwrap();
        assert_eq!((&*seen.path, seen.json()), (path, chat("a")));
        assert_eq!(
            ["x-override-priority", "x-data-parallel-rank"].map(|it| seen.header(it)),
            [None; 2]
        );
    }
}

#[tokio::test]
async fn each_client_has_a_cache_and_sessions_of_its_own() {
    let fleet = mocks::<1>(Config::instant());
    let session = "scheduler: {session_header: x-session}";
    for (shares, hits) in [(false, 1.0), (true, 2.0)] {
        let dio =
            two_teams(&fleet, &format!("{session}\nsecurity: {{share_caches: {shares}}}")).await;
        let mut salts = Vec::new();
        for client in ["a", "a", "b"] {
            let request = dio.post(CHAT).bearer_auth(client).header("x-session", "1");
            assert_eq!(Reply::of(request.json(&chat(&"secret ".repeat(2000)))).await.status, 200);
            salts.push(fleet[0].requests().pop().unwrap().json()["cache_salt"].clone());
        }
        assert_eq!(
            (salts[0] == salts[1], salts[0] == salts[2], salts[0].is_null()),
            (true, shares, shares)
        );
        until("all are counted", async || dio.metric("dio_requests_total", "").await == 3.0).await;
        assert_eq!(dio.metric("dio_affinity_total", "hit").await, hits);
        let stolen = with(chat("a"), json!({"cache_salt": salts[0]}));
        dio.send_as("b", "/api/chat", &stolen).await;
        dio.send_as("b", CHAT, &stolen).await;
        let mut sent = fleet[0].requests().into_iter().rev().take(2);
        assert!(sent.all(|seen| (seen.json()["cache_salt"] == salts[0]) == shares));
    }
}

#[tokio::test]
async fn only_listed_headers_leave_the_house() {
    let [paid] = mocks(Config::instant().serving(&["rented"]));
    let yaml = format!(
        "backends: [{{url: '{}', paid: true, api_key: k, models: [rented], set_headers: {{x-org: ours}}}}]\n\
         server: {{set_headers: {{x-real-ip: $remote_addr}}}}\n{}",
        paid.url(),
        clients(&[("a", "allow_paid: true")])
    );
    let dio = Dio::spawn(Some(&yaml), &[]);
    until("it is up", async || dio.backends().await[0]["state"] == "up").await;
    let body = with(chat("a"), json!({"model": "rented", "cache_salt": "mine"}));
    let request = dio.post(CHAT).bearer_auth("a").header("cookie", "s=1").header("x-team", "a");
    assert_eq!(Reply::of(request.json(&body)).await.status, 200);
    let seen = paid.requests().pop().unwrap();
    let mut names = Vec::from_iter(seen.headers.keys().map(|name| name.as_str()));
    names.sort_unstable();
    assert_eq!(
        names,
        ["accept", "authorization", "content-length", "content-type", "host", "x-org"]
    );
    assert!(seen.json()["cache_salt"].is_null());
}

#[tokio::test]
async fn a_paid_api_gets_nothing_while_an_engine_is_still_listing_its_models() {
    for (paid_model, chain) in
        [("rented", "models: {fallbacks: {mock-model: [rented]}}"), ("mock-model", "")]
    {
        let (own, paid) =
            (Mock::start(Config::instant()).unwrap(), Mock::start(Config::instant()).unwrap());
        own.inject("slow-probes=300".parse().unwrap());
        let yaml = format!(
            "backends: ['{}', {{url: '{}', paid: true, models: [{paid_model}]}}]\n\
             security: {{allow_paid: true}}\n{chain}",
            own.url(),
            paid.url()
        );
        let dio = Dio::spawn(Some(&yaml), &[]);
        let body = with(chat("a"), json!({"model": "mock-model"}));
        until("it is served", async || dio.chat(&body).await.status == 200).await;
        assert_eq!((own.requests().len(), paid.requests().len()), (1, 0));
    }
}

#[tokio::test]
async fn a_request_that_waits_loses_the_rights_that_its_client_does() {
    let [mock] = mocks(Config::paced(5.0));
    let config = |entries: &str| {
        format!(
            "backends: [{{url: '{}', max_conns: 1}}]\nclients: [{{name: z, keys: [z]}}, {entries}]",
            mock.url()
        )
    };
    let dio = Dio::with_yaml(&config(
        "{name: a, keys: [a, leaked]}, {name: b, keys: [b]}, {name: c, keys: [c]}",
    ))
    .await;
    mock.inject(Fault::AtToken(3, Break::Stall));
    let first = dio.post(CHAT).bearer_auth("b").json(&streamed("a", 9)).send().await.unwrap();
    let send = |key| tokio::spawn(Reply::of(dio.post(CHAT).bearer_auth(key).json(&chat("a"))));
    let [kept, leaked, removed, narrowed] = ["a", "leaked", "b", "c"].map(send);
    dio.until_queued(4).await;
    dio.rewrite(&config("{name: a, keys: [a]}, {name: c, keys: [c], models: [other]}"));
    dio.ok(&["reload"]);
    for (reply, status) in [(leaked, 401), (removed, 401), (narrowed, 403)] {
        assert_eq!(reply.await.unwrap().status, status);
    }
    mock.heal();
    assert!(Reply::read(first).await.answers(&streamed("a", 9)));
    assert_eq!((kept.await.unwrap().status, mock.requests().len()), (200, 2));
}

pub async fn upload(dio: &Dio, client: &str, file: &str) -> Reply {
    let head = "--b\r\nContent-Disposition: form-data; name=file; filename=in.jsonl\r\n\r\n";
    let request = dio.post("/v1/files").bearer_auth(client).body(format!("{head}{file}\r\n--b--"));
    Reply::of(request.header("content-type", "multipart/form-data; boundary=b")).await
}

#[tokio::test]
async fn a_batch_goes_to_its_model_and_keeps_to_its_clients_rights() {
    let fleet = [&["other"][..], &["m", "secret"]]
        .map(|it| Mock::start(Config::instant().serving(it)).unwrap());
    fleet.iter().for_each(|it| it.stub("/v1/files", 200, JSON, r#"{"id":"file-1"}"#));
    let rest =
        format!("server: {{passthrough: true}}\n{}", clients(&[("a", "models: [m]"), ("b", "")]));
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], &rest)).await;
    let line =
        |fields| json!({"body": with(json!({"model": "m", "input": "x"}), fields)}).to_string();
    for (fields, status) in [
        (json!({"model": "secret"}), 403),
        (json!({"previous_response_id": "theirs"}), 404),
        (json!({"priority": -1}), 400),
    ] {
        assert_eq!(upload(&dio, "a", &line(fields)).await.status, status);
    }
    let begin =
        async || ask(&dio, "a", "POST /v1/batches", json!({"input_file_id": "file-1"})).await;
    for _ in 0..4 {
        assert_eq!(upload(&dio, "a", &line(json!({}))).await.backend(), "b1");
        assert_eq!(begin().await.status, 200);
    }
    let unreadable = line(json!({})) + "\r" + &line(json!({"model": "secret"}));
    assert_eq!((upload(&dio, "a", &unreadable).await.status, begin().await.status), (200, 403));
}

#[tokio::test]
async fn a_conversation_that_began_on_a_fallback_goes_on_there() {
    let mut fleet = [["m"], ["big"]].map(|it| Mock::start(Config::instant().serving(&it)).unwrap());
    let dio = two_teams(&fleet, "models: {fallbacks: {m: [big]}}").await;
    fleet[0].kill();
    let first = ask(&dio, "a", "POST /v1/responses", json!({"model": "m", "input": "x"})).await;
    fleet[0].restart().unwrap();
    let turn = json!({"model": "m", "input": "y", "previous_response_id": first.json()["id"]});
    let next = ask(&dio, "a", "POST /v1/responses", turn).await;
    assert_eq!((next.backend(), next.header("x-dio-fallback")), ("b1", "big"));
}
