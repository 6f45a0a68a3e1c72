//! The text that a server sends on a WebSocket (RFC 6455, 5.2), as its bytes flow past.

#[derive(Default)]
pub(crate) struct ServerFrames {
    /// Of the next frame, as far as it has come.
    header: Vec<u8>,
    /// Of the current frame's payload.
    left: u64,
    is_text_frame: bool,
    /// Frames that continue a message have no kind of their own.
    is_text_message: bool,
}

impl ServerFrames {
    pub(crate) fn push(&mut self, mut bytes: &[u8], mut on_text: impl FnMut(&[u8])) {
        while let Some((&byte, rest)) = bytes.split_first() {
            if self.left == 0 {
                self.header.push(byte);
                self.read_header();
                bytes = rest;
                continue;
            }
            let (payload, rest) = bytes.split_at(self.left.min(bytes.len() as u64) as usize);
            if self.is_text_frame {
                on_text(payload);
            }
            (self.left, bytes) = (self.left - payload.len() as u64, rest);
        }
    }

    fn read_header(&mut self) {
        let [first, second, long @ ..] = &self.header[..] else { return };
        self.left = match (second & 0x7f, long.len()) {
            (short @ ..126, _) => short.into(),
            (126, 2) | (127, 8) => long.iter().fold(0, |size, &byte| size << 8 | u64::from(byte)),
            _ => return,
        };
        let opcode = first & 0x0f;
        if matches!(opcode, 1 | 2) {
            self.is_text_message = opcode == 1;
        }
        self.is_text_frame = opcode <= 2 && self.is_text_message;
        self.header.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::api::seeded(64))]

        #[test]
        fn only_text_comes_out(
            frames in prop::collection::vec((prop::sample::select(&[1_u8, 2, 9][..]), prop::sample::select(&[0_usize, 34, 125, 126, 70_000][..])), 0..6),
            piece in 1..2000_usize,
        ) {
            let (mut wire, mut expected) = (Vec::new(), Vec::new());
            for (opcode, length) in frames {
                wire.push(0x80 | opcode);
                match length {
                    ..126 => wire.push(length as u8),
                    126..65_536 => wire.extend([126].into_iter().chain((length as u16).to_be_bytes())),
                    _ => wire.extend([127].into_iter().chain((length as u64).to_be_bytes())),
                }
                wire.extend(vec![opcode; length]);
                expected.extend(vec![1; if opcode == 1 { length } else { 0 }]);
            }
            let (mut frames, mut text) = (ServerFrames::default(), Vec::new());
            wire.chunks(piece).for_each(|piece| frames.push(piece, |it| text.extend_from_slice(it)));
            prop_assert_eq!(text, expected);
        }
    }
}
