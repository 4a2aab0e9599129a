//! A cursor over the JSON text of one record.
//!
//! General parsers hide two things that decoding needs: a value's exact text, so that nothing is
//! rounded on its way to `_rescued`, and the chance to step over an expected key in one comparison.

use std::borrow::Cow;

use wide::u8x16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Syntax,
    TooDeep,
    TooManyCells,
}

pub type Parsed<T> = Result<T, Flaw>;

/// What lies between a string's quotes.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub raw: &'a [u8],
    pub has_escapes: bool,
}

#[derive(Clone, Copy)]
pub struct Number<'a> {
    pub raw: &'a [u8],
    /// The digits without the point, unless there are too many or an exponent.
    digits: Option<u64>,
    decimals: usize,
    pub is_integer: bool,
}

/// Text that is expected, with its start laid out for one comparison.
pub struct Token {
    start: [u8; 16],
    /// A bit for each byte of `start` that counts.
    mask: u32,
    text: Box<[u8]>,
}

impl Token {
    pub fn new(text: &str) -> Self {
        let start = std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0));
        Self { start, mask: (1 << text.len().min(16)) - 1, text: text.as_bytes().into() }
    }
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    #[inline(always)]
    fn byte(&self) -> u8 {
        self.bytes.get(self.at).copied().unwrap_or(0)
    }

    /// Moves to the next token and returns its first byte, or 0 at the end.
    #[inline(always)]
    pub fn peek(&mut self) -> u8 {
        loop {
            let byte = self.byte();
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return byte;
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    pub fn since(&self, start: usize) -> &'a [u8] {
        &self.bytes[start..self.at]
    }

    #[inline(always)]
    pub fn rest(&self) -> &'a [u8] {
        &self.bytes[self.at..]
    }

    pub fn expect_end(&mut self) -> Parsed<()> {
        self.peek();
        if self.at == self.bytes.len() { Ok(()) } else { Err(Flaw::Syntax) }
    }

    #[inline(always)]
    pub fn literal(&mut self, word: &[u8]) -> Parsed<()> {
        if !self.rest().starts_with(word) {
            return Err(Flaw::Syntax);
        }
        self.at += word.len();
        Ok(())
    }

    /// Steps over `token` if it comes next.
    #[inline(always)]
    pub fn take(&mut self, token: &Token) -> bool {
        let (rest, length) = (self.rest(), token.text.len());
        let is_next = match rest.first_chunk() {
            Some(start) => {
                let equal = u8x16::from_array(*start).simd_eq(u8x16::from_array(token.start)).to_bitmask();
                equal & token.mask == token.mask && (length <= 16 || rest.starts_with(&token.text))
            }
            None => rest.starts_with(&token.text),
        };
        self.at += if is_next { length } else { 0 };
        is_next
    }

    /// Steps over an opening bracket, and says whether a first item follows.
    #[inline(always)]
    pub fn open(&mut self, closer: u8) -> bool {
        self.at += 1;
        let is_empty = self.peek() == closer;
        self.at += usize::from(is_empty);
        !is_empty
    }

    /// Steps over a comma or the closing bracket, and says whether another item follows.
    #[inline(always)]
    pub fn more(&mut self, closer: u8) -> Parsed<bool> {
        let byte = self.peek();
        self.at += 1;
        if byte == b',' || byte == closer { Ok(byte == b',') } else { Err(Flaw::Syntax) }
    }

    /// Reads a key and its colon.
    #[inline(always)]
    pub fn key(&mut self) -> Parsed<Text<'a>> {
        if self.peek() != b'"' {
            return Err(Flaw::Syntax);
        }
        let key = self.string()?;
        if self.peek() != b':' {
            return Err(Flaw::Syntax);
        }
        self.at += 1;
        Ok(key)
    }

    /// Reads the string whose opening quote is under the cursor.
    #[inline(always)]
    pub fn string(&mut self) -> Parsed<Text<'a>> {
        let start = self.at + 1;
        let (mut at, mut has_escapes) = (start, false);
        loop {
            at = next_special(self.bytes, at);
            match self.bytes[at..] {
                [b'"', ..] => break,
                [b'\\', letter, ..] if ESCAPES[usize::from(letter)] > 0 => at += 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => at += 6,
                _ => return Err(Flaw::Syntax),
            }
            has_escapes = true;
        }
        self.at = at + 1;
        Ok(Text { raw: &self.bytes[start..at], has_escapes })
    }

    /// As [`Self::string`] and then [`Text::append_to`], but nearly always in one pass.
    #[inline(always)]
    pub fn copy_string(&mut self, out: &mut Vec<u8>) -> Parsed<Option<()>> {
        let (length, mut at) = (out.len(), self.at + 1);
        while let Some(block) = self.bytes[at..].first_chunk::<16>() {
            let plain = (specials(block) | 1 << 16).trailing_zeros() as usize;
            out.extend_from_slice(block);
            out.truncate(out.len() - 16 + plain);
            at += plain;
            match self.bytes[at..] {
                _ if plain == 16 => {}
                [b'"', ..] => {
                    self.at = at + 1;
                    return Ok(Some(()));
                }
                [b'\\', letter, ..] if ESCAPES[usize::from(letter)] > 0 => {
                    out.push(ESCAPES[usize::from(letter)]);
                    at += 2;
                }
                _ => break,
            }
        }
        self.at = at - 1;
        let rest = self.string().map(|rest| rest.append_to(out));
        if rest != Ok(Some(())) {
            out.truncate(length);
        }
        rest
    }

    #[inline(always)]
    fn digits(&mut self, sum: &mut u64) -> Parsed<usize> {
        let start = self.at;
        let mut at = start;
        // Up to seven at once, since no processor can guess how many there are.
        if let Some(word) = self.bytes.get(at..).and_then(<[u8]>::first_chunk) {
            let values = u64::from_le_bytes(*word) ^ 0x3030_3030_3030_3030;
            let others = (values.wrapping_add(0x7676_7676_7676_7676) | values) & 0x8080_8080_8080_8080;
            if let count @ 1..8 = others.trailing_zeros() as usize / 8 {
                *sum = sum
                    .wrapping_mul(POWERS_OF_TEN[count])
                    .wrapping_add(eight_digits(values << (64 - 8 * count)));
                self.at += count;
                return Ok(count);
            }
        }
        while let Some(byte @ b'0'..=b'9') = self.bytes.get(at) {
            *sum = sum.wrapping_mul(10).wrapping_add(u64::from(byte - b'0'));
            at += 1;
        }
        self.at = at;
        if at > start { Ok(at - start) } else { Err(Flaw::Syntax) }
    }

    #[inline(always)]
    pub fn number(&mut self) -> Parsed<Number<'a>> {
        let start = self.at;
        self.at += usize::from(self.byte() == b'-');
        let (first, mut sum, mut decimals) = (self.byte(), 0, 0);
        let whole = self.digits(&mut sum)?;
        if first == b'0' && whole > 1 {
            return Err(Flaw::Syntax);
        }
        if self.byte() == b'.' {
            self.at += 1;
            decimals = self.digits(&mut sum)?;
        }
        let has_exponent = self.byte() | 0x20 == b'e';
        if has_exponent {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), b'+' | b'-'));
            self.digits(&mut 0)?;
        }
        let digits = (whole + decimals <= 19 && !has_exponent).then_some(sum);
        Ok(Number { raw: self.since(start), digits, decimals, is_integer: decimals == 0 && !has_exponent })
    }

    /// Checks and steps over any value that opens at most `depth` levels, and returns its text.
    #[inline(always)]
    pub fn skip(&mut self, depth: usize) -> Parsed<&'a [u8]> {
        let first = self.peek();
        let start = self.at;
        if first == b'"' {
            self.string()?;
        } else {
            self.at = self.past_other_value(first, depth)?;
        }
        Ok(self.since(start))
    }

    /// It takes a copy, so that the caller's cursor can stay in registers.
    fn past_other_value(mut self, first: u8, depth: usize) -> Parsed<usize> {
        match first {
            b't' => self.literal(b"true")?,
            b'f' => self.literal(b"false")?,
            b'n' => self.literal(b"null")?,
            b'{' | b'[' => {
                let depth = depth.checked_sub(1).ok_or(Flaw::TooDeep)?;
                let closer = first + 2;
                let mut more = self.open(closer);
                while more {
                    if first == b'{' {
                        self.key()?;
                    }
                    self.skip(depth)?;
                    more = self.more(closer)?;
                }
            }
            _ => drop(self.number()?),
        }
        Ok(self.at)
    }
}

