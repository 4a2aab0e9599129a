//! Finds where a one-line JSON value ends, 64 bytes at a time, without checking its grammar.

use memchr::memchr3_iter;
use wide::u8x16;

const ODD_BITS: u64 = 0xaaaa_aaaa_aaaa_aaaa;

#[derive(Debug, PartialEq, Eq)]
pub enum Scanned {
    /// The brackets balance after this many bytes.
    Closed(usize),
    LineEnded,
    InputEnded,
}

#[derive(Default)]
struct Masks {
    quotes: u64,
    backslashes: u64,
    openers: u64,
    closers: u64,
    newlines: u64,
}

#[inline(always)]
fn classify(block: &[u8; 64]) -> Masks {
    let mut masks = Masks::default();
    for (index, lane) in block.as_chunks::<16>().0.iter().enumerate() {
        let lane = u8x16::from_array(*lane);
        let bits = |bytes: u8x16, wanted: u8| {
            u64::from(bytes.simd_eq(u8x16::splat(wanted)).to_bitmask()) << (16 * index)
        };
        // Square and curly brackets differ in one bit.
        let curly = lane | u8x16::splat(0x20);
        masks.quotes |= bits(lane, b'"');
        masks.backslashes |= bits(lane, b'\\');
        masks.newlines |= bits(lane, b'\n');
        masks.openers |= bits(curly, b'{');
        masks.closers |= bits(curly, b'}');
    }
    masks
}

/// The length of the first line, if a glance shows that it is one record, well formed or not: another could
/// follow none of its closing brackets but the last, and the next line cannot be a part of it.
pub fn lone_line(text: &[u8]) -> Option<usize> {
    let goes_on = |at: usize| {
        matches!(text[at..], [b'}' | b']', b'}' | b']' | b'"', ..])
            || matches!(text[at..], [b'}' | b']', b',', b'"', ..] | [b'}' | b']', b',', b' ', b'"', ..])
    };
    let end = memchr3_iter(b'}', b']', b'\n', text).find(|&at| !goes_on(at))?;
    matches!(text[end..], [b'}', b'\n', b'{', ..] | [b'}', b'\r', b'\n', b'{', ..]).then_some(end + 1)
}

/// `text` starts with an opening bracket.
pub fn scan_line(text: &[u8]) -> Scanned {
    let (blocks, tail) = text.as_chunks::<64>();
    let (mut depth, mut in_string, mut escapes_next) = (0u32, 0u64, 0u64);
    for index in 0..=blocks.len() {
        let masks = match blocks.get(index) {
            Some(block) => classify(block),
            None => classify(&std::array::from_fn(|at| tail.get(at).copied().unwrap_or(b' '))),
        };
        // Of a run of backslashes, every other one escapes. Subtracting carries through each run, and so
        // tells those that start on an even bit from those that start on an odd one.
        let backslashes = masks.backslashes & !escapes_next;
        let pairs = (backslashes << 1 | ODD_BITS).wrapping_sub(backslashes) ^ ODD_BITS;
        let escaped = pairs ^ (masks.backslashes | escapes_next);
        escapes_next = (pairs & masks.backslashes) >> 63;
        // Each bit becomes the parity of the quotes up to it.
        let strings =
            [1, 2, 4, 8, 16, 32].iter().fold(masks.quotes & !escaped, |bits, shift| bits ^ bits << shift)
                ^ in_string;
        in_string = ((strings as i64) >> 63) as u64;
        let on_this_line = masks.newlines.wrapping_sub(1) & !masks.newlines;
        let mut brackets = (masks.openers | masks.closers) & !strings & on_this_line;
        while brackets != 0 {
            let at = brackets.trailing_zeros();
            depth = depth + 2 * (masks.openers >> at & 1) as u32 - 1;
            if depth == 0 {
                return Scanned::Closed(index * 64 + at as usize + 1);
            }
            brackets &= brackets - 1;
        }
        if masks.newlines != 0 {
            return Scanned::LineEnded;
        }
    }
    Scanned::InputEnded
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn brackets_and_escapes_in_strings_do_not_count_wherever_blocks_end() {
        let mut random = StdRng::seed_from_u64(3);
        for _ in 0..5_000 {
            let mut text = || {
                (0..random.random_range(0..90))
                    .map(|_| *['\\', '"', '}', '{', ']', 'a', '\n'].choose(&mut random).unwrap())
                    .collect::<String>()
            };
            let record = json!({ text(): [text(), { "k": text() }] }).to_string();
            assert_eq!(scan_line(format!("{record}}}\"\n").as_bytes()), Scanned::Closed(record.len()));
            let cut = &record[..random.random_range(1..record.len())];
            assert_eq!(scan_line(cut.as_bytes()), Scanned::InputEnded);
            assert_eq!(scan_line(format!("{cut}\n}}}}").as_bytes()), Scanned::LineEnded);
        }
    }
}
