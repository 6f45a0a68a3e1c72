//! Aliases: patterns, request defaults, and those that lead to no model.

use proptest::prelude::*;
use serde_json::json;

use super::*;

fn aliases(inline: &str) -> String {
    format!("models: {{aliases: {inline}}}")
}

fn defaults(inline: &str) -> String {
    aliases(&format!("{{a: {{model: m, defaults: {inline}}}}}"))
}

#[test]
fn a_file_a_flag_and_a_variable_give_the_same_aliases() {
    let file = "models:\r\n\taliases:\r\n\t\tclaude-*: big # any\r\n\t\t'*': small\r\n\t\tfast:\r\n\
        \t\t\tmodel: small\r\n\t\t\tdefaults:\r\n\t\t\t\ttemperature: .2\r\n";
    let fast = "{fast: {model: small, defaults: {temperature: 0.2}}}";
    let all = "{claude-*: big, '*': small, fast: {model: small, defaults: {temperature: '0.2'}}}";
    let flags = ["-b", "a:1", "--model-aliases", "claude-*=big,*=small", "--model-aliases", fast];
    let expected = settings(file);
    for got in [
        load(Path::new(""), &flags, &[]),
        load(Path::new(""), &["-b", "a:1"], &[("DIO_MODEL_ALIASES", all)]),
    ] {
        assert_eq!(got.unwrap().settings.model_aliases, expected.model_aliases);
    }
    assert_eq!(
        expected.model_aliases.show(),
        json!({"*": "small", "claude-*": "big", "fast": {"model": "small", "defaults": {"temperature": 0.2}}})
    );
    assert_loads_again(&expected);
}

#[test]
fn a_default_has_the_type_that_was_meant() {
    let got = settings(&defaults(
        r#"{max_tokens: 4_096, top_k: -1, seed: 9007199254740993, stop: [1, no, "\n\n"], user: "12",
        chat_template_kwargs: {a: False, b: no, c: "true", d: low, e: ~, f: 1.5, g: nan},
        options: {num_ctx: "8192", stop: END}, format: {properties: {stop: {type: string}}}}"#,
    ));
    assert_eq!(
        got.model_aliases.show()["a"]["defaults"],
        json!({
            "max_tokens": 4096, "top_k": -1, "seed": 9_007_199_254_740_993_u64,
            "stop": ["1", "no", "\n\n"], "user": "12",
            "chat_template_kwargs":
                {"a": false, "b": false, "c": "true", "d": "low", "e": null, "f": 1.5, "g": "nan"},
            "options": {"num_ctx": 8192, "stop": ["END"]},
            "format": {"properties": {"stop": {"type": "string"}}},
        })
    );
    assert_loads_again(&got);
}

#[test]
fn a_mistake_in_an_alias_is_named_with_its_line() {
    let block = |line: &str| format!("models:\n  aliases:\n    {line}");
    for (text, message) in [
        (defaults("{model: b}"), "the default `model`: not allowed"),
        (defaults("{messages: []}"), "a part of the client's conversation"),
        (defaults("{stream: true}"), "the default `stream`: not allowed"),
        (defaults("{cache_salt: a}"), "keeps clients' caches apart"),
        (defaults("{temperature: warm}"), "`warm` is not a number"),
        (defaults("{temperature: '0,2'}"), "has a comma"),
        (defaults("{temperature: 0,2}"), "expected a field such as"),
        (defaults("{temperature:0.2}"), "a space after the colon"),
        (defaults("{Stream: true}"), "expected a field such as"),
        (defaults("{top_p: }"), "the value is missing"),
        (defaults("{top_k: 0.5}"), "a whole number"),
        (defaults("{max_tokens: 0}"), "at least 1"),
        (defaults("{max_tokens: 1, num_predict: 2}"), "give one output limit"),
        (defaults("[a]"), "expected `key: value`"),
        (aliases("{a: {model: m, temperature: 1}}"), "go under `defaults`"),
        (aliases("{a: {model: m, default: {}}}"), "did you mean `defaults`"),
        (aliases("{a: {defaults: {}}}"), "has no `model`"),
        (aliases("{a: [m, n]}"), "not a list"),
        (aliases("{*: m}"), "starts with `*` needs quotes"),
        (block("*: m"), "starts with `*` needs quotes"),
        (block("*-mini: m"), "starts with `*` needs quotes"),
    ] {
        assert_has(&errors(&text), &[&format!("dio.yaml:{}", text.lines().count()), message]);
    }
}

#[test]
fn an_alias_to_no_model_is_reported_where_the_settings_show_it() {
    let notices = |backends: &str, inline: &str| {
        let text = format!("backends: [{backends}]\n{}", aliases(inline));
        from_yaml(&text, "dio.yaml").unwrap().notices.join("\n")
    };
    let known = "{url: a, models: [org/m, 'n:latest']}, {url: b, models: [p], model_names: {p: q}}";
    for (backends, inline, expected) in [
        (known, "{a: org/m, b: m, c: n, d: 'p:latest', e: q, n: {model: n}}", ""),
        (known, "{a*: x}", "dio.yaml:2: the alias `a*` points to `x`, which no backend serves"),
        (known, "{a: b, b: m}", "serves; one alias does not lead on to another"),
        (known, "{a*: m*}", "only in an alias's own name"),
        (known, "{claude-.*: m}", "no regular expression"),
        (known, "{a: {model: m, defaults: {temprature: 1}}}", "did you mean `temperature`?"),
        ("a", "{a: x, m: {model: m}, b: m}", ""),
        ("a", "{a: b, b: a}", "the alias `b` needs a backend that serves `a`"),
    ] {
        let got = notices(backends, inline);
        assert!(got.contains(expected) && got.is_empty() == expected.is_empty(), "{inline}: {got}");
    }
}

#[test]
fn the_most_specific_pattern_counts() {
    let inline =
        "{'*': any, claude-*: claude, claude-*haiku*: haiku, '*-mini': mini, a*b: ends, a*b*: has}";
    let all = settings(&aliases(inline)).model_aliases;
    for (name, model) in [
        ("gpt-5", "any"),
        ("Claude-x", "any"),
        ("claude-", "claude"),
        ("claude-mini", "claude"),
        ("claude-3-5-haiku-2024", "haiku"),
        ("o4-mini:latest", "mini"),
        ("axb", "ends"),
        ("abx", "has"),
    ] {
        assert_eq!(all.matching(name).unwrap().model, model, "{name}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn patterns_match_as_regular_expressions_do(
        patterns in prop::collection::vec("[aé.*]{0,3}\\*[aé.*]{0,2}", 1..5),
        name in "[aé.]{0,6}",
    ) {
        let alias = |name: &String| Alias {
            name: name.clone(),
            model: "m".into(),
            defaults: RequestDefaults::default(),
        };
        let fits = |pattern: &&String| {
            let pieces = Vec::from_iter(pattern.split('*').map(regex::escape));
            regex::Regex::new(&format!("^{}$", pieces.join(".*"))).unwrap().is_match(&name)
        };
        let fixed_bytes = |pattern: &String| pattern.replace('*', "").len();
        let [all, reversed]: [Aliases; 2] =
            [patterns.iter().map(alias).collect(), patterns.iter().rev().map(alias).collect()];
        let found = all.matching(&name).map(|alias| &alias.name);
        prop_assert!(found.is_none_or(|it| fits(&it)));
        prop_assert_eq!(found.map(fixed_bytes), patterns.iter().filter(fits).map(fixed_bytes).max());
        prop_assert_eq!(all.matching(&name), reversed.matching(&name));
    }
}