/// What a backslash and each letter stand for, or zero.
static ESCAPES: [u8; 256] = {
    let (mut table, letters, bytes, mut next) = ([0; 256], b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t", 0);
    while next < letters.len() {
        table[letters[next] as usize] = bytes[next];
        next += 1;
    }
    table
};

/// A bit for each quote, backslash or control character.
#[inline(always)]
fn specials(block: &[u8; 16]) -> u32 {
    let block = u8x16::from_array(*block);
    let is_control = block.min(u8x16::splat(0x1f)).simd_eq(block);
    (block.simd_eq(u8x16::splat(b'"')) | block.simd_eq(u8x16::splat(b'\\')) | is_control).to_bitmask()
}

/// The number whose digits are these bytes, the first lowest. Neighbours join in three steps.
#[inline(always)]
fn eight_digits(digits: u64) -> u64 {
    let pairs = (digits.wrapping_mul(10) + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100) + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    (fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff
}

/// The first quote, backslash or control character from `at` on, or the end.
#[inline(always)]
fn next_special(bytes: &[u8], mut at: usize) -> usize {
    while let Some(block) = bytes[at..].first_chunk::<16>() {
        let found = specials(block);
        if found != 0 {
            return at + found.trailing_zeros() as usize;
        }
        at += 16;
    }
    let left = bytes.len() - at;
    at + match bytes.last_chunk() {
        Some(block) => ((specials(block) | 1 << 16) >> (16 - left)).trailing_zeros() as usize,
        None => bytes[at..].iter().take_while(|&&byte| byte != b'"' && byte != b'\\' && byte > 0x1f).count(),
    }
}

/// The keys and value texts of the object that `json` starts with, up to its first flaw.
pub fn members(json: &[u8]) -> impl Iterator<Item = (Cow<'_, str>, &[u8])> {
    items(json, b'}', |cursor| Some((cursor.key().ok()?.to_str()?, cursor.skip(usize::MAX).ok()?)))
}

/// The value texts of the array that `json` starts with, up to its first flaw.
pub fn elements(json: &[u8]) -> impl Iterator<Item = &[u8]> {
    items(json, b']', |cursor| cursor.skip(usize::MAX).ok())
}

fn items<'a, T>(
    json: &'a [u8],
    closer: u8,
    item: impl Fn(&mut Cursor<'a>) -> Option<T>,
) -> impl Iterator<Item = T> {
    let mut cursor = Cursor::new(json);
    let mut more = cursor.open(closer);
    std::iter::from_fn(move || {
        let next = if more { item(&mut cursor) } else { None };
        more = next.is_some() && cursor.more(closer) == Ok(true);
        next
    })
}

impl<'a> Text<'a> {
    /// Appends the text with its escapes undone. Fails on half of a surrogate pair.
    #[inline(always)]
    pub fn append_to(self, out: &mut Vec<u8>) -> Option<()> {
        if self.has_escapes {
            let length = out.len();
            return unescape(self.raw, out).or_else(|| {
                out.truncate(length);
                None
            });
        }
        out.extend_from_slice(self.raw);
        Some(())
    }

    #[inline(always)]
    pub fn to_bytes(self) -> Option<Cow<'a, [u8]>> {
        if !self.has_escapes {
            return Some(self.raw.into());
        }
        let mut out = Vec::new();
        unescape(self.raw, &mut out).map(|()| out.into())
    }

    pub fn to_str(self) -> Option<Cow<'a, str>> {
        Some(match self.to_bytes()? {
            Cow::Borrowed(bytes) => str::from_utf8(bytes).ok()?.into(),
            Cow::Owned(bytes) => String::from_utf8(bytes).ok()?.into(),
        })
    }
}

