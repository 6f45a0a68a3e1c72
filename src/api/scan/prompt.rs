//! A prompt as a chain of hashed blocks, in the order in which an engine sees it.
//!
//! The same conversation hashes alike whatever the order of its keys, whatever it has that engines
//! do not render, and whether its text is a string or a list of parts. A late system message is
//! hashed where it stands, which is where a repair folds it in. Any change to the hashes needs a new
//! `INDEX_SCHEME`.

use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use super::section::{Holds, PromptPiece, Section};
use super::size::Sizer;
use super::template::TemplateInputs;
use crate::api::json::Cursor;
use crate::model::{Block, ByteCount, Layout, Prompt, PromptSize, Rewrite};

/// An image counts as this much text, about 750 tokens.
const MEDIA_BYTES: u64 = 3000;
/// Of a long prompt.
const USUAL_BLOCKS: usize = 96;
const OPENING_CHARS: usize = 256;
const SESSION_BYTES: usize = 2048;

/// Cuts text into blocks: at the end of a message, and at a spacing that grows with the offset, so
/// that a long prompt needs few blocks and still matches to within a few percent.
pub(crate) struct PromptHasher {
    blocks: Vec<Block>,
    hash: u64,
    offset: u64,
    block_start: u64,
}

impl PromptHasher {
    pub(crate) fn new(seed: u64) -> Self {
        Self { blocks: Vec::new(), hash: seed, offset: 0, block_start: 0 }
    }

    pub(crate) fn text(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            let spacing = (1 << self.block_start.max(4096).ilog2()) / 16;
            let room = (self.block_start + spacing).saturating_sub(self.offset) as usize;
            let (head, tail) = text.split_at(room.min(text.len()));
            self.hash = hash(head, self.hash);
            self.offset += head.len() as u64;
            if head.len() == room {
                self.cut();
            }
            text = tail;
        }
    }

    pub(crate) fn end_message(&mut self) {
        if self.offset - self.block_start >= (self.offset / 256).max(16) {
            self.cut();
        }
    }

    pub(crate) fn finish(self) -> Prompt {
        Prompt { blocks: self.blocks, bytes: ByteCount(self.offset), ..Prompt::default() }
    }

    fn media(&mut self, data: &[u8]) {
        self.hash = hash(data, self.hash);
        self.offset += MEDIA_BYTES;
        self.end_message();
    }

    fn cut(&mut self) {
        self.blocks.push(Block { hash: self.hash, end: ByteCount(self.offset) });
        self.block_start = self.offset;
    }
}

/// Hashes `sections`, of which the last is the conversation. Also returns a key for the session,
/// from its first user message, that does not depend on `seed`.
pub(super) fn digest(
    cursor: &Cursor<'_>,
    sections: &[&Section],
    template: TemplateInputs,
    seed: u64,
) -> (Prompt, u64) {
    let Some((conversation, context)) = sections.split_last() else { return Default::default() };
    let mut hasher = PromptHasher::new(template.mixed_into(seed));
    hasher.blocks.reserve((cursor.position() / 256).min(USUAL_BLOCKS) + 1);
    let mut digest = Digest { hasher, opening: seed, room: OPENING_CHARS, has_media: false };
    let mut layout = Layout::default();
    for section in context {
        section.pieces.iter().for_each(|piece| digest.add(cursor, piece));
        digest.hasher.end_message();
        match section.holds {
            Holds::Tools => layout.tools_end = digest.offset(),
            Holds::System => layout.system_end = digest.offset(),
            Holds::Images | Holds::Messages => {}
        }
    }
    let (outline, mut dropped_from) = (&conversation.outline, None);
    layout.message_ends.reserve(conversation.messages);
    // A plain prompt may grow from its end, so its last part is no block yet.
    for (index, piece) in conversation.pieces.iter().enumerate() {
        if outline.closed_round == Some(index) {
            dropped_from = Some(digest.offset());
        }
        digest.add(cursor, piece);
        if matches!(piece, PromptPiece::EndOfMessage) {
            layout.message_ends.push(digest.offset());
        }
    }
    let end_of = |count: usize| layout.message_ends.get(count.checked_sub(1)?).copied();
    let (tools_end, system_end) = (end_of(outline.leading_tools), end_of(outline.leading_system));
    layout.tools_end = tools_end.unwrap_or(layout.tools_end);
    layout.system_end = system_end.unwrap_or(layout.system_end).max(layout.tools_end);
    let mut prompt = Prompt {
        opening: digest.opening,
        mid_conversation: outline.has_reply,
        has_media: digest.has_media,
        rewrite: (outline.has_new_tools.then_some((Rewrite::ToolsAdded, layout.tools_end)))
            .or(dropped_from.map(|from| (Rewrite::ReasoningDropped, from))),
        layout,
        ..digest.hasher.finish()
    };
    prompt.bytes.0 += sections.iter().map(|section| section.uncut_bytes as u64).sum::<u64>();
    (prompt, session_key(cursor, &conversation.pieces))
}

