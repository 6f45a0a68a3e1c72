//! The walk over one field of a prompt: what an engine renders of it, and which repairs it may need.
//!
//! A field of a message falls in one of three classes. What templates render is hashed and sized.
//! The API's housekeeping, such as an item's `id`, is neither. Anything else is only sized, so that a
//! field which a client adds next month costs no match, and hides no tokens from a limit.

use smallvec::SmallVec;

use super::outline::{ItemOutline, Outline};
use super::vocabulary::{RoleTag, TypeTag, is_plain_type, is_rendered};
use crate::api::json::{Cursor, Json, Malformed, Span};
use crate::api::{Need, Needs};

/// Past this many, the rest of a prompt is checked but only counted.
const MOST_PIECES: usize = 100_000;
const MOST_FIELDS: usize = 64;
/// Claude Code puts this at the head of the system prompt, with a new value each session.
const BILLING_LINE: &str = "x-anthropic-billing-header";
/// The needs that can change a prompt.
const REPAIRS: [Need; 7] = [
    Need::AlternatingRoles,
    Need::PlainCallIds,
    Need::OneSystemMessage,
    Need::NoBillingLine,
    Need::PlainFunctions,
    Need::NoSealedReasoning,
    Need::NoOpenReasoning,
];

pub(super) enum PromptPiece {
    Role(Span),
    Text(Span),
    /// Anything else that the engine renders, as raw JSON.
    Other(Span),
    Media(Span),
    EndOfMessage,
}

/// What a field of the request holds.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Holds {
    Tools,
    System,
    Images,
    #[default]
    Messages,
}

/// One field that holds part of the prompt.
#[derive(Default)]
pub(super) struct Section {
    pub(super) holds: Holds,
    pub(super) pieces: Vec<PromptPiece>,
    /// Rendered, and beyond the bounds on pieces.
    pub(super) uncut_bytes: usize,
    /// Rendered by a few engines or templates at most.
    pub(super) unhashed_bytes: usize,
    /// Elements of the field, if it is a list.
    pub(super) items: Option<usize>,
    pub(super) span: Span,
    pub(super) changed_by: Needs,
    pub(super) outline: Outline,
    /// Those of the elements that are objects.
    pub(super) messages: usize,
    /// The element that is being read.
    item: ItemOutline,
}

/// How deep an object stands.
#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Item,
    Part,
    /// In a result, which an engine may render as JSON with all of its fields.
    Inner,
}

type FieldSpans<'a> = SmallVec<[(&'a str, Span); 6]>;

impl Section {
    pub(super) fn read(cursor: &mut Cursor<'_>, holds: Holds) -> Result<Self, Malformed> {
        let mut section = Self { holds, ..Self::default() };
        let is_list = cursor.peek() == Some(b'[');
        let start = cursor.position();
        if is_list {
            let mut items = 0;
            cursor.array(|cursor| {
                items += 1;
                let (is_message, first) = (cursor.peek() == Some(b'{'), section.pieces.len());
                section.element(cursor)?;
                if is_message && section.pieces.len() < MOST_PIECES {
                    section.end_message(first);
                }
                Ok(())
            })?;
            section.items = Some(items);
        } else {
            section.element(cursor)?;
        }
        if section.pieces.len() >= MOST_PIECES {
            // The rest was not looked at.
            section.changed_by = Needs::from_iter(REPAIRS);
        }
        section.span = start..cursor.position();
        Ok(section)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.iter().all(|piece| matches!(piece, PromptPiece::Text(span) if span.is_empty()))
    }

    fn element(&mut self, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        match self.holds {
            Holds::Images => self.media(cursor),
            _ => self.content(cursor, Depth::Item),
        }
    }

    fn end_message(&mut self, first: usize) {
        self.pieces.push(PromptPiece::EndOfMessage);
        let item = std::mem::take(&mut self.item);
        if item.role == RoleTag::Other {
            // Some templates render a tool's message as JSON.
            self.unhashed_bytes += item.housekeeping_bytes;
        }
        let is_late_system = item.role == RoleTag::System && self.messages > 0;
        self.note(Need::OneSystemMessage, is_late_system || item.role == RoleTag::Developer);
        self.note(Need::AlternatingRoles, self.outline.is_users_again(&item));
        self.outline.add(&item, self.messages, first);
        self.messages += 1;
    }

    fn note(&mut self, need: Need, applies: bool) {
        if applies {
            self.changed_by = self.changed_by.with(need);
        }
    }

