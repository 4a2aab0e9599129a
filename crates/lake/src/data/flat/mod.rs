//! Encodes the commonest columns: numbers, times, flags and text that lie in no list.
//!
//! Parquet's own writer takes each value through levels, statistics and an encoder in turn, and sets up zstd
//! for each column. This one takes a page at a time. The library still writes all headers and the footer.

mod bits;
mod pages;
#[cfg(test)]
mod tests;
mod values;

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, Float64Type, Int64Type, TimeUnit, TimestampMicrosecondType};
use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;
use parquet::basic::Encoding;
use parquet::column::writer::ColumnCloseResult;
use parquet::schema::types::ColumnDescPtr;

use self::pages::Pages;
use self::values::Value;
use super::encodings::{Scheme, scheme_for};

const PAGE_ROWS: usize = 20_000;
pub const PAGE_BYTES: usize = 1 << 20;
const MOST_ENTRIES: usize = 1 << 17;

/// None for a leaf of another kind. `field` describes it, and `column` is what Parquet makes of that.
pub fn encode(
    field: &Field,
    leaf: &ArrayRef,
    column: &ColumnDescPtr,
) -> Option<Result<(Bytes, ColumnCloseResult)>> {
    let (mut field, mut array, mut levels) = (field, leaf, Vec::<Option<NullBuffer>>::new());
    loop {
        if field.is_nullable() {
            let above = levels.last().and_then(Option::as_ref);
            levels.push(NullBuffer::union(above, array.nulls()).filter(|nulls| nulls.null_count() > 0));
        }
        let DataType::Struct(members) = field.data_type() else { break };
        (field, array) = (&members[0], array.as_struct().column(0));
    }
    let chunk = Chunk { column, array, levels };
    Some(match array.data_type() {
        DataType::Int64 => chunk.encode(&chunk.present(array.as_primitive::<Int64Type>().values())),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            chunk.encode(&chunk.present(array.as_primitive::<TimestampMicrosecondType>().values()))
        }
        DataType::Float64 => {
            let values = chunk.present(array.as_primitive::<Float64Type>().values());
            // Only another engine's files have any.
            if values.iter().any(|value| value.is_nan()) {
                return None;
            }
            chunk.encode(&values)
        }
        DataType::Boolean => {
            let flags = array.as_boolean();
            chunk.encode(&chunk.gather(|slot| flags.value(slot)))
        }
        DataType::Utf8 => {
            let texts = array.as_string::<i32>();
            chunk.encode(&chunk.gather(|slot| texts.value(slot)))
        }
        _ => return None,
    })
}

struct Chunk<'a> {
    column: &'a ColumnDescPtr,
    array: &'a ArrayRef,
    /// For each field on the way down that may be null, the slots that reach it, unless all do.
    levels: Vec<Option<NullBuffer>>,
}

struct Dictionary<T> {
    entries: Vec<T>,
    codes: Vec<u32>,
    page: Vec<u8>,
}

impl<T: Value> Dictionary<T> {
    /// None if it would not fit a page.
    fn of(values: &[T]) -> Option<Self> {
        let (mut known, mut entries, mut page) = (HashMap::default(), Vec::new(), Vec::new());
        let mut codes = Vec::with_capacity(values.len());
        for values in values.chunks(1024) {
            let before = entries.len();
            codes.extend(values.iter().map(|&value| {
                // Unlike `entry`, this is inlined.
                known.get(&value.key()).copied().unwrap_or_else(|| {
                    known.insert(value.key(), entries.len() as u32);
                    entries.push(value);
                    entries.len() as u32 - 1
                })
            }));
            T::write_plain(&entries[before..], &mut page);
            if page.len() > PAGE_BYTES || entries.len() > MOST_ENTRIES {
                return None;
            }
        }
        Some(Self { entries, codes, page })
    }

    /// Returns the bounds of the values.
    fn write(&self, values: Range<usize>, out: &mut Vec<u8>) -> Option<(T, T)> {
        let (codes, width) = (&self.codes[values], bits::width_of(self.entries.len() as u64 - 1).max(1));
        out.push(width as u8);
        bits::hybrid(codes, width, out);
        let mut is_used = vec![false; self.entries.len()];
        codes.iter().for_each(|code| is_used[*code as usize] = true);
        T::bounds(self.entries.iter().zip(is_used).filter_map(|(entry, is_used)| is_used.then_some(*entry)))
    }
}

