//! A growing column of any kind: filled by decoding, stored in slices, and read back into Arrow.
//!
//! Only values are held, with the gaps between them; slots past the end are null too. So a row costs
//! as much as the keys it has, however wide the table.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use freshet_model::schema::Kind;
use itertools::Itertools;

pub struct Column {
    /// The start and end of each run of null slots, in order.
    pub gaps: Vec<[u32; 2]>,
    pub null_count: usize,
    pub len: usize,
    pub values: Values,
}

/// A plain tag is quicker to tell than one that is folded into a capacity.
#[repr(u8)]
pub enum Values {
    Boolean(Vec<u8>),
    Long(Vec<i64>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    Bytes {
        offsets: Vec<i32>,
        bytes: Vec<u8>,
    },
    /// Members have a slot for each slot of the struct.
    Struct(Vec<Column>),
    List {
        offsets: Vec<i32>,
        elements: Box<Column>,
    },
}

/// The first byte of a stored column.
mod tag {
    pub const ALL_NULL: u8 = 0;
    pub const BOOLEAN: u8 = 1;
    pub const LONG: u8 = 2;
    pub const DOUBLE: u8 = 3;
    pub const BYTES: u8 = 4;
    pub const STRUCT: u8 = 5;
    pub const LIST: u8 = 6;
    pub const DECIMAL: u8 = 7;
}

fn first_offset(capacity: usize) -> Vec<i32> {
    let mut offsets = Vec::with_capacity(capacity + 1);
    offsets.push(0);
    offsets
}

pub fn last_offset(offsets: &[i32]) -> usize {
    offsets[offsets.len() - 1] as usize
}

impl Column {
    pub fn new(kind: &Kind, capacity: usize) -> Self {
        Self::of(match kind {
            Kind::Boolean => Values::Boolean(Vec::with_capacity(capacity)),
            Kind::Decimal { .. } => Values::Decimal(Vec::with_capacity(capacity)),
            Kind::Long { .. } | Kind::EventTime | Kind::Timestamp | Kind::Date => {
                Values::Long(Vec::with_capacity(capacity))
            }
            Kind::Double => Values::Double(Vec::with_capacity(capacity)),
            Kind::String | Kind::Binary | Kind::Json => {
                Values::Bytes { offsets: first_offset(capacity), bytes: Vec::with_capacity(capacity * 16) }
            }
            Kind::Struct(fields) => {
                Values::Struct(fields.iter().map(|field| Self::new(&field.kind, capacity)).collect())
            }
            Kind::List(element) | Kind::Map(element) => Values::List {
                offsets: first_offset(capacity),
                elements: Box::new(Self::new(&element.kind, capacity)),
            },
        })
    }

    pub fn of(values: Values) -> Self {
        Self { gaps: Vec::new(), null_count: 0, len: 0, values }
    }

    pub fn children(&mut self) -> &mut [Column] {
        match &mut self.values {
            Values::Struct(children) => children,
            _ => &mut [],
        }
    }

    /// Whether the entries of a map, from slot `start` on, all have different keys.
    pub fn has_unique_keys(&mut self, start: usize) -> bool {
        let [Self { values: Values::Bytes { offsets, bytes }, .. }, _] = self.children() else {
            unreachable!("not entries")
        };
        let mut keys = offsets[start..].windows(2).map(|ends| &bytes[ends[0] as usize..ends[1] as usize]);
        if keys.len() > 16 { keys.all_unique() } else { keys.tuple_combinations().all(|(a, b)| a != b) }
    }

    /// Whether the last slot is `slot`, and has a value.
    pub fn ends_with_value_at(&self, slot: usize) -> bool {
        self.len == slot + 1 && self.gaps.last().is_none_or(|[_, end]| *end as usize <= slot)
    }

    /// Fills with nulls up to `len` slots.
    #[inline(always)]
    pub fn pad(&mut self, len: usize) {
        if self.len < len {
            match self.gaps.last_mut() {
                Some([_, end]) if *end as usize == self.len => *end = len as u32,
                _ => self.gaps.push([self.len as u32, len as u32]),
            }
            self.null_count += len - self.len;
            self.len = len;
        }
    }

    /// Sets the last slot, or one after it.
    #[inline]
    pub fn set_long(&mut self, slot: usize, value: i64) {
        self.pad(slot);
        let Values::Long(values) = &mut self.values else { unreachable!("not a column of longs") };
        values.truncate(slot - self.null_count);
        values.push(value);
        self.len = slot + 1;
    }

    pub fn push_bytes(&mut self, slot: usize, value: &[u8]) {
        self.pad(slot);
        let Values::Bytes { offsets, bytes } = &mut self.values else {
            unreachable!("not a column of bytes")
        };
        bytes.extend_from_slice(value);
        offsets.push(bytes.len() as i32);
        self.len += 1;
    }