    fn content(&mut self, cursor: &mut Cursor<'_>, level: Depth) -> Result<(), Malformed> {
        match cursor.peek() {
            _ if self.pieces.len() >= MOST_PIECES => self.uncut_bytes += cursor.value()?.len(),
            Some(b'[') => cursor.array(|cursor| self.content(cursor, level))?,
            Some(b'{') if self.holds == Holds::Tools => self.tool(cursor)?,
            Some(b'{') => self.object(cursor, level)?,
            Some(b'n') => _ = cursor.value()?,
            Some(b'"') => {
                let quoted = cursor.value()?;
                let mut text = quoted.start + 1..quoted.end - 1;
                if cursor.raw(&text).starts_with(BILLING_LINE) {
                    let line = cursor.raw(&text).find("\\n").map_or(text.len(), |at| at + 2);
                    text.start += line;
                    self.unhashed_bytes += line;
                    self.note(Need::NoBillingLine, true);
                }
                self.pieces.push(PromptPiece::Text(text));
            }
            _ => {
                // A list of token ids is one piece.
                let span = cursor.value()?;
                match self.pieces.last_mut() {
                    Some(PromptPiece::Other(run))
                        if span.start.checked_sub(run.end).is_some_and(|gap| gap <= 2) =>
                    {
                        run.end = span.end
                    }
                    _ => self.pieces.push(PromptPiece::Other(span)),
                }
            }
        }
        Ok(())
    }

    /// Templates render a tool as JSON, so every field counts.
    fn tool(&mut self, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        let start = self.mark(cursor);
        let mut fields = FieldSpans::new();
        let (mut kind, mut is_deferred, mut has_schema) = (Json::default(), false, false);
        cursor.object(|cursor, key| {
            let name = cursor.raw(&(key.start + 1..key.end - 1));
            if name == "tools" {
                return self.content(cursor, Depth::Item);
            }
            let span = cursor.value()?;
            let value = cursor.json(&span);
            match name {
                "type" => kind = value,
                "defer_loading" => is_deferred = value.raw() == "true",
                "input_schema" => has_schema = true,
                _ => {}
            }
            match name {
                "cache_control" | "defer_loading" => self.unhashed_bytes += span.len(),
                _ if value.is_null() => {}
                _ => self.add_field(&mut fields, name, span),
            }
            Ok(())
        })?;
        let (is_plain, can_run) = match kind.escaped() {
            "" | "function" => (true, true),
            // In Messages it is the type of an ordinary tool.
            "custom" => (has_schema, true),
            "namespace" => (false, true),
            _ => (false, has_schema),
        };
        self.note(Need::PlainFunctions, !is_plain);
        match can_run && !is_deferred {
            true => self.put_first(start.pieces, fields),
            false => self.leave_out(&start, cursor),
        }
        Ok(())
    }

    fn object(&mut self, cursor: &mut Cursor<'_>, level: Depth) -> Result<(), Malformed> {
        let start = self.mark(cursor);
        let mut fields = FieldSpans::new();
        let (mut kind, mut role, mut is_encrypted) = (TypeTag::None, RoleTag::None, false);
        let below = if level == Depth::Item { Depth::Part } else { Depth::Inner };
        cursor.object(|cursor, key| {
            let name = cursor.raw(&(key.start + 1..key.end - 1));
            match name {
                "content" => return self.content(cursor, below),
                "text" | "output" => return self.content(cursor, Depth::Inner),
                "image_url" | "images" | "source" | "input_audio" | "audio_url" | "video_url"
                | "file" | "file_data" => {
                    // A chat has it in a message of the user's, after the result.
                    self.note(Need::AlternatingRoles, level == Depth::Inner);
                    return self.media(cursor);
                }
                _ => {}
            }
            let span = cursor.value()?;
            let value = cursor.json(&span);
            match name {
                _ if value.is_null() => return Ok(()),
                "role" => role = RoleTag::named(value.escaped()),
                "type" => {
                    kind = TypeTag::named(value.escaped());
                    self.item.loads_tools |=
                        matches!(value.escaped(), "tool_reference" | "tool_search_output");
                    self.note(Need::PlainFunctions, !is_plain_type(value.escaped()));
                    if kind == TypeTag::Text {
                        return Ok(());
                    }
                }
                "encrypted_content" => is_encrypted = value.is_set(),
                _ => self.note_field(name, value, level),
            }
            self.add_field(&mut fields, name, span);
            Ok(())
        })?;
        self.note_object(kind, role, level);
        let has_no_text = self.pieces.len() == start.pieces;
        if kind == TypeTag::Sealed || (kind == TypeTag::Reasoning && is_encrypted && has_no_text) {
            // It is still sized: Ollama renders `encrypted_content` as it is.
            self.leave_out(&start, cursor);
        } else {
            self.keep_rendered(&mut fields, kind, role, level);
            self.put_first(start.pieces, fields);
        }
        Ok(())
    }