fn unescape(mut raw: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let unit = |escape: &[u8]| {
        let digits = escape.strip_prefix(b"\\u")?.get(..4)?;
        digits.iter().try_fold(0, |sum, &digit| Some(sum << 4 | char::from(digit).to_digit(16)? as u16))
    };
    while let Some(backslash) = memchr::memchr(b'\\', raw) {
        out.extend_from_slice(&raw[..backslash]);
        raw = &raw[backslash..];
        let (character, length) = match raw[1] {
            b'u' => {
                let character =
                    char::decode_utf16([raw, &raw[6..]].into_iter().map_while(unit)).next()?.ok()?;
                (character, 6 * character.len_utf16())
            }
            letter => (char::from(ESCAPES[usize::from(letter)]), 2),
        };
        out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        raw = &raw[length..];
    }
    out.extend_from_slice(raw);
    Some(())
}

/// The text of a string, number or boolean; the JSON of an object or array; nothing for null.
#[inline(always)]
pub fn text_of(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    match value {
        [b'"', raw @ .., b'"'] => {
            Text { raw, has_escapes: next_special(value, 1) <= raw.len() }.to_bytes().or(Some(raw.into()))
        }
        b"null" => None,
        _ => Some(value.into()),
    }
}

#[inline]
pub fn is_exact_as_double(integer: i64) -> bool {
    integer.unsigned_abs() <= 1 << 53 || integer as f64 as i128 == i128::from(integer)
}