    /// Forgets every slot from `len` on, half-written ones too.
    pub fn truncate(&mut self, len: usize) {
        while let Some([start, end]) = self.gaps.pop_if(|[_, end]| *end as usize > len) {
            self.null_count -= (end - start.max(len as u32)) as usize;
            self.gaps.extend((start < len as u32).then_some([start, len as u32]));
        }
        self.len = self.len.min(len);
        let count = self.len - self.null_count;
        match &mut self.values {
            Values::Boolean(values) => values.truncate(count),
            Values::Long(values) => values.truncate(count),
            Values::Double(values) => values.truncate(count),
            Values::Decimal(values) => values.truncate(count),
            Values::Bytes { offsets, bytes } => {
                offsets.truncate(count + 1);
                bytes.truncate(last_offset(offsets));
            }
            Values::Struct(children) => children.iter_mut().for_each(|child| child.truncate(len)),
            Values::List { offsets, elements } => {
                offsets.truncate(count + 1);
                elements.truncate(last_offset(offsets));
            }
        }
    }

    /// Writes a tag, the length, the gaps and the values, each buffer after its byte count.
    pub fn store(&self, out: &mut impl FnMut(&[u8])) {
        fn put<T: bytemuck::Pod>(buffer: &[T], out: &mut impl FnMut(&[u8])) {
            out(&(size_of_val(buffer) as u32).to_le_bytes());
            out(bytemuck::cast_slice(buffer));
        }
        let tag = match self.values {
            _ if self.len == self.null_count => return out(&[tag::ALL_NULL]),
            Values::Boolean(_) => tag::BOOLEAN,
            Values::Long(_) => tag::LONG,
            Values::Double(_) => tag::DOUBLE,
            Values::Decimal(_) => tag::DECIMAL,
            Values::Bytes { .. } => tag::BYTES,
            Values::Struct(_) => tag::STRUCT,
            Values::List { .. } => tag::LIST,
        };
        out(&[tag]);
        out(&(self.len as u32).to_le_bytes());
        put(&self.gaps, out);
        match &self.values {
            Values::Boolean(values) => put(values, out),
            Values::Long(values) => put(values, out),
            Values::Double(values) => put(values, out),
            Values::Decimal(values) => put(values, out),
            Values::Bytes { offsets, bytes } => {
                put(offsets, out);
                put(bytes, out);
            }
            Values::Struct(children) => {
                out(&(children.len() as u32).to_le_bytes());
                children.iter().for_each(|child| child.store(out));
            }
            Values::List { offsets, elements } => {
                put(offsets, out);
                elements.store(out);
            }
        }
    }

    /// Makes room for `times` as many values as there are.
    pub fn reserve_times(&mut self, times: f64) {
        fn reserve<T>(buffer: &mut Vec<T>, times: f64) {
            buffer.reserve_exact((buffer.len() as f64 * (times - 1.0)) as usize);
        }
        match &mut self.values {
            Values::Boolean(values) => reserve(values, times),
            Values::Long(values) => reserve(values, times),
            Values::Double(values) => reserve(values, times),
            Values::Decimal(values) => reserve(values, times),
            Values::Bytes { offsets, bytes } => {
                reserve(offsets, times);
                reserve(bytes, times);
            }
            Values::Struct(children) => children.iter_mut().for_each(|child| child.reserve_times(times)),
            Values::List { offsets, elements } => {
                reserve(offsets, times);
                elements.reserve_times(times);
            }
        }
    }

    /// Copies the `chosen` slots of a stored column to slots `at` and up, converting from the
    /// earlier schema that it may have been stored under.
    pub fn load(&mut self, at: usize, stored: &mut Stored<'_>, chosen: &[Range<usize>]) -> Result<()> {
        self.load_members(at, stored, chosen, &|_| true)
    }

