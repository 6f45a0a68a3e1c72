//! The ways in which engines differ when they serve a request. Other folders ask these, and never
//! which engine it is.

pub(crate) struct Quirks {
    /// Each loaded model has slots of its own, and their number is not told.
    pub(crate) slots_per_model: bool,
    /// It refuses a model that it does not list.
    pub(crate) checks_model_name: bool,
    pub(crate) model_names_ignore_case: bool,
    /// It takes `NAME` for `NAME:latest`, and echoes the name as the client wrote it.
    pub(crate) adds_latest_tag: bool,
    /// A request with no prompt loads or unloads a model.
    pub(crate) loads_on_request: bool,

    /// It serves all of Ollama's API, so nothing is translated for it.
    pub(crate) speaks_ollama: bool,
    /// It may have routes of its own that generate or count tokens.
    pub(crate) has_native_routes: bool,
    /// Of the OpenAI and Anthropic routes, it has chat and completions alone.
    pub(crate) only_chat_and_completions: bool,
    pub(crate) reranks: bool,

    pub(crate) system_order: SystemOrder,
    /// It leaves Claude Code's billing line out of a prompt that comes on its Messages route.
    pub(crate) drops_billing_line: bool,
    /// Its Messages and Responses routes carry less than its chat. With no error they drop or
    /// mishandle `custom` and `namespace` tools, a reply's format, a forced tool call and an image
    /// in a tool's result.
    pub(crate) has_partial_routes: bool,
    /// The events of its Responses streams say which item they belong to.
    pub(crate) indexes_response_events: bool,
    /// On its Messages route it runs Anthropic's `web_search` tool.
    pub(crate) searches_the_web: bool,
    pub(crate) tool_choices: ToolChoices,
    /// All the options that its chat reads, where it is known to pass over most.
    pub(crate) chat_options: Option<&'static [&'static str]>,

    pub(crate) chat_continuation: ChatContinuation,
    /// A completion's prompt reaches the model as it is, so a partial reply can be appended.
    pub(crate) continues_completions: bool,
    /// On the Responses API, it goes on with a last message whose status is `incomplete`.
    pub(crate) continues_incomplete_item: bool,
    /// It may keep a response, to be read or followed up by its id, unless `store` is false.
    pub(crate) stores_responses: bool,
    /// A reply that is not streamed begins with the partial message again.
    pub(crate) repeats_partial_message: bool,
    /// A completion with no limit runs until the model stops.
    pub(crate) completes_without_limit: bool,
    /// The limit of a completion that sets none, where that is known.
    pub(crate) default_completion_tokens: Option<u64>,
    /// It takes any output limit. Others refuse one that does not fit beside the prompt.
    pub(crate) stops_at_context: bool,

    /// Every choice of a whole stream has a finish reason.
    pub(crate) sends_finish_reasons: bool,
    /// It is sure to give the `n` choices that were asked for.
    pub(crate) takes_n: bool,
    /// It reads `n_cmpl` in place of `n`.
    pub(crate) takes_n_cmpl: bool,
    /// A stream's last event has the token counts in `timings`, so usage need not be asked for.
    pub(crate) counts_in_timings: bool,

    /// The sampling options that it takes beyond OpenAI's: Ollama's name, and its own.
    pub(crate) sampling_options: &'static [(&'static str, &'static str)],
    /// The field of an earlier message that holds its reasoning.
    pub(crate) reasoning_field: &'static str,
    /// It takes `chat_template_kwargs`.
    pub(crate) takes_template_arguments: bool,
    pub(crate) takes_reasoning_effort: bool,
    /// It may fill in the middle when a completion has a `suffix`.
    pub(crate) takes_suffix: bool,
    /// It takes `truncate_prompt_tokens: -1`, which cuts an input to the context.
    pub(crate) truncates_on_request: bool,
    /// The fields by which it keeps one client's cached prompts from another's.
    pub(crate) salt_fields: &'static [&'static str],
}

/// The values of `tool_choice` that a chat obeys.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ToolChoices {
    All,
    /// Not a function's name.
    Modes,
    None,
}

/// What an engine does with a chat that ends in an assistant message.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ChatContinuation {
    /// It may answer afresh.
    Unknown,
    /// It goes on with that message.
    Always,
    /// It goes on if the request has these fields, and otherwise closes the message.
    WhenAsked(&'static [(&'static str, bool)]),
}

/// What an engine does with a system message in mid-conversation. Moved to the front, each new one
/// costs the conversation its cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SystemOrder {
    /// It stays where it is, or the request is refused.
    Kept,
    Hoisted,
    /// That depends on its version, the route and the model's template.
    MayBeHoisted,
}

impl Quirks {
    pub(super) const USUAL: Self = Self {
        slots_per_model: false,
        checks_model_name: false,
        model_names_ignore_case: false,
        adds_latest_tag: false,
        loads_on_request: false,
        speaks_ollama: false,
        has_native_routes: true,
        only_chat_and_completions: false,
        reranks: true,
        system_order: SystemOrder::Kept,
        drops_billing_line: false,
        has_partial_routes: false,
        indexes_response_events: true,
        searches_the_web: false,
        tool_choices: ToolChoices::All,
        chat_options: None,
        chat_continuation: ChatContinuation::Unknown,
        continues_completions: true,
        continues_incomplete_item: false,
        stores_responses: true,
        repeats_partial_message: false,
        completes_without_limit: false,
        default_completion_tokens: None,
        stops_at_context: false,
        sends_finish_reasons: true,
        takes_n: false,
        takes_n_cmpl: false,
        counts_in_timings: false,
        sampling_options: &[],
        reasoning_field: "reasoning_content",
        takes_template_arguments: false,
        takes_reasoning_effort: true,
        takes_suffix: false,
        truncates_on_request: false,
        salt_fields: &[],
    };
}