impl Chunk<'_> {
    fn nulls(&self) -> Option<&NullBuffer> {
        self.levels.last()?.as_ref()
    }

    fn gather<T>(&self, value: impl Fn(usize) -> T) -> Vec<T> {
        match self.nulls() {
            Some(nulls) => nulls.valid_indices().map(value).collect(),
            None => (0..self.array.len()).map(value).collect(),
        }
    }

    fn present<'v, T: Copy>(&self, slots: &'v [T]) -> Cow<'v, [T]> {
        if self.nulls().is_some() { self.gather(|slot| slots[slot]).into() } else { slots.into() }
    }

    fn offsets(&self) -> Option<&[i32]> {
        self.array.as_string_opt::<i32>().map(|texts| texts.value_offsets())
    }

    fn page_from(&self, start: usize) -> Range<usize> {
        let end = self.array.len().min(start + PAGE_ROWS);
        let fitting = |offsets: &[i32]| {
            offsets[start..end].partition_point(|offset| ((offset - offsets[start]) as usize) < PAGE_BYTES)
        };
        start..self.offsets().map_or(end, |offsets| start + fitting(offsets))
    }

    /// Writes how far down each slot has a value, and returns how many have one at the bottom.
    fn write_levels(&self, slots: &Range<usize>, out: &mut Vec<u8>) -> usize {
        let reached = self.levels.iter().flatten().map(|nulls| nulls.slice(slots.start, slots.len()));
        let partly = reached.filter(|nulls| nulls.null_count() > 0).collect_vec();
        let (least, width) =
            ((self.levels.len() - partly.len()) as u32, bits::width_of(self.levels.len() as u64));
        if width > 0 {
            let start = out.len();
            out.extend([0; 4]);
            if partly.iter().all(|nulls| nulls.null_count() == slots.len()) {
                bits::repeat(least, slots.len(), width, out);
            } else {
                let mut levels = vec![least; slots.len()];
                partly.iter().flat_map(NullBuffer::valid_indices).for_each(|slot| levels[slot] += 1);
                bits::hybrid(&levels, width, out);
            }
            let length = (out.len() - start - 4) as u32;
            out[start..start + 4].copy_from_slice(&length.to_le_bytes());
        }
        slots.len() - partly.last().map_or(0, NullBuffer::null_count)
    }

    fn encode<T: Value>(&self, values: &[T]) -> Result<(Bytes, ColumnCloseResult)> {
        let scheme = if values.is_empty() { Scheme::Plain } else { scheme_for(self.array) };
        let dictionary = (scheme == Scheme::Dictionary).then(|| Dictionary::of(values)).flatten();
        let encoding = match (&dictionary, scheme) {
            (Some(_), _) => Encoding::RLE_DICTIONARY,
            (None, Scheme::Plain) => Encoding::PLAIN,
            (None, _) => T::COMPACT,
        };
        let mut pages = Pages::new(self.column.clone(), encoding);
        if let Some(Dictionary { entries, page, .. }) = &dictionary {
            pages.add_dictionary(page, entries.len())?;
        }
        let (mut slots, mut taken, mut raw, mut extremes) = (0..0, 0..0, Vec::new(), Vec::new());
        while slots.end < self.array.len() {
            slots = self.page_from(slots.end);
            raw.clear();
            taken = taken.end..taken.end + self.write_levels(&slots, &mut raw);
            let bounds = if let Some(dictionary) = &dictionary {
                dictionary.write(taken.clone(), &mut raw)
            } else {
                let write = if encoding == Encoding::PLAIN { T::write_plain } else { T::write_compact };
                write(&values[taken.clone()], &mut raw);
                T::bounds(values[taken.clone()].iter().copied())
            };
            pages.add(&raw, slots.len(), &T::statistics(bounds, (slots.len() - taken.len()) as u64))?;
            extremes.extend(bounds.into_iter().flat_map(<[T; 2]>::from));
        }
        let statistics =
            T::statistics(T::bounds(extremes.into_iter()), (self.array.len() - values.len()) as u64);
        pages.finish(
            statistics,
            self.offsets().map(|offsets| (offsets[offsets.len() - 1] - offsets[0]).into()),
        )
    }
}
