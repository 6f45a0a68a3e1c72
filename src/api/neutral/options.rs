//! The options of a chat that other APIs have under the same names.

/// OpenAI's.
const STANDARD: [&str; 8] = [
    "temperature",
    "top_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "reasoning_effort",
];
/// Engines' own, without which the reply would be of another kind.
const BINDING: [&str; 8] = [
    "structured_outputs",
    "grammar",
    "json_schema",
    "regex",
    "ebnf",
    "lora_path",
    "lora",
    "allowed_token_ids",
];
/// Engines' own, which a reply can do without. None is an output limit or a count of replies, which
/// a translation must not let past the gateway's bounds.
const TUNING: [&str; 41] = [
    "top_k",
    "min_p",
    "typical_p",
    "top_n_sigma",
    "min_keep",
    "samplers",
    "repetition_penalty",
    "repeat_penalty",
    "repeat_last_n",
    "length_penalty",
    "mirostat",
    "mirostat_tau",
    "mirostat_eta",
    "dynatemp_range",
    "dynatemp_exponent",
    "dry_multiplier",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "xtc_probability",
    "xtc_threshold",
    "bad_words",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "stop_regex",
    "no_stop_trim",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "reasoning_format",
    "thinking_token_budget",
    "vllm_xargs",
    "cache_prompt",
    "n_keep",
    "cache_salt",
    "extra_key",
    "priority",
];

/// The option of this name, if a translation carries it.
pub(crate) fn carried_option(name: &str) -> Option<&'static str> {
    STANDARD.iter().chain(&BINDING).chain(&TUNING).copied().find(|option| *option == name)
}

pub(crate) fn is_engines_tuning(name: &str) -> bool {
    TUNING.contains(&name)
}
