//! The tools of a Responses request, in its `tools` or in an item of its `input`.

use crate::api::json::{Json, JsonWalk, TooMany};
use crate::api::neutral::{Tool, ToolKind};

/// The name of the function for the client's search among its tools, which has none.
pub(super) const TOOL_SEARCH: &str = r#""tool_search""#;

/// A namespace gives way to its members.
pub(super) fn read_tools<'a>(walk: &mut JsonWalk<'a>) -> Result<Vec<Tool<'a>>, TooMany> {
    Ok(walk.list(read_tool)?.into_iter().flatten().collect())
}

fn read_tool<'a>(walk: &mut JsonWalk<'a>) -> Result<Vec<Tool<'a>>, TooMany> {
    let mut members = Vec::new();
    let names = [
        "type",
        "name",
        "description",
        "parameters",
        "strict",
        "defer_loading",
        "format",
        "execution",
    ];
    let (raw, [kind, mut name, description, parameters, strict, defer, format, execution]) =
        walk.object(names, |walk, name| {
            if name == "tools" {
                members = read_tools(walk)?;
            }
            Ok(())
        })?;
    let kind = match (&*kind.name().unwrap_or_default(), name.name()) {
        ("function", _) => ToolKind::Function,
        ("custom", _) => ToolKind::Custom { grammar: format.get("definition") },
        ("tool_search", _) if execution.is("client") => {
            name = Json::checked(TOOL_SEARCH);
            ToolKind::Search
        }
        ("namespace", Some(namespace)) => {
            members.iter_mut().for_each(|member| member.name.namespace = namespace.clone());
            // Once is enough, and it may be long.
            if let Some(first) = members.first_mut().filter(|_| description.is_set()) {
                first.description.insert(0, description.escaped());
            }
            return Ok(members);
        }
        _ => ToolKind::Hosted(kind),
    };
    Ok(vec![Tool {
        strict: strict.as_bool(),
        is_deferred: defer.as_bool() == Some(true),
        ..Tool::new(kind, name, description, parameters, raw)
    }])
}
