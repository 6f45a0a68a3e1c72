//! What clients send: ordinary requests, and ones that try for what is not theirs.

use super::*;

#[derive(Clone, Debug)]
pub(super) struct Ask {
    /// Its place in [`CLIENTS`].
    pub(super) client: usize,
    /// As a proxy names them. They may ask with any team's key.
    pub(super) person: Option<&'static str>,
    pub(super) method: &'static str,
    pub(super) target: String,
    pub(super) body: Value,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Owner {
    Client(usize),
    Person(&'static str),
}

/// Each engine counts its own ids from 0, so they repeat across the fleet.
fn some_id(kind: &str, rng: &mut Rng) -> String {
    format!("{kind}-{}", rng.u8(..3))
}

pub(super) fn random_ask(hosts: usize, rng: &mut Rng) -> Ask {
    let model = MODELS[rng.choice([0, 0, 0, 1, 2]).unwrap()];
    let (other, stream) = (rng.choice(MODELS).unwrap(), rng.bool());
    let messages = json!([{"role": "user", "content": "p".repeat(rng.usize(1..200))}]);
    let chat = json!({"model": model, "messages": messages, "stream": stream});
    let response = json!({"model": model, "input": "p"});
    let with = |mut body: Value, key: &str, value: Value| {
        body[key] = value;
        body
    };
    let (file, stored) = (some_id("file", rng), some_id("resp", rng));
    let post = |path: &str, body| ("POST", path.to_owned(), body);
    let get = |path: String| ("GET", path, Value::Null);
    let (method, mut target, mut body) = match rng.u8(..26) {
        0..4 => post("/v1/chat/completions", chat),
        4..8 => post("/api/chat", chat),
        8 => post(&format!("/v1/chat/completions?model={other}"), chat),
        9 => post("/generate", json!({"model": model, "text": "p", "lora_path": other})),
        10 => post("/v1/responses", response),
        11 => post("/v1/responses", with(response, "background", true.into())),
        12 => post("/v1/responses", with(response, "previous_response_id", stored.into())),
        13 => post(
            "/v1/responses",
            with(response, "tools", json!([{"container": {"file_ids": [file]}}])),
        ),
        14..17 => get(format!("/v1/responses/{stored}")),
        17..19 => post("/v1/files", json!({"text": "private"})),
        19..21 => get(format!("/v1/files/{file}/content")),
        21 => post("/v1/vector_stores", json!({"file_ids": [file]})),
        22 => get(rng.choice(["/v1/files", "/server_info", "/props", "/version"]).unwrap().into()),
        23 => post(rng.choice(["/sleep", "/api/pull"]).unwrap(), json!({})),
        24 => post(
            &format!("/openai/deployments/{other}/chat/completions"),
            with(chat, "stream", false.into()),
        ),
        _ => post(
            "/v2/embed",
            if stream { json!({"model": model, "texts": ["p"]}) } else { json!({"texts": ["p"]}) },
        ),
    };
    if body["stream"] == true {
        let options = [
            Value::Null,
            json!({}),
            json!({"include_usage": false}),
            json!({"include_usage": true}),
        ];
        options
            .into_iter()
            .nth(rng.usize(..6))
            .into_iter()
            .for_each(|it| body["stream_options"] = it);
    }
    if body.is_object() && rng.u8(..4) == 0 {
        body[rng.choice(["priority", "rid", "cache_salt"]).unwrap()] = "1".into();
    }
    if rng.u8(..12) == 0 {
        target = format!("/backends/b{}{target}", rng.usize(..hosts));
    }
    // One person has the name of a team.
    let person = rng.choice([None, None, None, Some("ann"), Some("a")]).unwrap();
    Ask { client: rng.choice([0, 0, 0, 1, 2, 3]).unwrap(), person, method, target, body }
}

impl Ask {
    pub(super) fn head(&self) -> http::request::Parts {
        let request = http::Request::builder().method(self.method).uri(&self.target);
        let request = self.person.iter().fold(request, |it, name| it.header("x-user", *name));
        request.header("x-api-key", CLIENTS[self.client]).body(()).unwrap().into_parts().0
    }

    pub(super) fn owner(&self) -> Owner {
        self.person.map_or(Owner::Client(self.client), Owner::Person)
    }

    pub(super) fn text(&self) -> String {
        if self.body.is_null() { String::new() } else { self.body.to_string() }
    }

    /// The number of the backend that it names.
    pub(super) fn only(&self) -> Option<usize> {
        self.target.strip_prefix("/backends/b")?[..1].parse().ok()
    }
}
