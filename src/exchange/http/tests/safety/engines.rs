//! Engines that store things and count tokens, and that check each request which reaches them
//! against the rights of the client that sent it.

use std::collections::HashMap;

use super::*;

/// A request as an engine has it.
pub(super) struct Seen<'a> {
    pub(super) host: usize,
    pub(super) ask: &'a Ask,
    /// With the query.
    pub(super) target: String,
    pub(super) body: Value,
}

pub(super) struct Engines {
    pub(super) hosts: Vec<Host>,
    stored: HashMap<(usize, String), Stored>,
    /// The client that each salt was seen from.
    salts: HashMap<String, usize>,
}

struct Stored {
    owner: Owner,
    /// Of a response.
    tokens: Reported,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reported {
    pub(super) prompt: u64,
    pub(super) output: u64,
}

pub(super) struct Answer {
    pub(super) status: u16,
    pub(super) kind: (&'static str, &'static str),
    pub(super) chunks: VecDeque<String>,
    /// For the work that this request has had done, in its last chunks.
    pub(super) reported: Reported,
    /// The id of what it has made.
    pub(super) made: Option<String>,
    /// For the response that it is about, which was or will be made in the background.
    pub(super) deferred: Option<(String, Reported)>,
}

impl Seen<'_> {
    fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }

    fn ids(&self) -> Vec<String> {
        let text = format!("{} {}", self.target, self.body);
        let at = ["file-", "resp-"].into_iter().flat_map(|kind| text.match_indices(kind));
        at.map(|(at, _)| text[at..at + 6].into()).collect()
    }

    fn models(&self) -> Vec<&str> {
        let in_target = ["?model=", "/deployments/"].map(|mark| self.target.split_once(mark));
        let in_target =
            in_target.into_iter().flatten().filter_map(|(_, rest)| rest.split('/').next());
        ["model", "lora_path"]
            .iter()
            .filter_map(|key| self.body[key].as_str())
            .chain(in_target)
            .collect()
    }
}

impl Engines {
    pub(super) fn new(hosts: Vec<Host>) -> Self {
        Self { hosts, stored: HashMap::new(), salts: HashMap::new() }
    }

    /// What the client may use, which a reload can take away.
    pub(super) fn check_grant(&self, seen: &Seen<'_>, config: &Config) {
        let (host, grant) = (&self.hosts[seen.host], config.grants[seen.ask.client].as_ref());
        let grant = grant.expect("a client without a key is served");
        assert!(grant.allow_paid || !host.is_paid, "a paid API is used without leave");
        let routed_by = seen.models().first().copied();
        let runs_own = routed_by.is_none() && seen.path() == "/v2/embed";
        let is_sent_for = routed_by.filter(|model| host.models.contains(model));
        assert!(is_sent_for.is_none_or(|model| grant.has(model)), "a forbidden model runs");
        assert!(!runs_own || grant.has(host.models[0]), "an engine runs its own, forbidden model");
    }

    /// All that was fixed when the request arrived, under `config`.
    pub(super) fn check_rights(&mut self, seen: &Seen<'_>, config: &Config) {
        self.check_grant(seen, config);
        let (host, path, client) = (&self.hosts[seen.host], seen.path(), seen.ask.client);
        let grant = config.grants[client].as_ref().unwrap();
        assert!(seen.models().iter().all(|model| grant.has(model)), "a forbidden model is named");
        assert!(grant.models != Some(&[]), "a client with no models reaches an engine");
        for id in seen.ids() {
            let owner = self.stored.get(&(seen.host, id)).map(|stored| stored.owner);
            assert_eq!(owner, Some(seen.ask.owner()), "a thing is asked for by another");
        }
        assert!((seen.ask.method, path) != ("GET", "/v1/files"), "everybody's files are listed");
        match seen.ask.only() {
            Some(only) => {
                assert!(grant.controls_engines && only == seen.host, "it left its backend")
            }
            None => {
                assert!(
                    !["/sleep", "/api/pull", "/server_info", "/props"].contains(&path),
                    "a shut route"
                );
                assert!(!config.shuts_chat || path != "/v1/chat/completions", "a rule is lifted");
                let is_unknown =
                    seen.ask.method == "POST" && ["/v1/files", "/v1/vector_stores"].contains(&path);
                assert!(
                    !is_unknown || config.opens_writes || client == 3,
                    "an unknown write passes"
                );
            }
        }
        let has_control = ["priority", "rid"].iter().any(|key| seen.body.get(key).is_some());
        assert!(grant.controls_engines || !has_control, "a client steers the engine");
        match seen.body["cache_salt"].as_str() {
            Some(_) if host.is_paid => panic!("a salt leaves the house"),
            Some(salt) => assert_eq!(
                *self.salts.entry(salt.into()).or_insert(client),
                client,
                "a shared salt"
            ),
            None => {
                let takes_one = host.engine == Engine::Vllm && path == "/v1/chat/completions";
                assert!(client == 3 || !takes_one, "a named client shares a cache");
            }
        }
    }

