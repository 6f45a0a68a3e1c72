//! What requests and replies say, in no dialect. Each dialect decodes to this, and encodes from it.

mod checks;
mod errors;
mod item;
mod lowered;
mod options;
mod reply;
mod request;
mod tool;
mod turns;

pub(crate) use self::checks::{Warnings, list, only_prompt, text};
pub(crate) use self::errors::{BadReply, Untranslatable};
pub(crate) use self::item::{
    Arguments, BLANK_LINE, Content, Image, Item, Part, Reasoning, Role, ToolCall, ToolResult,
    tool_reference, write_joined,
};
pub(crate) use self::lowered::{LoweredKind, LoweredTool, LoweredTools};
pub(crate) use self::options::{carried_option, is_engines_tuning};
pub(crate) use self::reply::{
    Encoder, FieldParent, Fragment, NeutralReply, PartChange, PartKind, ReplyCounts, ReplyEvent,
    ReplyIdentity, ReplyPart, ReplyStep, Stop, Stream, Timings, Voice, Wording, writer,
};
pub(crate) use self::request::{NeutralRequest, OutputFormat, RequestFields, Sampling, Schema};
pub(crate) use self::tool::{Tool, ToolChoice, ToolKind, ToolName};
pub(crate) use self::turns::Turns;