const POWERS_OF_TEN: [u64; 19] = {
    let (mut powers, mut exponent) = ([1; 19], 1);
    while exponent < 19 {
        powers[exponent] = 10 * powers[exponent - 1];
        exponent += 1;
    }
    powers
};

impl Number<'_> {
    #[inline(always)]
    pub fn to_long(self) -> Option<i64> {
        let digits = self.digits.filter(|_| self.is_integer)?;
        if self.raw[0] == b'-' { 0i64.checked_sub_unsigned(digits) } else { digits.try_into().ok() }
    }

    /// The nearest double, unless the number is out of range or an integer that would be rounded.
    #[inline(always)]
    pub fn to_double(self) -> Option<f64> {
        match self.digits {
            // Both operands are exact, so the quotient is correctly rounded.
            Some(digits) if digits <= 1 << 53 => {
                let size = digits as i64 as f64 / POWERS_OF_TEN[self.decimals] as i64 as f64;
                Some(if self.raw[0] == b'-' { -size } else { size })
            }
            _ if self.is_integer => {
                self.to_long().filter(|&long| is_exact_as_double(long)).map(|long| long as f64)
            }
            _ => fast_float2::parse(self.raw)
                .ok()
                .filter(|&double: &f64| double.is_finite() && !self.underflows(double)),
        }
    }

    fn underflows(self, double: f64) -> bool {
        double == 0.0
            && self
                .raw
                .iter()
                .take_while(|&&byte| byte | 0x20 != b'e')
                .any(|byte| matches!(byte, b'1'..=b'9'))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn agrees_with_serde_json_on_what_is_valid() {
        let sample = r#"{"a":[1,-0.5e+3,true,null,{}],"long key with \"quotes\"":"\u00e9\n\\ 0123456789abcdef", "c" : false}"#;
        let alphabet = b"{}[]\",:\\ \n\x01-+.eE019tfnu";
        let mut random = StdRng::seed_from_u64(1);
        let mut valid = 0;
        for _ in 0..50_000 {
            let mut text = sample.as_bytes().to_vec();
            for _ in 0..random.random_range(1..3) {
                let at = random.random_range(0..text.len());
                let replacement = alphabet.choose(&mut random).copied().filter(|_| random.random());
                text.splice(at..at + random.random_range(0..2), replacement);
            }
            let mut cursor = Cursor::new(&text);
            let ours = cursor.skip(64).and_then(|_| cursor.expect_end()).is_ok();
            let theirs = serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_ok();
            assert_eq!(ours, theirs, "{}", String::from_utf8_lossy(&text));
            valid += usize::from(ours);
        }
        assert!((5_000..45_000).contains(&valid));
    }

    #[test]
    fn doubles_match_the_standard_library() {
        let mut random = StdRng::seed_from_u64(2);
        for _ in 0..50_000 {
            let (whole, decimals) =
                (random.random::<i64>() >> random.random_range(0..64), random.random_range(1..20));
            let text = format!("{whole}.{}", &format!("{:020}", random.random::<u64>())[20 - decimals..]);
            assert_eq!(
                Cursor::new(text.as_bytes()).number().unwrap().to_double(),
                text.parse().ok(),
                "{text}"
            );
        }
    }

    #[test]
    fn numbers_that_would_change_do_not_convert() {
        let number = |text: &'static str| Cursor::new(text.as_bytes()).number().unwrap();
        assert_eq!(number("-9223372036854775808").to_long(), Some(i64::MIN));
        for text in ["9223372036854775808", "18446744073709551617", "1.0", "1e2"] {
            assert_eq!(number(text).to_long(), None, "{text}");
        }
        for text in ["9007199254740993", "9223372036854775807", "1e999", "1e-999"] {
            assert_eq!(number(text).to_double(), None, "{text}");
        }
    }

    #[test]
    fn escapes_are_undone() {
        let text = |json: &'static str| Cursor::new(json.as_bytes()).string().unwrap().to_str();
        assert_eq!(text(r#""\"\\\/\b\f\n\r\t\u00e9\ud83d\ude00!""#).unwrap(), "\"\\/\u{8}\u{c}\n\r\té😀!");
        assert_eq!(text(r#""\ud83d!""#), None);
    }
}
