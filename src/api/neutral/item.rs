//! The items of a conversation, and their parts.
//!
//! Text is borrowed from the body with its escapes left in, so that encoding it is a plain copy.

use std::borrow::Cow;

use super::{Tool, ToolName};
use crate::api::json::{Json, JsonWalk, JsonWriter, TooMany};

/// Stands between texts that become one.
pub(crate) const BLANK_LINE: &str = r"\n\n";

/// One element of the client's list of messages.
pub(crate) struct Item<'a> {
    pub(crate) role: Role,
    pub(crate) parts: Vec<Part<'a>>,
    /// As the client wrote it. Null if it was no element of that list.
    pub(crate) raw: Json<'a>,
    /// It has an id, by which a server might look it up.
    pub(crate) has_id: bool,
    /// The model is not to go on with it, even if it is its own and the last.
    pub(crate) is_finished: bool,
    /// `raw` does not say what it holds.
    pub(crate) is_changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    System,
    Developer,
    /// The results of tools are the user's too.
    User,
    Assistant,
    /// Another agent of the client's.
    Agent,
    /// One that the engine may know. `raw` has its name.
    Other,
}

pub(crate) struct Part<'a> {
    pub(crate) content: Content<'a>,
    /// As the client wrote it. Null if it was no element of a list.
    pub(crate) raw: Json<'a>,
    pub(crate) is_changed: bool,
}

