//! A prompt's size in tokens, from its text alone.
//!
//! Tokenizers give about four bytes of prose or code to a token, and seldom over six characters.
//! They give a digit a token of its own, or three digits one.

use memchr::memmem;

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
}

impl Sizer {
    /// `text` is as it is written in JSON.
    pub(super) fn text(&mut self, text: &str) {
        let (mut digits, mut continuations) = (0, 0);
        // Sums that fit a byte are made many at a time.
        for block in text.as_bytes().chunks(192) {
            let count =
                |is: fn(u8) -> bool| block.iter().fold(0_u8, |n, &b| n.wrapping_add(is(b).into()));
            digits += u64::from(count(|byte| byte.is_ascii_digit()));
            continuations += u64::from(count(|byte| byte & 0xc0 == 0x80));
        }
        let (length, mut escapes) = (text.len() as u64, 0);
        for at in memmem::find_iter(text.as_bytes(), br"\u").take_while(|_| length > 5) {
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
        let Self { bytes, characters, digits, token_ids, media } = self;
        PromptSize {
            likely: (bytes + 3 * digits).div_ceil(4) + token_ids + MEDIA_TOKENS * media,
            least: characters / 6 + digits / 3 + token_ids,
            is_partial: false,
        }
    }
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