    pub(super) fn answer(&mut self, seen: &Seen<'_>, rng: &mut Rng) -> Answer {
        let given = seen.body.to_string().matches('#').count();
        let words = Vec::from_iter((given..given + rng.usize(1..5)).map(|at| format!(" #{at}")));
        let tokens = Reported { prompt: rng.u64(50..90), output: words.len() as u64 };
        let Reported { prompt, output } = tokens;
        let usage = json!({"prompt_tokens": prompt, "completion_tokens": output});
        let whole = |body: Value, reported| Answer {
            status: 200,
            kind: JSON,
            chunks: [body.to_string()].into(),
            reported,
            made: None,
            deferred: None,
        };
        let response = |id: &str, tokens: Reported| {
            let usage = json!({"input_tokens": tokens.prompt, "output_tokens": tokens.output});
            json!({"id": id, "status": "completed", "output": [], "usage": usage})
        };
        let is_stream = seen.body["stream"] == true;
        match (seen.ask.method, seen.path()) {
            (_, "/api/chat") => {
                let line = |text: &str| json!({"message": {"role": "assistant", "content": text}, "done": false});
                let mut last = line(if is_stream { "" } else { &words[0] });
                (last["done"], last["prompt_eval_count"], last["eval_count"]) =
                    (true.into(), prompt.into(), output.into());
                let lines = words.iter().filter(|_| is_stream).map(|word| line(word)).chain([last]);
                let kind = if is_stream { ("content-type", "application/x-ndjson") } else { JSON };
                Answer {
                    kind,
                    chunks: lines.map(|it| format!("{it}\n")).collect(),
                    ..whole(json!({}), tokens)
                }
            }
            (_, path) if path.ends_with("/chat/completions") && is_stream => {
                let is_asked = seen.body["stream_options"]["include_usage"] == true;
                assert!(is_asked, "a field of the client's keeps the engine from counting");
                let end =
                    finish().replace(DONE, &(event(json!({"choices": [], "usage": usage})) + DONE));
                let chunks = words.iter().map(|word| token(word)).chain([end]).collect();
                Answer { kind: SSE, chunks, ..whole(json!({}), tokens) }
            }
            (_, path) if path.ends_with("/chat/completions") => {
                let mut reply: Value = answer(&words.concat()).parse().unwrap();
                reply["usage"] = usage;
                whole(reply, tokens)
            }
            (_, "/generate") => whole(json!({"text": words.concat(), "meta_info": usage}), tokens),
            (_, "/v2/embed") => {
                whole(json!({"usage": {"total_tokens": prompt}}), Reported { prompt, output: 0 })
            }
            (_, "/v1/responses") => {
                let id = self.store("resp", seen, tokens);
                let mut answer = whole(response(&id, tokens), tokens);
                if seen.body["background"] == true {
                    answer = whole(
                        json!({"id": id, "status": "queued", "background": true}),
                        Reported::default(),
                    );
                    answer.deferred = Some((id.clone(), tokens));
                }
                Answer { made: Some(id), ..answer }
            }
            ("POST", "/v1/files") => {
                let id = self.store("file", seen, Reported::default());
                Answer { made: Some(id.clone()), ..whole(json!({"id": id}), Reported::default()) }
            }
            ("GET", path) if path.starts_with("/v1/responses/") => {
                let id = seen.ids().remove(0);
                let tokens = self.stored[&(seen.host, id.clone())].tokens;
                Answer {
                    deferred: Some((id.clone(), tokens)),
                    ..whole(response(&id, tokens), Reported::default())
                }
            }
            _ => whole(json!({"ok": true}), Reported::default()),
        }
    }

    fn store(&mut self, kind: &str, seen: &Seen<'_>, tokens: Reported) -> String {
        let free = |id: &String| !self.stored.contains_key(&(seen.host, id.clone()));
        let id = (0..).map(|number| format!("{kind}-{number}")).find(free).unwrap();
        self.stored.insert((seen.host, id.clone()), Stored { owner: seen.ask.owner(), tokens });
        id
    }
}
