//! How each type of value is spelled in a page, and in statistics.

use std::hash::Hash;

use itertools::Itertools;
use parquet::basic::Encoding;
use parquet::data_type::ByteArray;
use parquet::file::statistics::{Statistics, ValueStatistics};

use super::bits;

const BOUND_BYTES: usize = 64;

pub trait Value: Copy + PartialOrd {
    /// For values that do not recur.
    const COMPACT: Encoding = Encoding::PLAIN;

    type Key: Hash + Eq;

    fn key(self) -> Self::Key;

    fn write_plain(values: &[Self], out: &mut Vec<u8>);

    fn write_compact(values: &[Self], out: &mut Vec<u8>) {
        Self::write_plain(values, out);
    }

    fn statistics(bounds: Option<(Self, Self)>, nulls: u64) -> Statistics;

    #[inline(always)]
    fn is_less(self, other: Self) -> bool {
        self < other
    }

    /// The least and the greatest.
    #[inline]
    fn bounds(mut values: impl Iterator<Item = Self>) -> Option<(Self, Self)> {
        let first = values.next()?;
        Some(values.fold((first, first), |(least, greatest), value| {
            (
                if value.is_less(least) { value } else { least },
                if greatest.is_less(value) { value } else { greatest },
            )
        }))
    }
}

fn exact<T>(bounds: Option<(T, T)>, nulls: u64) -> ValueStatistics<T> {
    let (least, greatest) = bounds.unzip();
    ValueStatistics::new(least, greatest, None, Some(nulls), false)
}

impl Value for bool {
    type Key = Self;

    fn key(self) -> Self {
        self
    }

    fn write_plain(values: &[Self], out: &mut Vec<u8>) {
        out.extend(values.chunks(8).map(|bits| bits.iter().rfold(0, |byte, bit| byte << 1 | u8::from(*bit))));
    }

    fn statistics(bounds: Option<(Self, Self)>, nulls: u64) -> Statistics {
        exact(bounds, nulls).into()
    }
}

impl Value for i64 {
    const COMPACT: Encoding = Encoding::DELTA_BINARY_PACKED;

    type Key = Self;

    fn key(self) -> Self {
        self
    }

    fn write_plain(values: &[Self], out: &mut Vec<u8>) {
        out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }

    fn write_compact(values: &[Self], out: &mut Vec<u8>) {
        bits::deltas(values, out);
    }

    fn statistics(bounds: Option<(Self, Self)>, nulls: u64) -> Statistics {
        exact(bounds, nulls).with_backwards_compatible_min_max(true).into()
    }
}

/// Never a NaN.
impl Value for f64 {
    type Key = u64;

    fn key(self) -> u64 {
        self.to_bits()
    }

    fn write_plain(values: &[Self], out: &mut Vec<u8>) {
        out.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }

    fn statistics(bounds: Option<(Self, Self)>, nulls: u64) -> Statistics {
        // A bound of zero must take in both zeros.
        let signed = |bound: f64, zero| if bound == 0.0 { zero } else { bound };
        let bounds = bounds.map(|(least, greatest)| (signed(least, -0.0), signed(greatest, 0.0)));
        exact(bounds, nulls).with_backwards_compatible_min_max(true).into()
    }
}

fn start_of(text: &str) -> &str {
    &text[..text.floor_char_boundary(BOUND_BYTES)]
}

/// Short text that sorts no earlier.
fn rounded_up(text: &str) -> String {
    let mut bound = start_of(text).to_owned();
    while let Some(last) = bound.pop().filter(|_| text.len() > BOUND_BYTES) {
        if let Some(next) = (last..=char::MAX).nth(1) {
            bound.push(next);
            return bound;
        }
    }
    text.to_owned()
}

/// Short text is told apart by two words, without a call.
#[derive(Hash, PartialEq, Eq)]
pub enum TextKey<'a> {
    Short { ends: u128, length: usize },
    Long(&'a str),
}

impl<'a> Value for &'a str {
    const COMPACT: Encoding = Encoding::DELTA_LENGTH_BYTE_ARRAY;

    type Key = TextKey<'a>;

    #[inline(always)]
    fn key(self) -> TextKey<'a> {
        /// The first `N` bytes and the last, which may overlap.
        fn ends<const N: usize>(bytes: &[u8]) -> Option<u128> {
            let word =
                |end: &[u8; N]| u64::from_le_bytes(std::array::from_fn(|at| *end.get(at).unwrap_or(&0)));
            Some(u128::from(word(bytes.first_chunk()?)) << 64 | u128::from(word(bytes.last_chunk()?)))
        }
        let (bytes, length) = (self.as_bytes(), self.len());
        if length > 16 {
            return TextKey::Long(self);
        }
        let ends = ends::<8>(bytes).or_else(|| ends::<4>(bytes)).or_else(|| ends::<2>(bytes));
        TextKey::Short {
            ends: ends.unwrap_or_else(|| bytes.first().map_or(0, |byte| (*byte).into())),
            length,
        }
    }

    fn write_plain(values: &[Self], out: &mut Vec<u8>) {
        for value in values {
            out.extend((value.len() as u32).to_le_bytes());
            out.extend_from_slice(value.as_bytes());
        }
    }

    fn write_compact(values: &[Self], out: &mut Vec<u8>) {
        bits::deltas(&values.iter().map(|value| value.len() as i64).collect_vec(), out);
        values.iter().for_each(|value| out.extend_from_slice(value.as_bytes()));
    }

    fn statistics(bounds: Option<(Self, Self)>, nulls: u64) -> Statistics {
        let is_exact =
            bounds.map(|(least, greatest)| (least.len() <= BOUND_BYTES, greatest.len() <= BOUND_BYTES));
        let short =
            |(least, greatest)| (ByteArray::from(start_of(least)), rounded_up(greatest).into_bytes().into());
        let (least_is_exact, greatest_is_exact) = is_exact.unwrap_or_default();
        exact(bounds.map(short), nulls)
            .with_min_is_exact(least_is_exact)
            .with_max_is_exact(greatest_is_exact)
            .into()
    }

    /// The first eight bytes nearly always decide, without a call.
    #[inline(always)]
    fn is_less(self, other: Self) -> bool {
        match (self.as_bytes().first_chunk(), other.as_bytes().first_chunk()) {
            (Some(own), Some(theirs)) if own != theirs => {
                u64::from_be_bytes(*own) < u64::from_be_bytes(*theirs)
            }
            _ => self < other,
        }
    }
}
