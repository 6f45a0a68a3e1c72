//! A prompt as a chain of hashed blocks, in the order in which an engine sees it.
//!
//! The same conversation hashes alike whatever the order of its keys, wherever `cache_control`
//! marks sit, and whether its text is a string or a list of parts. Any change to the hashes needs a
//! new `INDEX_SCHEME`.

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use super::size::Sizer;
use crate::api::json::{Cursor, Malformed, Span};
use crate::model::{Block, ByteCount, Prompt, PromptSize};

/// An image counts as this much text, about 750 tokens.
const MEDIA_BYTES: u64 = 3000;
/// Past this many, the rest of a prompt is checked but only counted.
const MOST_PIECES: usize = 100_000;
const OPENING_CHARS: usize = 256;
const SESSION_BYTES: usize = 2048;
/// Coding agents put this at the head of the system prompt, with a new value each request.
const BILLING_LINE: &str = "x-anthropic-billing-header";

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

enum Piece {
    Role(Span),
    Text(Span),
    /// Anything else that the engine renders, as raw JSON.
    Other(Span),
    Media(Span),
    EndOfMessage,
}

/// One field that holds part of the prompt.
#[derive(Default)]
pub(super) struct Section {
    pieces: Vec<Piece>,
    uncut_bytes: usize,
    /// Elements of the field, if it is a list.
    pub(super) items: Option<usize>,
    pub(super) span: Span,
}

impl Section {
    pub(super) fn read(cursor: &mut Cursor<'_>, is_media: bool) -> Result<Self, Malformed> {
        let mut section = Self::default();
        let is_list = cursor.peek() == Some(b'[');
        let start = cursor.position();
        if is_list {
            let mut items = 0;
            cursor.array(|cursor| {
                items += 1;
                let is_message = cursor.peek() == Some(b'{');
                if is_media { section.media(cursor) } else { section.content(cursor) }?;
                if is_message && section.pieces.len() < MOST_PIECES {
                    section.pieces.push(Piece::EndOfMessage);
                }
                Ok(())
            })?;
            section.items = Some(items);
        } else if is_media {
            section.media(cursor)?;
        } else {
            section.content(cursor)?;
        }
        section.span = start..cursor.position();
        Ok(section)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.iter().all(|piece| matches!(piece, Piece::Text(span) if span.is_empty()))
    }

    fn content(&mut self, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        match cursor.peek() {
            _ if self.pieces.len() >= MOST_PIECES => self.uncut_bytes += cursor.value()?.len(),
            Some(b'[') => cursor.array(|cursor| self.content(cursor))?,
            Some(b'{') => self.object(cursor)?,
            Some(b'n') => _ = cursor.value()?,
            Some(b'"') => {
                let quoted = cursor.value()?;
                let mut text = quoted.start + 1..quoted.end - 1;
                if cursor.raw(&text).starts_with(BILLING_LINE) {
                    text.start += cursor.raw(&text).find("\\n").map_or(text.len(), |at| at + 2);
                }
                self.pieces.push(Piece::Text(text));
            }
            _ => {
                // A list of token ids is one piece.
                let span = cursor.value()?;
                match self.pieces.last_mut() {
                    Some(Piece::Other(run))
                        if span.start.checked_sub(run.end).is_some_and(|gap| gap <= 2) =>
                    {
                        run.end = span.end
                    }
                    _ => self.pieces.push(Piece::Other(span)),
                }
            }
        }
        Ok(())
    }

    fn object(&mut self, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        let first = self.pieces.len();
        let mut fields = SmallVec::<[(&str, Piece); 4]>::new();
        cursor.object(|cursor, key| {
            let name = cursor.raw(&(key.start + 1..key.end - 1));
            match name {
                "content" | "text" | "output" => return self.content(cursor),
                "image_url" | "images" | "source" | "input_audio" | "audio_url" | "video_url"
                | "file" | "file_data" => {
                    return self.media(cursor);
                }
                _ => {}
            }
            let value = cursor.value()?;
            match (name, cursor.raw(&value)) {
                ("cache_control", _) | (_, "null") => {}
                ("type", r#""text""# | r#""input_text""# | r#""output_text""# | r#""message""#) => {
                }
                _ if fields.len() == 64 => self.uncut_bytes += value.len(),
                ("role", _) => fields.push(("", Piece::Role(value))),
                _ => fields.push((name, Piece::Other(value))),
            }
            Ok(())
        })?;
        fields.sort_by_key(|&(name, _)| name);
        self.pieces.splice(first..first, fields.into_iter().map(|(_, piece)| piece));
        Ok(())
    }