    fn note_field(&mut self, name: &str, value: Json<'_>, level: Depth) {
        match name {
            "reasoning" | "reasoning_content" | "thinking" if value.is_set() => {
                self.item.has_reasoning = true;
                self.note(Need::NoOpenReasoning, true);
            }
            // A paid API looks up the ids of items, and knows only its own.
            "id" => self.note(Need::NoOpenReasoning, level == Depth::Item),
            "namespace" => self.note(Need::PlainFunctions, true),
            "tool_calls" => self.note(Need::PlainCallIds, value.is_set()),
            _ => {}
        }
    }

    fn note_object(&mut self, kind: TypeTag, role: RoleTag, level: Depth) {
        if matches!(kind, TypeTag::Reasoning | TypeTag::Sealed) {
            self.item.has_reasoning = true;
            self.note(Need::NoSealedReasoning, true);
            self.note(Need::NoOpenReasoning, true);
        }
        self.note(Need::PlainCallIds, kind == TypeTag::Call);
        match level {
            Depth::Item => (self.item.kind, self.item.role) = (kind, role),
            Depth::Part if kind == TypeTag::Result => self.item.results += 1,
            Depth::Part => self.item.parts += 1,
            Depth::Inner => {}
        }
    }

    /// Takes out the fields that are not hashed, and sizes those of them that might be rendered.
    fn keep_rendered(
        &mut self,
        fields: &mut FieldSpans<'_>,
        kind: TypeTag,
        role: RoleTag,
        level: Depth,
    ) {
        let is_known = role != RoleTag::None || !matches!(kind, TypeTag::None | TypeTag::Other);
        fields.retain(|(name, span)| {
            // A few templates render the id by which a result finds its call.
            let is_call_id = *name == "id" && kind == TypeTag::Call && level != Depth::Item;
            let is_housekeeping = match *name {
                "cache_control" => true,
                "id" | "status" | "signature" | "annotations" | "citations" | "logprobs"
                | "phase" => !is_call_id && (is_known || kind == TypeTag::Other),
                _ => false,
            };
            match level {
                Depth::Item if is_housekeeping => {}
                Depth::Part if is_housekeeping => self.item.housekeeping_bytes += span.len(),
                _ if *name != "cache_control" && (!is_known || is_call_id || is_rendered(name)) => {
                    return true;
                }
                _ => self.unhashed_bytes += span.len(),
            }
            false
        });
    }

    fn add_field<'a>(&mut self, fields: &mut FieldSpans<'a>, name: &'a str, value: Span) {
        match fields.len() {
            MOST_FIELDS => self.uncut_bytes += value.len(),
            _ => fields.push((name, value)),
        }
    }

    /// Puts an object's fields before its text, in an order that the client's does not change.
    fn put_first(&mut self, first: usize, mut fields: FieldSpans<'_>) {
        if fields.is_empty() {
            return;
        }
        fields.sort_by_key(|&(name, _)| (name != "role", name));
        let piece = |(name, span)| match name {
            "role" => PromptPiece::Role(span),
            _ => PromptPiece::Other(span),
        };
        self.pieces.splice(first..first, fields.into_iter().map(piece));
    }

    fn mark(&self, cursor: &Cursor<'_>) -> Checkpoint {
        let Self { uncut_bytes, unhashed_bytes, .. } = *self;
        Checkpoint {
            position: cursor.position(),
            pieces: self.pieces.len(),
            uncut_bytes,
            unhashed_bytes,
        }
    }

    /// All that was read since `start` is only sized.
    fn leave_out(&mut self, start: &Checkpoint, cursor: &Cursor<'_>) {
        self.pieces.truncate(start.pieces);
        self.uncut_bytes = start.uncut_bytes;
        self.unhashed_bytes = start.unhashed_bytes + (cursor.position() - start.position);
    }

    fn media(&mut self, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        if cursor.peek() == Some(b'[') {
            return cursor.array(|cursor| self.media(cursor));
        }
        let span = cursor.value()?;
        if self.pieces.len() >= MOST_PIECES {
            self.uncut_bytes += span.len();
        } else if cursor.raw(&span) != "null" {
            self.pieces.push(PromptPiece::Media(span));
        }
        Ok(())
    }
}

/// How far a section had been read.
struct Checkpoint {
    position: usize,
    pieces: usize,
    uncut_bytes: usize,
    unhashed_bytes: usize,
}

/// The needs that would change a prompt of these sections, of which the last is the conversation.
pub(super) fn changed_by(sections: &[&Section]) -> Needs {
    let has_system = sections.iter().any(|it| it.holds == Holds::System && !it.is_empty());
    let has_another = has_system && sections.last().is_some_and(|it| it.outline.leading_system > 0);
    let found = |need: &Need| sections.iter().any(|section| section.changed_by.has(*need));
    REPAIRS.into_iter().filter(found).chain(has_another.then_some(Need::OneSystemMessage)).collect()
}
