//! Whatever is written either loads, or is refused with its line.

use proptest::prelude::*;
use proptest::sample::select;

use super::{Address, BACKEND_FIELDS, FIELDS, Loaded, assert_has, from_yaml, seeded, settings};

fn awkward_value() -> impl Strategy<Value = String> {
    let known = [
        "0",
        "1",
        "-1",
        "0.1",
        "17",
        "1e9",
        "1e400",
        "NaN",
        "18446744073709551616",
        "5s",
        "99y",
        "1ns",
        "64m",
        "off",
        "null",
        "true",
        "a",
        "a:1",
        "/a",
        "~ a+",
        "$host",
        "*",
        "1.10",
        "unix:/a",
        "'",
        "nlms",
    ];
    prop_oneof![4 => select(known.to_vec()).prop_map(String::from), 1 => "\\PC{0,12}"]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whatever_loads_is_printed_so_that_it_loads_again(value in awkward_value(), start in 0..8_usize) {
        let value = serde_json::json!(value);
        let top = FIELDS.iter().filter(|f| f.hint != "KEY").map(|f| format!("{}: {value}", f.key));
        let backend = BACKEND_FIELDS.iter().filter(|f| f.hint != "KEY");
        let backend = backend.map(|f| format!("backends: [{{url: a, {}: {value}}}]", f.key));
        for text in top.chain(backend).skip(start).step_by(8) {
            match from_yaml(&text, "dio.yaml") {
                Ok(Loaded { settings: loaded, .. }) => {
                    let printed = serde_yaml::to_string(&loaded.document(false)).unwrap();
                    prop_assert_eq!(settings(&printed), loaded);
                }
                Err(errors) => assert_has(&errors.to_string(), &["dio.yaml:1: "]),
            }
        }
    }

    #[test]
    fn any_text_loads_or_names_a_line(text in "(backends|server|port|<<|url|[-:,&*!|>#'\"\\[\\]{}?a1é]| |\t|\n){0,40}") {
        if let Err(errors) = from_yaml(&text, "dio.yaml") {
            prop_assert!(errors.to_string().lines().skip(1).all(|line| line.starts_with("  dio.yaml:")));
        }
    }

    #[test]
    fn an_address_is_printed_so_that_it_parses_again(text in "(https?://|unix:)?(\\[::1\\]|/v1|/v4|/openai|/chat/completions|[a1:/.%é]){1,8}") {
        if let Ok(address) = Address::parse(&text) {
            prop_assert_eq!(Address::parse(&address.to_string()), Ok(address));
        }
    }
}