struct Digest {
    hasher: PromptHasher,
    /// A hash of the first characters, and how many it lacks.
    opening: u64,
    room: usize,
    has_media: bool,
}

impl Digest {
    fn add(&mut self, cursor: &Cursor<'_>, piece: &PromptPiece) {
        match piece {
            PromptPiece::Role(span) | PromptPiece::Text(span) => {
                let text = cursor.raw(span);
                self.hasher.text(text.as_bytes());
                if self.room > 0 {
                    let (head, chars) = leading_chars(text, self.room);
                    // The hash takes a far slower way for over 240 bytes.
                    self.opening =
                        head.as_bytes().chunks(128).fold(self.opening, |a, b| hash(b, a));
                    self.room -= chars;
                }
            }
            PromptPiece::Other(span) => self.hasher.text(cursor.raw(span).as_bytes()),
            PromptPiece::Media(span) => {
                self.hasher.media(cursor.raw(span).as_bytes());
                self.has_media = true;
            }
            PromptPiece::EndOfMessage => self.hasher.end_message(),
        }
    }

    fn offset(&self) -> ByteCount {
        ByteCount(self.hasher.offset)
    }
}

/// `sizer` has what stands outside the sections.
pub(super) fn size(cursor: &Cursor<'_>, sections: &[&Section], mut sizer: Sizer) -> PromptSize {
    sizer.may_have_escapes = cursor.seen.unicode_escape;
    for section in sections {
        sizer.unread(section.uncut_bytes + section.unhashed_bytes);
        for piece in &section.pieces {
            match piece {
                PromptPiece::Role(span) | PromptPiece::Text(span) => sizer.text(cursor.raw(span)),
                PromptPiece::Other(span) => sizer.other(cursor.raw(span)),
                PromptPiece::Media(span) => sizer.media(cursor.raw(span)),
                PromptPiece::EndOfMessage => {}
            }
        }
    }
    sizer.finish()
}

/// With how many they are.
fn leading_chars(text: &str, most: usize) -> (&str, usize) {
    if let Some(head) = text.get(..most.min(text.len())).filter(|head| head.is_ascii()) {
        return (head, head.len());
    }
    let head = text.char_indices().nth(most).map_or(text, |(at, _)| &text[..at]);
    (head, head.chars().count())
}

fn session_key(cursor: &Cursor<'_>, pieces: &[PromptPiece]) -> u64 {
    let is_user = |piece: &PromptPiece| matches!(piece, PromptPiece::Role(role) if cursor.raw(role) == r#""user""#);
    let message = &pieces[pieces.iter().position(is_user).unwrap_or(0)..];
    let message = message.iter().take_while(|piece| !matches!(piece, PromptPiece::EndOfMessage));
    message.fold(0, |key, piece| match piece {
        PromptPiece::Text(span) => {
            hash(&cursor.raw(span).as_bytes()[..span.len().min(SESSION_BYTES)], key)
        }
        _ => key,
    })
}
