//! Where an alias's defaults go in a request of each API.
//!
//! They are written as in a chat completion. A field that only another API has goes to that alone.
//!
//! A default for thinking is left out where the client itself turns thinking on or off, or gives
//! an effort. Engines' own routes, and those that are passed through, get no defaults.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::api::{Api, Json, Patch};
use crate::config::{OUTPUT_LIMITS, RequestDefaults};

/// Objects of separate settings, which are filled member by member.
const GROUPS: [&str; 6] =
    ["chat_template_kwargs", "options", "reasoning", "text", "output_config", "vllm_xargs"];
/// Ollama has these under `options`.
const SAMPLERS: [&str; 11] = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "repeat_penalty",
    "repeat_last_n",
];
/// The fields by which a client of any API says whether the model is to think.
const THINKING: [&str; 3] = ["thinking", "reasoning", "reasoning_effort"];
const OLLAMAS_OWN: [&str; 4] = ["options", "think", "keep_alive", "format"];
const RESPONSES_OWN: [&str; 4] = ["reasoning", "text", "truncation", "include"];
const MESSAGES_OWN: [&str; 3] = ["thinking", "output_config", "stop_sequences"];
/// The other APIs lack these, or give them another shape.
const CHATS_OWN: [&str; 3] = ["logprobs", "top_logprobs", "logit_bias"];
/// All that embeddings and reranking get, as a pattern may cover those routes too.
const OF_ENCODERS: [&str; 7] = [
    "dimensions",
    "truncate",
    "truncate_prompt_tokens",
    "input_type",
    "normalize",
    "task",
    "top_n",
];

/// One value for one place in a request.
struct Setting<'a> {
    /// The object that it is a member of, if that is not the request.
    group: Option<&'a str>,
    name: &'a str,
    value: Value,
}

/// The changes that give `body`, which was scanned, the defaults that it does not set itself.
pub(super) fn patch(defaults: &RequestDefaults, api: Api, body: &[u8]) -> Patch {
    let settings = settings(defaults, api);
    let is_ollama = is_ollamas(api);
    let keys =
        settings.iter().map(|it| it.group.unwrap_or(it.name)).chain(OUTPUT_LIMITS).chain(THINKING);
    let mut given = BTreeMap::from_iter(keys.map(|key| (key, Json::default())));
    for (key, value) in Json::checked_body(body).members() {
        let key = key.name().unwrap_or_default();
        // Ollama reads a request's keys in any case.
        let key = if is_ollama { key.to_ascii_lowercase().into() } else { key };
        given.get_mut(&*key).into_iter().for_each(|place| *place = value);
    }
    let given = |key: &str| given.get(key).copied().unwrap_or_default();
    let has_limit = !is_ollama && OUTPUT_LIMITS.iter().any(|name| !given(name).is_null());
    let [thinking, reasoning, effort] = THINKING.map(given);
    // `adaptive`, which Claude Code always sends, leaves it open.
    let chooses_thinking = (thinking.is_set() && !thinking.get("type").is("adaptive"))
        || reasoning.get("effort").is_set()
        || effort.is_set();

    let (mut patch, mut lacking) = (Patch::default(), BTreeMap::<_, serde_json::Map<_, _>>::new());
    for Setting { group, name, value } in settings {
        let old = group.map_or_else(|| given(name), |group| given(group).get(name));
        let is_switch =
            group == Some("chat_template_kwargs") && matches!(name, "enable_thinking" | "thinking");
        if !old.is_null()
            || (has_limit && OUTPUT_LIMITS.contains(&name))
            || (is_switch && chooses_thinking)
        {
            continue;
        }
        match group.filter(|_| old.span_in(body).is_none()) {
            Some(group) => drop(lacking.entry(group).or_default().insert(name.into(), value)),
            None => patch.set(body, name, old, value),
        }
    }
    for (group, members) in lacking {
        let (old, members) = (given(group), Value::Object(members).to_string());
        match old.span_in(body) {
            // They go first, in place of the opening brace.
            Some(span) if old.is_object() && old.is_set() => {
                let open = members.strip_suffix('}').unwrap_or_default();
                patch.replace(span.start..span.start + 1, format!("{open},"));
            }
            _ if old.is_null() || old.is_object() => patch.set(body, group, old, members),
            // The engine will refuse it.
            _ => {}
        }
    }
    patch
}

/// No two are for one place: a field that is written in this API's own words wins.
fn settings(defaults: &RequestDefaults, api: Api) -> Vec<Setting<'_>> {
    let (mut all, mut translated) = (Vec::new(), Vec::new());
    for (name, value) in defaults.fields() {
        translated.extend(translation(api, name, value));
        match value.as_object().filter(|_| GROUPS.contains(&name.as_str())) {
            _ if !goes_as_written(api, name) => {}
            Some(members) => all.extend(members.iter().map(|(member, value)| Setting {
                group: Some(name),
                name: member,
                value: value.clone(),
            })),
            None => all.push(Setting { group: None, name, value: value.clone() }),
        }
    }
    for new in translated {
        let takes_its_place = |it: &Setting<'_>| match it.group {
            Some(_) => (it.group, it.name) == (new.group, new.name),
            None => it.name == new.group.unwrap_or(new.name),
        };
        if !all.iter().any(takes_its_place) {
            all.push(new);
        }
    }
    all
}

