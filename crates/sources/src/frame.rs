//! Cuts JSON text into records: lines, array elements, pretty-printed or concatenated objects.
//!
//! Text that is no object becomes a record too, so that it is kept as a dead letter. It ends with
//! its line, or with its indented block if it was pretty-printed, and so spares its neighbours.

use std::ops::Range;

use freshet_model::batch::Framing;
use memchr::{memchr, memchr_iter, memrchr};
use serde::de::IgnoredAny;

use crate::scan::{Scanned, lone_line, scan_line};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// RFC 7464 puts this before each record.
const RECORD_SEPARATOR: u8 = 0x1e;

const FIRST_LOOK_BYTES: usize = 8192;
const FRAGMENT_BYTES: usize = 1 << 20;
const DEEPEST_EVENT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// It ends as a value does, though it is not yet checked.
    Whole,
    Broken,
    /// Part of a record too large to hold.
    Fragment,
}

pub struct Frame {
    pub span: Range<usize>,
    pub line: u64,
    pub shape: Shape,
}

/// Some text that may go on.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub text: &'a [u8],
    pub is_complete: bool,
    /// An unfinished record of this size is cut into fragments.
    pub max_record: usize,
}

/// The answer depends on text that has not arrived.
struct NeedsMore;

impl Window<'_> {
    /// The next record from `at` on. `framing` moves only when there is one.
    pub fn next(&self, at: usize, framing: &mut Framing) -> Option<Frame> {
        let mut after = *framing;
        let start = if after.oversize_indent.is_some() { at } else { self.skip_separators(at, &mut after) };
        if start == self.text.len() {
            return None;
        }
        let line = after.lines_before + 1;
        let found = match after.oversize_indent.take() {
            // Within a line that is known to be too long, there is nothing to look ahead for.
            Some(indent) if self.has_long_line(start) => {
                after.oversize_indent = Some(indent);
                Ok((start + FRAGMENT_BYTES, Shape::Fragment, true))
            }
            Some(indent) => self
                .block_end(start, indent as usize)
                .map(|end| (end, Shape::Fragment, false))
                .map_err(|_| indent),
            None => self.record_end(start, after).map_err(|_| self.indent_at(start) as u32),
        };
        let (end, shape, is_one_line) = match found {
            Ok(found) => found,
            Err(indent) if self.text.len() - start >= self.max_record => {
                after.oversize_indent = Some(indent);
                (start + self.max_record / 2, Shape::Fragment, false)
            }
            Err(_) => return None,
        };
        if !is_one_line {
            after.lines_before += memchr_iter(b'\n', &self.text[start..end]).count() as u64;
        }
        *framing = after;
        Some(Frame { span: start..end, line, shape })
    }

    /// Moves over what lies between records.
    pub fn skip_separators(&self, mut at: usize, framing: &mut Framing) -> usize {
        let lines_before = framing.lines_before;
        loop {
            match self.text[at..] {
                [b'\n', ..] => framing.lines_before += 1,
                [b'{', ..] => return at,
                [b' ' | b'\r' | b'\t' | RECORD_SEPARATOR, ..] => {}
                [b',', ..] if framing.in_array || framing.lines_before == lines_before => {}
                [b']', ..] if framing.in_array => framing.in_array = false,
                [b'[', ..] if !framing.in_array && self.opens_array(at, *framing) == Some(true) => {
                    framing.in_array = true
                }
                _ if self.text[at..].starts_with(BYTE_ORDER_MARK) => at += BYTE_ORDER_MARK.len() - 1,
                _ => return at,
            }
            at += 1;
        }
    }

    /// Tells an array of events from a stray line such as `[1, 2]` or `[INFO] started`. None if it is too early.
    fn opens_array(&self, at: usize, framing: Framing) -> Option<bool> {
        let inside = self.text[at + 1..].trim_ascii_start();
        match inside.first()? {
            b'{' | b']' => Some(true),
            _ if framing.lines_before > 0 => Some(false),
            // The first element is no event, but later ones may be.
            _ => match value_length(inside) {
                Ok(length) => inside[length..].trim_ascii_start().first().map(|next| *next == b','),
                Err(error) => is_certain(&error, inside).then_some(false),
            },
        }
    }

    /// Where the record ends, its shape, and whether it is known to lie on one line.
    fn record_end(&self, start: usize, framing: Framing) -> Result<(usize, Shape, bool), NeedsMore> {
        let (rest, in_array) = (&self.text[start..], framing.in_array);
        if rest[0] == b'{'
            && !in_array
            && let Some(length) = lone_line(rest)
        {
            return Ok((start + length, Shape::Whole, true));
        }
        let (length, is_one_line) = match rest[0] {
            b'{' => match scan_line(rest) {
                Scanned::Closed(length) => (Some(length), true),
                Scanned::InputEnded => (self.at_end(None)?, true),
                Scanned::LineEnded => (self.checked_length(start)?, false),
            },
            b'[' if !in_array && self.opens_array(start, framing).is_none() => (self.at_end(None)?, false),
            b'[' | b'"' if in_array => (self.checked_length(start)?, false),
            // A bare word, well formed or not, ends where the next element begins.
            _ if in_array => match rest.iter().position(|byte| b",]\r\n{[\"".contains(byte)) {
                Some(length) => (Some(rest[..length].trim_ascii_end().len().max(1)), true),
                None => (self.at_end(None)?, true),
            },
            _ => (None, false),
        };
        if let Some(length) = length
            && self.may_follow_record(start + length, in_array)?
        {
            return Ok((start + length, Shape::Whole, is_one_line));
        }
        let first_line = self.text[start..self.line_end(start)?].trim_ascii_end();
        let may_be_pretty = rest[0] == b'{' && matches!(first_line.last(), Some(b'{' | b'[' | b','));
        let end = if may_be_pretty {
            self.block_end(start, self.indent_at(start))?
        } else {
            start + first_line.len().max(1)
        };
        Ok((end, Shape::Broken, false))
    }

    fn has_long_line(&self, start: usize) -> bool {
        self.text[start..].get(..2 * FRAGMENT_BYTES).is_some_and(|ahead| memchr(b'\n', ahead).is_none())
    }

    fn at_end<T>(&self, answer: T) -> Result<T, NeedsMore> {
        if self.is_complete { Ok(answer) } else { Err(NeedsMore) }
    }

    /// The length of the value at `start`, if it is well formed.
    fn checked_length(&self, start: usize) -> Result<Option<usize>, NeedsMore> {
        let rest = &self.text[start..];
        let mut length = FIRST_LOOK_BYTES;
        loop {
            let text = &rest[..length.min(rest.len())];
            match value_length(text) {
                Ok(length) if length < text.len() || text.len() == rest.len() => return Ok(Some(length)),
                Err(error) if is_certain(&error, text) => return Ok(None),
                _ if unfinished_lines(text) > DEEPEST_EVENT => return Ok(None),
                _ if text.len() == rest.len() => return self.at_end(None),
                _ => length *= 8,
            }
        }
    }

    /// With anything else after it, what looked like a record is only the start of a broken line.
    fn may_follow_record(&self, at: usize, in_array: bool) -> Result<bool, NeedsMore> {
        let mut after_comma = false;
        for &byte in &self.text[at..] {
            match byte {
                b'\n' | b'\r' | b'{' => return Ok(true),
                b' ' | b'\t' => {}
                b',' | b']' if in_array => return Ok(true),
                b',' if !after_comma => after_comma = true,
                _ => return Ok(!after_comma && [b'[', RECORD_SEPARATOR, BYTE_ORDER_MARK[0]].contains(&byte)),
            }
        }
        self.at_end(true)
    }

    fn line_end(&self, at: usize) -> Result<usize, NeedsMore> {
        memchr(b'\n', &self.text[at..]).map_or_else(|| self.at_end(self.text.len()), |length| Ok(at + length))
    }

    /// The indentation of the line that holds `at`.
    fn indent_at(&self, at: usize) -> usize {
        let nearby = &self.text[at.saturating_sub(256)..at];
        indent_of(&nearby[memrchr(b'\n', nearby).map_or(0, |newline| newline + 1)..])
    }

    /// The end of the line at `start` and of those that belong to it: indented further, or closing it.
    fn block_end(&self, start: usize, indent: usize) -> Result<usize, NeedsMore> {
        let mut end = self.line_end(start)?;
        while end < self.text.len() {
            let line = &self.text[end + 1..self.line_end(end + 1)?];
            let closes = indent_of(line) == indent && line.get(indent) == Some(&b'}');
            if indent_of(line) <= indent && !closes {
                break;
            }
            // In an array, the next element may open on the line that closes this one.
            if closes && line.trim_ascii_end().ends_with(b"{") {
                return Ok(end + 1 + indent + 1);
            }
            end += 1 + line.len();
            if closes {
                break;
            }
        }
        Ok(start + self.text[start..end].trim_ascii_end().len().max(1))
    }
}