    fn media(&mut self, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        if cursor.peek() == Some(b'[') {
            return cursor.array(|cursor| self.media(cursor));
        }
        let span = cursor.value()?;
        if cursor.raw(&span) != "null" && self.pieces.len() < MOST_PIECES {
            self.pieces.push(Piece::Media(span));
        }
        Ok(())
    }
}

/// Hashes `sections`, of which the last is the conversation. Also returns a key for the session,
/// from its first user message, that does not depend on `seed`.
pub(super) fn digest(cursor: &Cursor<'_>, sections: &[&Section], seed: u64) -> (Prompt, u64) {
    let mut hasher = PromptHasher::new(seed);
    let mut opening = String::new();
    let (mut opening_room, mut has_media, mut mid_conversation) = (OPENING_CHARS, false, false);
    for (index, section) in sections.iter().enumerate() {
        for piece in &section.pieces {
            match piece {
                Piece::Role(span) | Piece::Text(span) => {
                    let text = cursor.raw(span);
                    hasher.text(text.as_bytes());
                    mid_conversation |= matches!(piece, Piece::Role(_)) && text == r#""assistant""#;
                    let head = leading_chars(text, opening_room);
                    opening_room -= head.chars().count();
                    opening.push_str(head);
                }
                Piece::Other(span) => hasher.text(cursor.raw(span).as_bytes()),
                Piece::Media(span) => {
                    hasher.media(cursor.raw(span).as_bytes());
                    has_media = true;
                }
                Piece::EndOfMessage => hasher.end_message(),
            }
        }
        // A plain prompt may grow from here, so its last part is no block yet.
        if index + 1 < sections.len() {
            hasher.end_message();
        }
    }
    let mut prompt = Prompt {
        opening: hash(opening.as_bytes(), seed),
        mid_conversation,
        has_media,
        ..hasher.finish()
    };
    prompt.bytes.0 += sections.iter().map(|section| section.uncut_bytes as u64).sum::<u64>();
    (prompt, sections.last().map_or(0, |conversation| session_key(cursor, &conversation.pieces)))
}

/// `sizer` has what stands outside the sections.
pub(super) fn size(cursor: &Cursor<'_>, sections: &[&Section], mut sizer: Sizer) -> PromptSize {
    for section in sections {
        sizer.unread(section.uncut_bytes);
        for piece in &section.pieces {
            match piece {
                Piece::Role(span) | Piece::Text(span) => sizer.text(cursor.raw(span)),
                Piece::Other(span) => sizer.other(cursor.raw(span)),
                Piece::Media(span) => sizer.media(cursor.raw(span)),
                Piece::EndOfMessage => {}
            }
        }
    }
    sizer.finish()
}

fn leading_chars(text: &str, count: usize) -> &str {
    let ascii = text.get(..count.min(text.len())).filter(|head| head.is_ascii());
    ascii.unwrap_or_else(|| text.char_indices().nth(count).map_or(text, |(at, _)| &text[..at]))
}

fn session_key(cursor: &Cursor<'_>, pieces: &[Piece]) -> u64 {
    let is_user =
        |piece: &Piece| matches!(piece, Piece::Role(role) if cursor.raw(role) == r#""user""#);
    let message = &pieces[pieces.iter().position(is_user).unwrap_or(0)..];
    let message = message.iter().take_while(|piece| !matches!(piece, Piece::EndOfMessage));
    message.fold(0, |key, piece| match piece {
        Piece::Text(span) => {
            hash(&cursor.raw(span).as_bytes()[..span.len().min(SESSION_BYTES)], key)
        }
        _ => key,
    })
}
