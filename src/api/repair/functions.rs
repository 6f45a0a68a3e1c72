//! Lowers every kind of tool to a plain function, and leaves out those that no engine can run.
//!
//! A custom tool becomes a function of one string, `input`, and a namespace's member becomes
//! `NAMESPACE__NAME`. Such a name that is taken, too long or of odd characters is cut, and ends in
//! a hash. A plain function keeps its name.

use std::collections::{HashMap, HashSet};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::retain_parts;
use crate::api::Json;
use crate::api::json::{MOST_ELEMENTS, TooMany};
use crate::api::neutral::{
    Arguments, Content, Item, LoweredKind as Kind, LoweredTool, LoweredTools, NeutralRequest, Part,
    Role, Tool, ToolChoice, ToolKind, ToolName,
};
use crate::api::translate::Untranslatable;

/// What OpenAI allows a function.
const LONGEST_NAME: usize = 64;
/// These two bound what is kept for the reply.
const LONGEST_CLIENT_NAME: usize = 256;
const MOST_LOWERED: usize = 4096;
/// A tool that is in no namespace is in this one, and prompts call its tools by their names alone.
const DEFAULT_NAMESPACE: &str = "functions";
const ONE_STRING: &str = r#"{"type":"object","properties":{"input":{"type":"string"}},"required":["input"],"additionalProperties":false}"#;
const INPUT_NOTE: &str = "Give this tool's whole input as the string `input`.";
const GRAMMAR_NOTE: &str = "That string must match this grammar:";

#[derive(Default)]
pub(super) struct Functions<'a> {
    /// The function that stands for each tool that was no plain one.
    names: HashMap<(ToolName<'a>, Kind), String>,
    lowered: LoweredTools,
    /// The names of the client's plain functions.
    reserved: HashSet<ToolName<'a>>,
    /// Where each function is among the request's tools.
    places: HashMap<ToolName<'a>, usize>,
    /// The type of a tool that was left out.
    left_out: Option<Json<'a>>,
    /// The engine runs Anthropic's tool for that.
    searches_the_web: bool,
    pub(super) has_changed_tools: bool,
}

impl<'a> Functions<'a> {
    pub(super) fn of(
        request: &mut NeutralRequest<'a>,
        searches_the_web: bool,
    ) -> Result<Self, Untranslatable> {
        let mut functions = Self { searches_the_web, ..Self::default() };
        functions.define(std::mem::take(&mut request.tools), request)?;
        Ok(functions)
    }

    /// Whether the engine runs a tool, or reads a call or result, of this type.
    fn runs(&self, kind: Json<'_>) -> bool {
        self.searches_the_web
            && (kind.escaped().starts_with("web_search") || kind.is("server_tool_use"))
    }