/// A number cut by the window's end looks malformed, not unfinished. So its line must have ended.
fn is_certain(error: &serde_json::Error, text: &[u8]) -> bool {
    !error.is_eof() && memchr_iter(b'\n', text).nth(error.line() - 1).is_some()
}

/// Lines that start like an event and break off. A run of them can pass for one endlessly nested value.
fn unfinished_lines(text: &[u8]) -> usize {
    memchr::memmem::find_iter(text, b"\n{\"")
        .filter(|&newline| scan_line(&text[newline + 1..]) == Scanned::LineEnded)
        .count()
}

fn indent_of(line: &[u8]) -> usize {
    line.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count()
}

pub fn value_length(text: &[u8]) -> serde_json::Result<usize> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    values.next().transpose()?;
    Ok(values.byte_offset())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Frames `text` as it arrives `step` bytes at a time.
    fn frames(text: &str, step: usize, max_record: usize) -> Vec<(u64, &str)> {
        let (mut found, mut at, mut framing) = (Vec::new(), 0, Framing::default());
        for end in (0..text.len()).step_by(step).chain([text.len()]) {
            let window = Window { text: &text.as_bytes()[..end], is_complete: end == text.len(), max_record };
            while let Some(frame) = window.next(at, &mut framing) {
                at = frame.span.end;
                found.push((frame.line, &text[frame.span]));
            }
        }
        found
    }

    #[track_caller]
    fn check(text: &str, expected: &[(u64, &str)]) {
        for step in [1, 2, 7, 1000] {
            assert_eq!(frames(text, step, 1000), expected, "in steps of {step}");
        }
    }

    #[test]
    fn every_layout_gives_the_same_records() {
        let (a, b) = (r#"{"a":"}"}"#, r#"{"b":[1.5]}"#);
        check(&format!("\u{feff}{a}\r\n\r\n{b}"), &[(1, a), (3, b)]);
        check(&format!("{a}{b} \u{feff}{a},\n"), &[(1, a), (1, b), (1, a)]);
        check(&format!("[{a}, {b}]\n[]\n[\n {a}\n ,{b},\n]"), &[(1, a), (1, b), (4, a), (5, b)]);
        check("{\n  \"a\": 1.25\n}\n{\n\"b\": {\n}}", &[(1, "{\n  \"a\": 1.25\n}"), (4, "{\n\"b\": {\n}}")]);
    }

    #[test]
    fn a_line_that_ends_in_a_brace_may_be_several_records_or_part_of_one() {
        let (a, unbalanced, spread) = (r#"{"a":{},"b":1}"#, r#"{"a":1]"#, "{\"a\":{}\n,\"b\":{}\n}");
        check(&format!("{a}{a}\n{a}, {a}\r\n{a}"), &[(1, a), (1, a), (2, a), (2, a), (3, a)]);
        check(&format!("{unbalanced}{a}\n{a}"), &[(1, unbalanced), (1, a), (2, a)]);
        check(&format!("{spread}\n{a}"), &[(1, spread), (4, a)]);
    }

    #[test]
    fn broken_text_spares_its_neighbours() {
        for broken in [
            r#"{"a":"x"#,
            r#"{"a":"#,
            r#"{"a":["#,
            r#"{"a":{"b":1}"#,
            "{",
            r#"{"a":1},"b":{"c":2}}"#,
            "42",
            "[1,2]",
            "[INFO] {}",
            "}",
        ] {
            check(
                &format!("{{}}\n{broken}\r\n{{ }}\n{{}}"),
                &[(1, "{}"), (2, broken), (3, "{ }"), (4, "{}")],
            );
        }
        check("[1, {}, \"x\", null, {}]", &[(1, "1"), (1, "{}"), (1, "\"x\""), (1, "null"), (1, "{}")]);
        check("[\n [1],\n {}]", &[(2, "[1]"), (3, "{}")]);
        check("[{}, NaN , {}]", &[(1, "{}"), (1, "NaN"), (1, "{}")]);
        let pretty = "{\n    \"a\": oops,\n    \"b\": [\n      {}\n    ]\n  },";
        check(&format!("[\n  {pretty}\n  {{}}\n]"), &[(2, pretty), (8, "{}")]);
        check(
            "[{\n  \"a\": oops\n}, {\n  \"a\": 1\n}]",
            &[(1, "{\n  \"a\": oops\n}"), (3, "{\n  \"a\": 1\n}")],
        );
    }

    #[test]
    fn a_long_run_of_cut_off_lines_is_told_apart_early() {
        let text = "{\"a\":\n".repeat(3000);
        let window = Window { text: text.as_bytes(), is_complete: false, max_record: usize::MAX };
        assert_eq!(window.next(0, &mut Framing::default()).unwrap().span, 0..5);
    }

    #[test]
    fn an_endless_record_comes_in_fragments_that_lose_nothing() {
        let large = format!("{{\"a\":[{}{{}}]}}", "{},".repeat(100));
        let text = format!("{large}\n{{}}\n");
        let found = frames(&text, 10, 50);
        let (last, fragments) = found.split_last().unwrap();
        assert_eq!(fragments.iter().map(|(_, text)| *text).collect::<String>(), large);
        assert!(fragments.len() > 5);
        assert_eq!(*last, (2, "{}"));
    }
}
