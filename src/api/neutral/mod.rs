//! What requests and replies say, in no dialect. Each dialect decodes to this, and encodes from it.

mod item;
mod request;
mod tool;
mod turns;

pub(crate) use self::item::{
    Arguments, BLANK_LINE, Call, Content, Image, Item, Part, Reasoning, Role, ToolResult,
    write_joined,
};
pub(crate) use self::request::{Fields, Format, Request, Sampling};
pub(crate) use self::tool::{Tool, ToolChoice, ToolKind, ToolName};
pub(crate) use self::turns::Turns;
