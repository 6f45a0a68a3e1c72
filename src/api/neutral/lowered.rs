//! Tools that were sent as plain functions, and whose calls must come back as the client knows them.

use std::collections::BTreeMap;

/// By the name of the function that the engine was given.
pub(crate) type LoweredTools = BTreeMap<String, LoweredTool>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LoweredTool {
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) kind: LoweredKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LoweredKind {
    Function,
    /// It takes free text, which the function has as its one string, `input`.
    Custom,
    /// A search for more tools, which the client runs.
    Search,
}
