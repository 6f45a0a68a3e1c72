//! What the roles, types and fields of a message mean, in any API.

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum RoleTag {
    #[default]
    None,
    System,
    Developer,
    User,
    Assistant,
    /// A tool's, usually.
    Other,
}

/// What an object's `type` says.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum TypeTag {
    #[default]
    None,
    Text,
    Reasoning,
    /// Only the API that made it can read it.
    Sealed,
    Call,
    Result,
    Tools,
    Other,
}

impl RoleTag {
    pub(super) fn named(name: &str) -> Self {
        match name {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" => Self::User,
            "assistant" => Self::Assistant,
            _ => Self::Other,
        }
    }
}

impl TypeTag {
    pub(super) fn named(name: &str) -> Self {
        match name {
            "text" | "input_text" | "output_text" | "message" => Self::Text,
            "reasoning" | "thinking" => Self::Reasoning,
            "redacted_thinking" | "compaction" => Self::Sealed,
            "additional_tools" => Self::Tools,
            _ if name.ends_with("_call") || name.ends_with("tool_use") => Self::Call,
            _ if name.ends_with("_output") || name.ends_with("tool_result") => Self::Result,
            _ => Self::Other,
        }
    }
}

/// Of a message, a call, a result or reasoning, beside its text.
pub(super) fn is_rendered(field: &str) -> bool {
    matches!(
        field,
        "role"
            | "type"
            | "name"
            | "namespace"
            | "arguments"
            | "input"
            | "action"
            | "tool_calls"
            | "function_call"
            | "call_id"
            | "tool_call_id"
            | "tool_use_id"
            | "tool_name"
            | "is_error"
            | "tools"
            | "reasoning"
            | "reasoning_content"
            | "thinking"
            | "summary"
            | "refusal"
            | "parts"
    )
}

/// Whether an engine that has only plain functions takes an item or a part of this type.
pub(super) fn is_plain_type(name: &str) -> bool {
    matches!(
        name,
        "message"
            | "text"
            | "input_text"
            | "output_text"
            | "image"
            | "input_image"
            | "image_url"
            | "function_call"
            | "function_call_output"
            | "tool_use"
            | "tool_result"
            | "tool_reference"
            | "thinking"
            | "redacted_thinking"
            | "reasoning"
            | "reasoning_text"
            | "summary_text"
    )
}
