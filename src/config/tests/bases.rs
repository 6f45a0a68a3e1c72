//! Where a backend's URL puts the API.

use super::Address;

#[test]
fn a_url_says_where_the_api_is() {
    for (path, chat, is_guessed) in [
        ("", "/v1/chat/completions", false),
        ("/v1/", "/v1/chat/completions", false),
        ("/llm", "/llm/v1/chat/completions", false),
        ("/vllm/v1", "/vllm/v1/chat/completions", false),
        ("/openai", "/openai/v1/chat/completions", false),
        ("/llm/v1/chat/completions", "/llm/v1/chat/completions", false),
        ("/llm/v2/v1", "/llm/v2/v1/chat/completions", false),
        ("/v2/id/openai/v1", "/v2/id/openai/v1/chat/completions", false),
        ("/v2/id/openai", "/v2/id/openai/v1/chat/completions", true),
        ("/api/paas/v4", "/api/paas/v4/chat/completions", true),
        ("/v1beta/openai/", "/v1beta/openai/chat/completions", true),
        ("/v1/openai", "/v1/openai/chat/completions", true),
        ("/api/paas/v4/chat/completions", "/api/paas/v4/chat/completions", false),
        ("/inference/chat/completions/", "/inference/chat/completions", false),
        ("/chat/completions", "/chat/completions", false),
    ] {
        for host in ["https://api.example", "unix:/run/a.sock:"] {
            let address = Address::parse(&format!("{host}{path}")).unwrap();
            let got = (address.full_path("/v1/chat/completions"), address.is_root_guessed);
            assert_eq!(got, (chat.into(), is_guessed), "{path}");
            assert_eq!(Address::parse(&address.to_string()), Ok(address));
        }
    }
}

#[test]
fn a_path_outside_the_api_follows_the_base_as_it_is() {
    let address = Address::parse("api.example/v4").unwrap();
    for path in ["/health", "/v10/a", "/v1beta/models"] {
        assert_eq!(address.full_path(path), format!("/v4{path}"));
    }
}
