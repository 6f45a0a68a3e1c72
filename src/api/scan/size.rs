//! A prompt's size in tokens, from its text alone.
//!
//! Tokenizers give about four bytes of prose or code to a token, and seldom over six characters.
//! They give a digit a token of its own, or three digits one.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use wide::{CmpLt, i8x16};

use crate::model::PromptSize;

/// An image, for want of its size.
const MEDIA_TOKENS: u64 = 750;

#[derive(Default)]
pub(super) struct Sizer {
    /// Of UTF-8, without the digits.
    bytes: u64,
    characters: u64,
    digits: u64,
    token_ids: u64,
    media: u64,
    /// False if the body is known to have no `\u`, so that its texts need no search.
    pub(super) may_have_escapes: bool,
}

impl Sizer {
    /// `text` is as it is written in JSON.
    pub(super) fn text(&mut self, text: &str) {
        static ESCAPE: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br"\u"));
        let (mut digits, continuations) = count(text.as_bytes());
        let (length, mut escapes) = (text.len() as u64, 0);
        let mut from = if self.may_have_escapes && length > 5 { 0 } else { text.len() };
        while let Some(found) =
            text.get(from..).filter(|it| !it.is_empty()).and_then(|it| ESCAPE.find(it.as_bytes()))
        {
            let at = from + found;
            from = at + 2;
            let code = text.as_bytes().iter().skip(at + 2).take(4);
            digits =
                digits.saturating_sub(code.filter(|byte| byte.is_ascii_digit()).count() as u64);
            escapes += 1;
        }
        // An escape stands for one character, of about three bytes.
        self.bytes += length.saturating_sub(digits + 3 * escapes);
        self.characters += length.saturating_sub(digits + continuations + 5 * escapes);
        self.digits += digits;
    }

    /// Any other JSON. A run of numbers is token ids.
    pub(super) fn other(&mut self, json: &str) {
        match json.starts_with(|c: char| c.is_ascii_digit()) {
            true => self.token_ids += memchr::memchr_iter(b',', json.as_bytes()).count() as u64 + 1,
            false => self.text(json),
        }
    }

    pub(super) fn unread(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
    }

    /// A part that may be an image, or text that is not in a message, such as a document.
    pub(super) fn attachment(&mut self, json: &str) {
        match is_encoded(json) {
            true => self.media += 1,
            false => self.unread(json.len()),
        }
    }

    /// In an image's place there may be its address, or a document's text.
    pub(super) fn media(&mut self, json: &str) {
        if json.len() as u64 <= 4 * MEDIA_TOKENS { self.media += 1 } else { self.attachment(json) }
    }

    pub(super) fn finish(self) -> PromptSize {
        let Self { bytes, characters, digits, token_ids, media, .. } = self;
        PromptSize {
            likely: (bytes + 3 * digits).div_ceil(4) + token_ids + MEDIA_TOKENS * media,
            least: characters / 6 + digits / 3 + token_ids,
            is_partial: false,
        }
    }
}

/// The digits, and the bytes that continue a character.
fn count(text: &[u8]) -> (u64, u64) {
    let (lanes, rest) = text.as_chunks::<16>();
    let count_rest = |is: fn(&&u8) -> bool| rest.iter().filter(is).count() as u64;
    let mut digits = count_rest(|byte| byte.is_ascii_digit());
    let mut continuations = count_rest(|byte| **byte & 0xc0 == 0x80);
    // Each column's sum fits a byte. A comparison gives -1 where it holds.
    for group in lanes.chunks(u8::MAX.into()) {
        let (mut of_digits, mut of_continuations) = (i8x16::ZERO, i8x16::ZERO);
        for lane in group {
            let lane = i8x16::new(lane.map(u8::cast_signed));
            // This moves the digits to the ten lowest values.
            let moved = lane + i8x16::splat(i8::MIN.wrapping_sub_unsigned(b'0'));
            of_digits -= moved.cmp_lt(i8x16::splat(i8::MIN + 10));
            of_continuations -= lane.cmp_lt(i8x16::splat(0xc0_u8.cast_signed()));
        }
        let sum = |sums: i8x16| sums.to_array().map(|it| u32::from(it as u8)).iter().sum::<u32>();
        digits += u64::from(sum(of_digits));
        continuations += u64::from(sum(of_continuations));
    }
    (digits, continuations)
}

/// Whether its middle is base64, or a list of fractions.
fn is_encoded(json: &str) -> bool {
    let middle = json.as_bytes().get(json.len() / 2..).unwrap_or_default();
    let sample = &middle[..middle.len().min(128)];
    let is_made_of =
        |signs: &[u8]| sample.iter().all(|it| it.is_ascii_alphanumeric() || signs.contains(it));
    let is_number = |byte: &u8| byte.is_ascii_digit() || b".,-e[] ".contains(byte);
    (is_made_of(b"+/=") && sample.iter().any(u8::is_ascii_uppercase))
        || (sample.iter().all(is_number) && sample.contains(&b'.'))
}

#[cfg(test)]
mod tests {
    use crate::api::{Api, scan};

    fn size(input: &str) -> (u64, u64) {
        let body = format!(r#"{{"input":{input}}}"#);
        let size = scan(Api::Embeddings, body.as_bytes(), 0).unwrap().size;
        (size.least, size.likely)
    }

    #[test]
    fn text_counts_wherever_it_stands_and_an_image_as_one() {
        let likely = |body: serde_json::Value| {
            scan(Api::Messages, body.to_string().as_bytes(), 0).unwrap().size.likely
        };
        let (text, image) = ("word ".repeat(8000), "QUJD".repeat(10_000));
        let block = |data: &str| serde_json::json!({"messages": [{"content": [{"source": {"data": data}}]}]});
        for body in [block(&text), serde_json::json!({"documents": [{"text": text}]})] {
            assert!((10_000..10_020).contains(&likely(body)));
        }
        assert_eq!([block(&image), serde_json::json!({"image_data": image})].map(likely), [750; 2]);
    }

    #[test]
    fn each_kind_of_prompt_has_its_own_rate() {
        let text = |piece: &str| format!(r#""{}""#, piece.repeat(1200));
        assert_eq!(size(&text("word ")), (1000, 1500));
        assert_eq!(size(&text("7")), (400, 900));
        assert_eq!(size(&text("語")), (200, 900));
        assert_eq!(size(&text(r"\u8a9e")), (200, 900));
        assert_eq!(
            size(&serde_json::json!([vec![123_456; 1000], vec![7; 500]]).to_string()),
            (1500, 1500)
        );
    }
}