    /// The same, but a struct's other members than the wanted ones are only stepped over.
    pub fn load_members(
        &mut self,
        at: usize,
        stored: &mut Stored<'_>,
        chosen: &[Range<usize>],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let tag = stored.take(1)?[0];
        if tag == tag::ALL_NULL {
            return Ok(());
        }
        let (len, gaps) = (stored.count()?, stored.buffer()?);
        let among_values;
        let wanted = if gaps.is_empty() && chosen.last().is_none_or(|last| last.end <= len) {
            self.pad(at);
            self.len += chosen.iter().map(Range::len).sum::<usize>();
            chosen
        } else {
            among_values = self.take_slots(at, len, gaps, chosen);
            &among_values
        };
        match (&mut self.values, tag) {
            (Values::Boolean(values), tag::BOOLEAN) => {
                copy(values, stored.buffer()?, wanted, u8::from_le_bytes)
            }
            (Values::Long(values), tag::LONG) => copy(values, stored.buffer()?, wanted, i64::from_le_bytes),
            (Values::Double(values), tag::DOUBLE) => {
                copy(values, stored.buffer()?, wanted, f64::from_le_bytes)
            }
            (Values::Decimal(values), tag::DECIMAL) => {
                copy(values, stored.buffer()?, wanted, i128::from_le_bytes)
            }
            (Values::Double(values), tag::LONG) => {
                copy(values, stored.buffer()?, wanted, |long| i64::from_le_bytes(long) as f64)
            }
            (Values::Bytes { offsets, bytes }, tag::BYTES) => {
                let (stored_offsets, stored_bytes) = (stored.buffer()?, stored.buffer()?);
                for range in wanted {
                    bytes.extend_from_slice(&stored_bytes[copy_offsets(offsets, stored_offsets, range)]);
                }
            }
            (Values::Struct(children), tag::STRUCT) => {
                let children =
                    children.get_mut(..stored.count()?).context("a slice has more fields than its table")?;
                for (position, child) in children.iter_mut().enumerate() {
                    child.load(at, stored, if is_wanted(position) { chosen } else { &[] })?;
                }
            }
            (Values::List { offsets, elements }, tag::LIST) => {
                let (at, stored_offsets) = (last_offset(offsets), stored.buffer()?);
                let chosen: Vec<_> =
                    wanted.iter().map(|range| copy_offsets(offsets, stored_offsets, range)).collect();
                elements.load(at, stored, &chosen)?;
            }
            _ => bail!("a slice has a column of another kind than its table"),
        }
        Ok(())
    }

    /// Takes on the nulls of the `chosen` slots, and returns which of the stored values they hold.
    fn take_slots(
        &mut self,
        mut at: usize,
        len: usize,
        gaps: &[u8],
        chosen: &[Range<usize>],
    ) -> Vec<Range<usize>> {
        let gaps = gaps.as_chunks::<8>().0.iter().map(|gap| bytemuck::cast::<_, [u32; 2]>(*gap));
        let (mut wanted, mut chosen, mut values_before) =
            (Vec::<Range<usize>>::new(), chosen.iter().peekable(), 0);
        for filled in between(gaps, len) {
            while let Some(range) = chosen.peek() {
                let both = range.start.max(filled.start)..range.end.min(filled.end);
                if !both.is_empty() {
                    self.pad(at + both.start - range.start);
                    self.len += both.len();
                    let first = values_before + both.start - filled.start;
                    match wanted.last_mut() {
                        Some(last) if last.end == first => last.end += both.len(),
                        _ => wanted.push(first..first + both.len()),
                    }
                }
                if range.end > filled.end {
                    break;
                }
                at += range.len();
                chosen.next();
            }
            values_before += filled.len();
        }
        wanted
    }
}

/// The runs of slots below `len` that lie in no gap.
pub fn between(gaps: impl Iterator<Item = [u32; 2]>, len: usize) -> impl Iterator<Item = Range<usize>> {
    gaps.chain([[len as u32; 2]])
        .scan(0, |from, [start, end]| Some(std::mem::replace(from, end as usize)..start as usize))
}

fn copy<T, const N: usize>(
    values: &mut Vec<T>,
    stored: &[u8],
    wanted: &[Range<usize>],
    read: impl Fn([u8; N]) -> T,
) {
    let (stored, _) = stored.as_chunks::<N>();
    for range in wanted {
        values.extend(stored[range.clone()].iter().map(|bytes| read(*bytes)));
    }
}

/// Appends the offsets of the values in `range`, and returns the stored items that they span.
fn copy_offsets(offsets: &mut Vec<i32>, stored: &[u8], range: &Range<usize>) -> Range<usize> {
    let stored = &stored.as_chunks::<4>().0[range.start..=range.end];
    let (start, end) = (i32::from_le_bytes(stored[0]), i32::from_le_bytes(stored[range.len()]));
    let shift = last_offset(offsets) as i32 - start;
    offsets.extend(stored[1..].iter().map(|bytes| i32::from_le_bytes(*bytes) + shift));
    start as usize..end as usize
}

/// The unread part of some stored columns.
pub struct Stored<'a>(pub &'a [u8]);

impl<'a> Stored<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).context("a slice ends early")
    }

    fn count(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into()?) as usize)
    }

    fn buffer(&mut self) -> Result<&'a [u8]> {
        let length = self.count()?;
        self.take(length)
    }
}