fn goes_as_written(api: Api, name: &str) -> bool {
    let is_in = |names: &[&str]| names.contains(&name);
    match api {
        Api::OllamaChat | Api::OllamaGenerate => is_in(&OLLAMAS_OWN),
        Api::OllamaEmbed | Api::OllamaEmbeddings => {
            is_in(&["options", "keep_alive", "dimensions", "truncate"])
        }
        Api::Embeddings | Api::Rerank => is_in(&OF_ENCODERS),
        // Nothing else changes a count.
        Api::CountTokens | Api::Tokenize => name == "chat_template_kwargs",
        Api::Native => false,
        _ if is_in(&OLLAMAS_OWN) || is_in(&OUTPUT_LIMITS) || name == "num_ctx" => false,
        _ if is_in(&OF_ENCODERS) && name != "truncate_prompt_tokens" => false,
        _ if is_in(&RESPONSES_OWN) => api == Api::Responses,
        _ if is_in(&MESSAGES_OWN) => api == Api::Messages,
        _ if is_in(&CHATS_OWN) || is_in(&["reasoning_effort", "response_format"]) => {
            api == Api::Chat
        }
        Api::Messages => name != "stop",
        Api::Completions => name != "chat_template_kwargs",
        Api::Chat | Api::Responses => true,
    }
}

/// The same default in this API's words, where those differ.
fn translation<'a>(api: Api, name: &'a str, value: &Value) -> Option<Setting<'a>> {
    let at = |group, name, value: &Value| {
        (!value.is_null()).then(|| Setting { group, name, value: value.clone() })
    };
    let is_level = matches!(value.as_str(), Some("low" | "medium" | "high"));
    let schema = &value["json_schema"]["schema"];
    let is_limit = OUTPUT_LIMITS.contains(&name);
    match (api, name) {
        (_, "num_ctx") if is_ollamas(api) => at(Some("options"), name, value),
        (Api::OllamaChat | Api::OllamaGenerate, _) => match name {
            _ if is_limit => at(Some("options"), "num_predict", value),
            _ if SAMPLERS.contains(&name) => at(Some("options"), name, value),
            "repetition_penalty" => at(Some("options"), "repeat_penalty", value),
            "chat_template_kwargs" => at(None, "think", &value["enable_thinking"]),
            "reasoning_effort" if is_level => at(None, "think", value),
            "reasoning_effort" if value == "none" => at(None, "think", &false.into()),
            "response_format" if value["type"] == "json_object" => {
                at(None, "format", &json!("json"))
            }
            "response_format" => at(None, "format", schema),
            _ => None,
        },
        (Api::Chat, "max_completion_tokens") => at(None, name, value),
        (Api::Chat | Api::Completions | Api::Messages, _) if is_limit => {
            at(None, "max_tokens", value)
        }
        (Api::Responses, _) if is_limit => at(None, "max_output_tokens", value),
        (Api::Responses, "reasoning_effort") => at(Some("reasoning"), "effort", value),
        (Api::Responses, "response_format") => {
            let mut format = value["json_schema"].as_object().cloned().unwrap_or_default();
            format.insert("type".into(), value["type"].clone());
            at(Some("text"), "format", &format.into())
        }
        (Api::Messages, "stop") => at(None, "stop_sequences", value),
        (Api::Messages, "reasoning_effort") if is_level => {
            at(Some("output_config"), "effort", value)
        }
        (Api::Messages, "response_format") if !schema.is_null() => {
            at(Some("output_config"), "format", &json!({"type": "json_schema", "schema": schema}))
        }
        _ => None,
    }
}

