//! JSON that is read where it lies. A tree of a large body would take tens of times its size.

mod block;
mod cursor;
mod object;
mod patch;
mod string;
mod view;
mod walk;
mod writer;

pub(crate) use cursor::Malformed;
pub(super) use cursor::{Cursor, Span};
pub(super) use object::{MemberSpans, Object};
pub(crate) use patch::Patch;
pub(crate) use view::Json;
pub(super) use walk::{JsonWalk, MOST_ELEMENTS, TooMany};
pub(crate) use writer::largest_copy;
pub(super) use writer::{JsonWriter, TooLarge};
