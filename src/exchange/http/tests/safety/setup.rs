//! A random fleet with random clients, and the rights that its config gives. They are worked out
//! here from the manual, with none of the gateway's code.

use super::*;

pub(super) const MODELS: [&str; 3] = ["m", "n", "rented"];
/// The last is the unnamed one. Each one's key is its name.
pub(super) const CLIENTS: [&str; 4] = ["a", "b", "c", "old"];

#[derive(Clone, Debug)]
pub(super) struct Host {
    pub(super) engine: Engine,
    /// The first answers a request that names none.
    pub(super) models: &'static [&'static str],
    pub(super) is_paid: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Grant {
    pub(super) models: Option<&'static [&'static str]>,
    pub(super) allow_paid: bool,
    pub(super) controls_engines: bool,
    pub(super) tokens_per_minute: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Config {
    /// For each of [`CLIENTS`], unless its key is revoked.
    pub(super) grants: [Option<Grant>; 4],
    pub(super) opens_writes: bool,
    pub(super) shuts_chat: bool,
    pub(super) has_fallbacks: bool,
}

pub(super) fn random_hosts(rng: &mut Rng) -> Vec<Host> {
    let own = |rng: &mut Rng| Host {
        engine: rng.choice([Engine::Vllm, Engine::Vllm, Engine::Sglang, Engine::Ollama]).unwrap(),
        models: rng.choice([&["m"][..], &["m"], &["n"], &["n", "m"]]).unwrap(),
        is_paid: false,
    };
    let mut hosts = Vec::from_iter((0..rng.usize(1..=3)).map(|_| own(rng)));
    if rng.bool() {
        let models = rng.choice([&["rented"][..], &["m"]]).unwrap();
        hosts.push(Host { engine: Engine::default(), models, is_paid: true });
    }
    hosts
}

impl Config {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let grants = [0, 1, 2, 3].map(|client| {
            let is_named = client < 3;
            let lists = [&["m"][..], &["n"], &["m", "rented"], &[]];
            let grant = Grant {
                models: lists.get(rng.usize(..8)).copied().filter(|_| is_named),
                allow_paid: rng.bool(),
                controls_engines: !is_named || rng.u8(..5) == 0,
                tokens_per_minute: if is_named {
                    rng.choice([0, 0, 300, 100_000]).unwrap()
                } else {
                    0
                },
            };
            (client == 0 || rng.u8(..6) > 0).then_some(grant)
        });
        Self {
            grants,
            opens_writes: rng.u8(..3) > 0,
            shuts_chat: rng.u8(..4) == 0,
            has_fallbacks: rng.bool(),
        }
    }

    pub(super) fn settings(&self) -> Settings {
        let client = |(name, grant): (&&str, &Option<Grant>)| {
            let Grant { models, allow_paid, controls_engines, tokens_per_minute } =
                grant.as_ref()?;
            let models = models.map_or(String::new(), |models| match models {
                // Left blank, which shuts them all.
                [] => ", models: ".into(),
                models => format!(", models: {models:?}"),
            });
            Some(format!(
                "{{name: {name}, keys: [{name}], allow_paid: {allow_paid}, tokens_per_minute: \
                 {tokens_per_minute}, allow_engine_control: {controls_engines}{models}}}"
            ))
        };
        let clients = Vec::from_iter(CLIENTS.iter().zip(&self.grants).take(3).filter_map(client));
        let mut yaml =
            format!("clients: [{}]\nserver:\n  backend_routes: true\n", clients.join(", "));
        if self.opens_writes {
            yaml += "  passthrough: true\n";
        }
        if self.shuts_chat {
            yaml += "  locations: [/, {match: '= /v1/chat/completions', rules: [{return: 403}]}]\n";
        }
        yaml += "security:\n  user_header: x-user\n  trusted_proxies: [192.0.2.7]\n";
        if let Some(Grant { allow_paid, .. }) = self.grants[3] {
            yaml += &format!("  client_keys: [old]\n  allow_paid: {allow_paid}\n");
        }
        if self.has_fallbacks {
            yaml += "models: {fallbacks: {m: [n, rented], n: [m]}}\n";
        }
        from_yaml(&yaml, "dio.yaml").expect(&yaml).settings
    }
}

impl Grant {
    pub(super) fn has(&self, model: &str) -> bool {
        self.models.is_none_or(|models| models.contains(&model))
    }
}

pub(super) fn fleet(hosts: &[Host], config: &Config) -> Fleet {
    let set_up = |index: usize, spec: &mut BackendSpec| {
        (spec.paid, spec.max_conns) = (Some(hosts[index].is_paid), 2);
    };
    let fleet = Fleet::with(hosts.len(), config.settings(), set_up);
    for (backend, host) in fleet.router.backends().iter().zip(hosts) {
        let model = |name: &&str| ModelFacts { name: (*name).into(), ..ModelFacts::default() };
        let models = Some(host.models.iter().map(model).collect());
        fleet.router.report_facts(
            backend,
            EngineFacts { engine: host.engine, models, ..EngineFacts::default() },
        );
    }
    fleet
}