fn is_ollamas(api: Api) -> bool {
    matches!(api, Api::OllamaChat | Api::OllamaGenerate | Api::OllamaEmbed | Api::OllamaEmbeddings)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::config::from_yaml;

    fn filled(defaults: &str, api: Api, body: &str) -> String {
        let yaml = format!("models: {{aliases: {{a: {{model: m, defaults: {defaults}}}}}}}");
        let aliases = from_yaml(&yaml, "dio.yaml").unwrap().settings.model_aliases;
        let patch = patch(&aliases.named("a").unwrap().defaults, api, body.as_bytes());
        String::from_utf8(patch.applied_to(body.as_bytes())).unwrap()
    }

    fn value(defaults: &str, api: Api, body: &str) -> Value {
        filled(defaults, api, body).parse().unwrap()
    }

    const USUAL: &str = "{temperature: 0.2, max_tokens: 9, stop: END, num_ctx: 512, \
        chat_template_kwargs: {enable_thinking: false}}";

    #[test]
    fn a_client_that_chooses_to_think_beats_the_templates_switch() {
        for (api, body, has_switch) in [
            (Api::Messages, r#"{"thinking": {"type": "enabled"}}"#, false),
            (Api::Messages, r#"{"thinking": {"type": "adaptive"}}"#, true),
            (Api::Responses, r#"{"reasoning": {"effort": "high"}}"#, false),
            (Api::Chat, r#"{"reasoning_effort": "high"}"#, false),
        ] {
            assert_eq!(filled(USUAL, api, body).contains("enable_thinking"), has_switch, "{body}");
        }
    }

    #[test]
    fn each_api_gets_a_default_by_its_own_name() {
        let (kwargs, stop) = (json!({"enable_thinking": false}), ["END"]);
        let options = json!({"temperature": 0.2, "num_predict": 9, "stop": stop, "num_ctx": 512});
        let with_kwargs = |limit: &str, stops: &str| json!({"temperature": 0.2, limit: 9, stops: stop, "chat_template_kwargs": kwargs});
        for (api, expected) in [
            (Api::Chat, with_kwargs("max_tokens", "stop")),
            (Api::Responses, with_kwargs("max_output_tokens", "stop")),
            (Api::Messages, with_kwargs("max_tokens", "stop_sequences")),
            (Api::Completions, json!({"temperature": 0.2, "max_tokens": 9, "stop": stop})),
            (Api::OllamaChat, json!({"options": options, "think": false})),
            (Api::OllamaGenerate, json!({"options": options, "think": false})),
            (Api::OllamaEmbed, json!({"options": {"num_ctx": 512}})),
            (Api::CountTokens, json!({"chat_template_kwargs": kwargs})),
            (Api::Tokenize, json!({"chat_template_kwargs": kwargs})),
            (Api::Embeddings, json!({})),
            (Api::Native, json!({})),
        ] {
            assert_eq!(value(USUAL, api, "{}"), expected, "{api:?}");
        }
    }

    #[test]
    fn an_effort_and_a_format_take_each_apis_shape() {
        let defaults = "{reasoning_effort: low, response_format: \
            {type: json_schema, json_schema: {name: a, schema: {type: object}}}}";
        let schema = json!({"type": "object"});
        let format = json!({"type": "json_schema", "name": "a", "schema": schema});
        assert_eq!(
            value(defaults, Api::Responses, r#"{"reasoning":{"summary":"auto"}}"#),
            json!({"reasoning": {"summary": "auto", "effort": "low"}, "text": {"format": format}})
        );
        let format = json!({"type": "json_schema", "schema": schema});
        assert_eq!(
            value(defaults, Api::Messages, "{}"),
            json!({"output_config": {"effort": "low", "format": format}})
        );
        assert_eq!(
            value(defaults, Api::OllamaChat, "{}"),
            json!({"think": "low", "format": schema})
        );
    }

    #[test]
    fn a_field_of_one_api_goes_to_no_other_and_wins_there() {
        let defaults = "{top_k: 5, keep_alive: 5m, options: {top_k: 6}, truncation: auto}";
        assert_eq!(value(defaults, Api::Chat, "{}"), json!({"top_k": 5}));
        assert_eq!(
            value(defaults, Api::Responses, "{}"),
            json!({"top_k": 5, "truncation": "auto"})
        );
        assert_eq!(
            value(defaults, Api::OllamaChat, "{}"),
            json!({"keep_alive": "5m", "options": {"top_k": 6}})
        );
    }

    #[test]
    fn what_a_request_sets_stays_in_any_spelling() {
        let defaults = "{temperature: 0.2, max_tokens: 9}";
        for (api, body) in [
            (Api::Chat, r#"{"temperature":0,"max_completion_tokens":5}"#),
            (Api::Chat, r#"{"t\u0065mperature":1,"n_predict":-1}"#),
            (Api::OllamaChat, r#"{"Options":{"temperature":0,"num_predict":-1}}"#),
            (Api::OllamaChat, r#"{"options":"wrong"}"#),
        ] {
            assert_eq!(filled(defaults, api, body), body);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn only_what_is_null_or_missing_is_filled(
            api in select(vec![Api::Chat, Api::Responses, Api::Messages, Api::OllamaChat]),
            members in prop::collection::vec(select(vec![
                r#""temperature":null"#,
                r#" "temperature" : 1 "#,
                r#""options":null"#,
                r#""options": { } "#,
                r#""options":{"temperature":null}"#,
                r#""options":{ "temperature":1,"seed":2}"#,
                r#""chat_template_kwargs":{"enable_thinking":true}"#,
                r#""chat_template_kwargs":{"enable_thinking":null,"a":"}"}"#,
                r#""chat_template_kwargs":{"a":1}"#,
                r#""think":true"#,
                r#""messages":[{"temperature":null}]"#,
            ]), 0..5),
        ) {
            let body = format!(" {{{}}}", members.join(","));
            let mut expected = value(USUAL, api, "{}");
            for (key, given) in body.parse::<Value>().unwrap().as_object().unwrap() {
                match (expected.get_mut(key), given) {
                    (Some(Value::Object(group)), Value::Object(given)) => {
                        for (name, value) in given {
                            if !value.is_null() || !group.contains_key(name) {
                                group.insert(name.clone(), value.clone());
                            }
                        }
                    }
                    (Some(_), Value::Null) => {}
                    _ => expected[key] = given.clone(),
                }
            }
            prop_assert_eq!(value(USUAL, api, &body), expected);
        }
    }
}
