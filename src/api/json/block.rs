//! Searches 64 bytes of a JSON string at once, as a bit for each byte.
//!
//! Code and prose have an escape every few words, and a branch for each would mostly be mispredicted.
//! So the usual ones are passed over by arithmetic.

use wide::u8x16;

pub(super) const BLOCK: usize = 64;
const EVEN_BITS: u64 = 0x5555_5555_5555_5555;

/// The bytes of a block that need a closer look.
pub(super) struct SpecialBytes {
    /// Quotes and control characters that are not escaped.
    pub(super) ends: u64,
    /// Bytes after a backslash, other than a quote, a backslash and `n`.
    pub(super) rare_escapes: u64,
    /// The next block's first byte is escaped.
    pub(super) escapes_next: bool,
}

impl SpecialBytes {
    /// Of the first block of `bytes`.
    #[inline]
    pub(super) fn of(bytes: &[u8], first_is_escaped: bool) -> Self {
        let mut padded;
        let block = match bytes.first_chunk::<BLOCK>() {
            Some(block) => block,
            None => {
                padded = [b' '; BLOCK];
                padded[..bytes.len()].copy_from_slice(bytes);
                &padded
            }
        };
        let (ends, backslashes) = (bits(block, is_end), bits(block, |lane| is(lane, b'\\')));
        let escapers = escapers(backslashes & !u64::from(first_is_escaped));
        let escaped = escapers << 1 | u64::from(first_is_escaped);
        let usual = backslashes | bits(block, |lane| is(lane, b'"') | is(lane, b'n'));
        Self {
            ends: ends & !escaped,
            rare_escapes: escaped & !usual,
            escapes_next: escapers >> (BLOCK - 1) == 1,
        }
    }
}

/// Whether a block is plain text whose only escapes are `\n` and `\"`, which is quicker to tell than
/// its [`SpecialBytes`]. `bytes` begins one byte before it, and a backslash there must be an escape's first.
#[inline]
pub(super) fn is_usual(bytes: &[u8; BLOCK + 1]) -> bool {
    let (mut unusual, mut least) = (u8x16::splat(0), u8x16::splat(u8::MAX));
    for (&before, &lane) in bytes.as_chunks().0.iter().zip(bytes[1..].as_chunks().0) {
        let (is_escaped, lane) = (is(u8x16::new(before), b'\\'), u8x16::new(lane));
        unusual |= is_escaped ^ (is(lane, b'"') | (is_escaped & is(lane, b'n')));
        least = least.min(lane);
    }
    (unusual | is_control(least)).move_mask() == 0
}

/// The length of the string that `bytes` continue, if it ends within a few bytes and has no escape.
/// Most keys, roles and types do.
#[inline]
pub(super) fn short_length(bytes: &[u8]) -> Option<usize> {
    let length = match bytes.first_chunk::<16>() {
        Some(&lane) => {
            let lane = u8x16::new(lane);
            (is_end(lane) | is(lane, b'\\')).move_mask().trailing_zeros() as usize
        }
        None => bytes.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?,
    };
    (length < 16 && bytes.get(length) == Some(&b'"')).then_some(length)
}

#[inline]
fn is(lane: u8x16, byte: u8) -> u8x16 {
    lane.cmp_eq(u8x16::splat(byte))
}

#[inline]
fn is_end(lane: u8x16) -> u8x16 {
    is(lane, b'"') | is_control(lane)
}

#[inline]
fn is_control(lane: u8x16) -> u8x16 {
    lane.min(u8x16::splat(0x1f)).cmp_eq(lane)
}

#[inline]
fn bits(block: &[u8; BLOCK], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let mut bits = 0;
    for (index, &lane) in block.as_chunks::<16>().0.iter().enumerate() {
        bits |= u64::from(test(u8x16::new(lane)).move_mask() as u16) << (16 * index);
    }
    bits
}

/// The first, third and so on of each run of backslashes.
#[inline]
fn escapers(backslashes: u64) -> u64 {
    let even_starts = backslashes & !(backslashes << 1) & EVEN_BITS;
    // Adding a run's first bit carries through the run, and clears it.
    let in_odd_runs = backslashes & backslashes.wrapping_add(even_starts);
    let in_even_runs = backslashes & !in_odd_runs;
    in_even_runs & EVEN_BITS | in_odd_runs & !EVEN_BITS
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::de::IgnoredAny;

    use crate::api::json::Cursor;

    proptest! {
        #![proptest_config(crate::api::seeded(2000))]

        #[test]
        fn a_string_ends_where_serde_json_ends_it(
            sound in r#"(a{1,9}|n|é|\\\\|\\"|\\n|\\t|\\u00e9){0,60}(( word|\\n|\\"){40,80}(\\\\|\\t)?){0,2}"#,
            rest in r#"[\\\\"nu0x\n]{0,8}"#,
        ) {
            let text = format!("\"{sound}{rest}");
            let mut values = serde_json::Deserializer::from_str(&text).into_iter::<IgnoredAny>();
            let expected = values.next().unwrap().ok().map(|_| 0..values.byte_offset());
            prop_assert_eq!(Cursor::over(&text).value().ok(), expected);
        }
    }
}