pub(crate) enum Content<'a> {
    Text(&'a str),
    Image(Image<'a>),
    /// A text file, in base64.
    File(&'a str),
    /// Texts and images that were attached as one.
    Document(Vec<Part<'a>>),
    Reasoning(Reasoning<'a>),
    Call(Box<ToolCall<'a>>),
    Result(ToolResult<'a>),
    /// More tools that the model may call from here on.
    Tools(Vec<Tool<'a>>),
    /// The name of a tool that a search has found.
    ToolReference(Cow<'a, str>),
    /// The call or result of a tool that no engine runs, by its type.
    Hosted(Json<'a>),
    /// What only its own API can say, by its type.
    Other(Json<'a>),
}

#[derive(Clone, Copy)]
pub(crate) enum Image<'a> {
    Base64 { media_type: &'a str, data: &'a str },
    Url { url: &'a str, detail: Json<'a> },
}

pub(crate) struct Reasoning<'a> {
    /// What of it can be read.
    pub(crate) texts: Vec<&'a str>,
    /// A paid API has signed, encrypted or stored it.
    pub(crate) is_sealed: bool,
    /// It is text alone, in the place where every engine looks for it.
    pub(crate) is_plain: bool,
}

pub(crate) struct ToolCall<'a> {
    /// As JSON.
    pub(crate) id: Cow<'a, str>,
    pub(crate) tool: ToolName<'a>,
    pub(crate) arguments: Arguments<'a>,
    /// A function stands for the tool that the client called.
    pub(crate) is_lowered: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Arguments<'a> {
    /// An object, or a string that holds one.
    Json(Json<'a>),
    /// A custom tool's one string.
    Input(Json<'a>),
    /// An object, for the client's search among its tools.
    Search(Json<'a>),
}

pub(crate) struct ToolResult<'a> {
    /// As JSON.
    pub(crate) call_id: Cow<'a, str>,
    pub(crate) parts: Vec<Part<'a>>,
    pub(crate) is_error: bool,
    pub(crate) is_of_function: bool,
}

impl<'a> Item<'a> {
    pub(crate) fn new(role: Role, parts: Vec<Part<'a>>, raw: Json<'a>) -> Self {
        Self { role, parts, raw, has_id: false, is_finished: false, is_changed: false }
    }

    /// From a field of the request, such as `system`. `None` if it says nothing.
    pub(crate) fn of_field(role: Role, parts: Vec<Part<'a>>) -> Option<Self> {
        let says_something = parts.iter().any(|part| part.text() != Some(""));
        says_something.then(|| Self::new(role, parts, Json::default()))
    }

    pub(crate) fn role_name(&self) -> Option<Cow<'a, str>> {
        Some(match self.role {
            Role::System => "system".into(),
            Role::Developer => "developer".into(),
            Role::User | Role::Agent => "user".into(),
            Role::Assistant => "assistant".into(),
            Role::Other => {
                let [role] = self.raw.pick_in_any_case(["role"]);
                role.name().filter(|name| !name.is_empty())?.to_lowercase().into()
            }
        })
    }

    pub(crate) fn calls(&self) -> impl Iterator<Item = &ToolCall<'a>> {
        self.parts.iter().filter_map(|part| match &part.content {
            Content::Call(call) => Some(&**call),
            _ => None,
        })
    }

    pub(crate) fn results(&self) -> impl Iterator<Item = &ToolResult<'a>> {
        self.parts.iter().filter_map(|part| match &part.content {
            Content::Result(result) => Some(result),
            _ => None,
        })
    }

    pub(crate) fn reasonings(&self) -> impl Iterator<Item = &Reasoning<'a>> {
        self.parts.iter().filter_map(|part| match &part.content {
            Content::Reasoning(reasoning) => Some(reasoning),
            _ => None,
        })
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.calls().next().is_some()
    }

    pub(crate) fn has_results(&self) -> bool {
        self.results().next().is_some()
    }
}

impl Role {
    pub(crate) fn named(name: &str) -> Self {
        match name {
            "system" => Self::System,
            "developer" => Self::Developer,
            "user" => Self::User,
            "assistant" => Self::Assistant,
            _ => Self::Other,
        }
    }

    pub(crate) fn instructs(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

impl<'a> Part<'a> {
    pub(crate) fn new(content: Content<'a>, raw: Json<'a>) -> Self {
        Self { content, raw, is_changed: false }
    }

    /// Reads a string as one text, or a list with `part`.
    pub(crate) fn read_all(
        walk: &mut JsonWalk<'a>,
        part: impl FnMut(&mut JsonWalk<'a>) -> Result<Self, TooMany>,
    ) -> Result<Vec<Self>, TooMany> {
        if walk.is_at_list() {
            return walk.list(part);
        }
        Ok(match walk.value() {
            value if value.is_null() => Vec::new(),
            value if value.is_string() => vec![Content::Text(value.escaped()).into()],
            value => vec![Self::new(Content::Other(Json::checked(r#""content""#)), value)],
        })
    }

    pub(crate) fn text(&self) -> Option<&'a str> {
        match self.content {
            Content::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Itself, or a document's parts.
    pub(crate) fn leaves(&self) -> &[Self] {
        match &self.content {
            Content::Document(parts) => parts,
            _ => std::slice::from_ref(self),
        }
    }

    /// How many things it holds, itself included.
    pub(super) fn weight(&self) -> usize {
        1 + match &self.content {
            Content::Document(parts) | Content::Result(ToolResult { parts, .. }) => {
                parts.iter().map(Self::weight).sum()
            }
            Content::Reasoning(reasoning) => reasoning.texts.len(),
            Content::Tools(tools) => tools.len(),
            _ => 0,
        }
    }
}

impl<'a> From<Content<'a>> for Part<'a> {
    fn from(content: Content<'a>) -> Self {
        Self::new(content, Json::default())
    }
}

impl ToolCall<'_> {
    /// As JSON. Nine letters and digits are the only form that Mistral's templates take.
    pub(crate) fn numbered_id(number: u64) -> Cow<'static, str> {
        format!("\"call{number:05}\"").into()
    }
}

impl<'a> Content<'a> {
    pub(crate) fn call(id: Cow<'a, str>, tool: ToolName<'a>, arguments: Arguments<'a>) -> Self {
        Self::Call(Box::new(ToolCall { id, tool, arguments, is_lowered: false }))
    }
}

impl<'a> Reasoning<'a> {
    pub(crate) fn plain(text: &'a str) -> Self {
        Self { texts: vec![text], is_sealed: false, is_plain: true }
    }
}

impl Arguments<'_> {
    /// As a function takes them: a string that holds an object.
    pub(crate) fn write(self, out: &mut JsonWriter) -> &mut JsonWriter {
        match self {
            Self::Input(input) => {
                out.raw(r#""{\"input\":\""#).in_string(input.escaped()).raw(r#"\"}""#)
            }
            Self::Json(json) | Self::Search(json) => match json.raw() {
                "null" | r#""""# => out.string("{}"),
                text if json.is_string() => out.raw(text),
                object => out.string(object),
            },
        }
    }
}

/// What the model is told of a tool that its search has found.
pub(crate) fn tool_reference(name: &str) -> String {
    format!("The tool `{name}` can be called.")
}

/// Writes texts as one string, with blank lines between them.
pub(crate) fn write_joined<'w, 't>(
    out: &'w mut JsonWriter,
    texts: impl IntoIterator<Item = &'t str>,
) -> &'w mut JsonWriter {
    out.raw("\"");
    for (index, text) in texts.into_iter().filter(|text| !text.is_empty()).enumerate() {
        out.raw(if index > 0 { BLANK_LINE } else { "" }).raw(text);
    }
    out.raw("\"")
}