    /// Adds tools to the request, and returns the names of their functions.
    fn define(
        &mut self,
        tools: Vec<Tool<'a>>,
        request: &mut NeutralRequest<'a>,
    ) -> Result<Vec<ToolName<'a>>, Untranslatable> {
        let is_plain = |tool: &&Tool<'_>| {
            matches!(tool.kind, ToolKind::Function) && tool.name.namespace.is_empty()
        };
        self.reserved.extend(tools.iter().filter(is_plain).map(|tool| tool.name.clone()));
        let mut names = Vec::with_capacity(tools.len());
        for mut tool in tools {
            let kind = match std::mem::replace(&mut tool.kind, ToolKind::Function) {
                ToolKind::Function => Kind::Function,
                ToolKind::Search => Kind::Search,
                ToolKind::Custom { grammar } => {
                    tool.parameters = Json::checked(ONE_STRING);
                    tool.description.push(INPUT_NOTE);
                    if grammar.is_set() {
                        tool.description.extend([GRAMMAR_NOTE, grammar.escaped()]);
                    }
                    Kind::Custom
                }
                ToolKind::Hosted(kind) if self.runs(kind) => Kind::Function,
                ToolKind::Hosted(kind) => {
                    request.warnings.left_out(kind);
                    (self.left_out, self.has_changed_tools) = (Some(kind), true);
                    continue;
                }
            };
            if self.rename(&mut tool.name, kind)? {
                (tool.raw, self.has_changed_tools) = (Json::default(), true);
            }
            names.push(tool.name.clone());
            let place = *self.places.entry(tool.name.clone()).or_insert(request.tools.len());
            match request.tools.get_mut(place) {
                Some(earlier) => *earlier = tool,
                None if place < MOST_ELEMENTS => request.tools.push(tool),
                None => return Err(TooMany.into()),
            }
        }
        Ok(names)
    }

    /// Gives a tool its function's name. Returns false if it was a plain function already.
    fn rename(&mut self, tool: &mut ToolName<'a>, kind: Kind) -> Result<bool, Untranslatable> {
        let is_plain = kind == Kind::Function && tool.namespace.is_empty();
        if is_plain && !self.lowered.contains_key(&*tool.name) {
            return Ok(false);
        }
        if tool.name.len().max(tool.namespace.len()) > LONGEST_CLIENT_NAME {
            return Err(Untranslatable::WrongType { field: "name", expected: "at most 256 bytes" });
        }
        let key = (in_full(tool), kind);
        let function = match self.names.get(&key) {
            Some(function) => function.clone(),
            None if self.names.len() == MOST_LOWERED => return Err(TooMany.into()),
            None => {
                let function = self.free_name(&key.0, kind);
                let namespace = Some(tool.namespace.to_string()).filter(|it| !it.is_empty());
                let client_tool = LoweredTool { name: tool.name.to_string(), namespace, kind };
                self.lowered.insert(function.clone(), client_tool);
                self.names.insert(key, function.clone());
                function
            }
        };
        *tool = ToolName { name: function.into(), ..ToolName::default() };
        Ok(true)
    }

    /// `NAMESPACE__NAME`, as vLLM has it. One that is invalid or taken ends in a hash.
    fn free_name(&self, tool: &ToolName<'_>, kind: Kind) -> String {
        let ToolName { name, namespace } = tool;
        let wanted = match &**namespace {
            DEFAULT_NAMESPACE => name.to_string(),
            namespace => format!("{}__{name}", namespace.trim_end_matches('_')),
        };
        let is_valid = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
        let is_taken = |name: &str| {
            let plain = ToolName { name: name.to_string().into(), ..ToolName::default() };
            self.lowered.contains_key(name) || self.reserved.contains(&plain)
        };
        if (1..=LONGEST_NAME).contains(&wanted.len())
            && wanted.chars().all(is_valid)
            && !is_taken(&wanted)
        {
            return wanted;
        }
        let stem = wanted.chars().map(|c| if is_valid(c) { c } else { '_' });
        let stem: String = stem.take(LONGEST_NAME - 9).collect();
        let whole = format!("{namespace}\0{name}\0{}", kind as u8);
        let hashed =
            |seed| format!("{stem}_{:08x}", xxh3_64_with_seed(whole.as_bytes(), seed) as u32);
        (0..).map(hashed).find(|name| !is_taken(name)).unwrap_or_default()
    }

    pub(super) fn lower_turn(
        &mut self,
        turn: &mut Vec<Item<'a>>,
        request: &mut NeutralRequest<'a>,
    ) -> Result<(), Untranslatable> {
        for item in turn.iter_mut() {
            item.parts.iter_mut().try_for_each(|part| self.lower_part(part, request))?;
            if item.role == Role::Agent {
                (item.role, item.raw, item.is_changed) = (Role::User, Json::default(), true);
                let texts = item.parts.iter_mut().filter(|part| part.text().is_some());
                texts.for_each(|part| part.raw = Json::default());
            }
        }
        retain_parts(turn, |part| match part.content {
            Content::Hosted(kind) if !self.runs(kind) => {
                request.warnings.left_out(kind);
                false
            }
            Content::Tools(_) => false,
            _ => true,
        });
        Ok(())
    }

    fn lower_part(
        &mut self,
        part: &mut Part<'a>,
        request: &mut NeutralRequest<'a>,
    ) -> Result<(), Untranslatable> {
        match &mut part.content {
            Content::Call(call) => {
                let kind = match call.arguments {
                    Arguments::Json(_) => Kind::Function,
                    Arguments::Input(_) => Kind::Custom,
                    Arguments::Search(_) => Kind::Search,
                };
                call.is_lowered = self.rename(&mut call.tool, kind)?;
                part.is_changed |= call.is_lowered;
            }
            Content::Tools(tools) => _ = self.add(tools, request)?,
            Content::Result(result) if !result.is_of_function => {
                if let [Part { content: Content::Tools(tools), .. }] = &mut result.parts[..] {
                    let found = self.add(tools, request)?.into_iter();
                    result.parts = found.map(|it| Content::ToolReference(it.name).into()).collect();
                }
                (result.is_of_function, part.is_changed) = (true, true);
            }
            _ => {}
        }
        Ok(())
    }

    /// Moves tools from the conversation to the request's list.
    fn add(
        &mut self,
        tools: &mut Vec<Tool<'a>>,
        request: &mut NeutralRequest<'a>,
    ) -> Result<Vec<ToolName<'a>>, Untranslatable> {
        tools.iter_mut().for_each(|tool| tool.raw = Json::default());
        self.has_changed_tools = true;
        self.define(std::mem::take(tools), request)
    }

    /// Makes the request's choice one among its functions.
    pub(super) fn finish(
        self,
        request: &mut NeutralRequest<'a>,
    ) -> Result<LoweredTools, Untranslatable> {
        request.tool_choice = match std::mem::take(&mut request.tool_choice) {
            ToolChoice::Named(tool) => match self.function_of(&tool) {
                Some(function) => ToolChoice::Named(function),
                None => return Err(Untranslatable::demands(&tool.name)),
            },
            ToolChoice::Among { tools, is_required } => {
                let allowed: HashSet<_> =
                    tools.iter().filter_map(|it| self.function_of(it)).collect();
                request.tools.retain(|tool| allowed.contains(&tool.name));
                if is_required { ToolChoice::Required } else { ToolChoice::Auto }
            }
            ToolChoice::Other(kind) => {
                return Err(Untranslatable::demands(&kind.name().unwrap_or_default()));
            }
            mode => mode,
        };
        if matches!(request.tool_choice, ToolChoice::Required) && request.tools.is_empty() {
            let kind = self.left_out.and_then(Json::name);
            return Err(Untranslatable::demands(kind.as_deref().unwrap_or("required")));
        }
        Ok(self.lowered)
    }

    fn function_of(&self, tool: &ToolName<'a>) -> Option<ToolName<'a>> {
        let lowered = |kind| self.names.get(&(in_full(tool), kind)).cloned();
        let lowered = [Kind::Function, Kind::Custom, Kind::Search].into_iter().find_map(lowered);
        let function = match lowered {
            Some(name) if !self.reserved.contains(tool) => {
                ToolName { name: name.into(), ..ToolName::default() }
            }
            _ => tool.clone(),
        };
        self.places.contains_key(&function).then_some(function)
    }
}

fn in_full<'a>(tool: &ToolName<'a>) -> ToolName<'a> {
    match &*tool.namespace {
        "" => ToolName { namespace: DEFAULT_NAMESPACE.into(), ..tool.clone() },
        _ => tool.clone(),
    }
}
