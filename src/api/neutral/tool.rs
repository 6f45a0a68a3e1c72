//! The tools of a request, and the choice among them.

use std::borrow::Cow;

use crate::api::Json;

pub(crate) struct Tool<'a> {
    pub(crate) kind: ToolKind<'a>,
    pub(crate) name: ToolName<'a>,
    /// Its paragraphs, with their escapes left in.
    pub(crate) description: Vec<&'a str>,
    pub(crate) parameters: Json<'a>,
    pub(crate) strict: Option<bool>,
    /// Its own API shows it to the model only once a search has found it.
    pub(crate) is_deferred: bool,
    /// As the client wrote it. Null once it has been changed.
    pub(crate) raw: Json<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum ToolKind<'a> {
    Function,
    /// It takes one string, which may follow a grammar.
    Custom {
        grammar: Json<'a>,
    },
    /// The client's search among its deferred tools.
    Search,
    /// One that only a paid API runs or knows the schema of, by its type.
    Hosted(Json<'a>),
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct ToolName<'a> {
    pub(crate) name: Cow<'a, str>,
    /// Empty for none.
    pub(crate) namespace: Cow<'a, str>,
}

#[derive(Default)]
pub(crate) enum ToolChoice<'a> {
    #[default]
    Unsaid,
    Auto,
    Never,
    Required,
    Named(ToolName<'a>),
    Among {
        tools: Vec<ToolName<'a>>,
        is_required: bool,
    },
    /// A tool that no engine runs, or a choice that is not known, by its type.
    Other(Json<'a>),
}

impl<'a> Tool<'a> {
    pub(crate) fn new(
        kind: ToolKind<'a>,
        name: Json<'a>,
        description: Json<'a>,
        parameters: Json<'a>,
        raw: Json<'a>,
    ) -> Self {
        Self {
            kind,
            name: ToolName::of(name),
            description: description
                .is_string()
                .then(|| description.escaped())
                .into_iter()
                .collect(),
            parameters,
            strict: None,
            is_deferred: false,
            raw,
        }
    }
}

impl<'a> ToolName<'a> {
    pub(crate) fn of(name: Json<'a>) -> Self {
        Self::within(Json::default(), name)
    }

    pub(crate) fn within(namespace: Json<'a>, name: Json<'a>) -> Self {
        Self {
            name: name.text().unwrap_or_default(),
            namespace: namespace.text().unwrap_or_default(),
        }
    }
}
