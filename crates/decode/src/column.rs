//! A growing column of any kind: filled by decoding, stored in slices, and read back into Arrow.
//!
//! A column may be shorter than its parent; the missing slots are null. So a row costs only as much
//! as the keys it has, however wide the table.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Float64Array, Int64Array, ListArray, StringArray, StructArray,
    TimestampMicrosecondArray,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use freshet_model::schema::Kind;

pub struct Column {
    /// 0 for null, else 1, as far as the last null; later slots are valid.
    validity: Vec<u8>,
    pub len: usize,
    pub values: Values,
}

pub enum Values {
    Boolean(Vec<u8>),
    Long(Vec<i64>),
    Double(Vec<f64>),
    Bytes { offsets: Vec<i32>, bytes: Vec<u8> },
    Struct(Vec<Column>),
    List { offsets: Vec<i32>, elements: Box<Column> },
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
            Kind::Long { .. } | Kind::EventTime => Values::Long(Vec::with_capacity(capacity)),
            Kind::Double => Values::Double(Vec::with_capacity(capacity)),
            Kind::String | Kind::Binary => {
                Values::Bytes { offsets: first_offset(capacity), bytes: Vec::with_capacity(capacity * 16) }
            }
            Kind::Struct(fields) => {
                Values::Struct(fields.iter().map(|field| Self::new(&field.kind, capacity)).collect())
            }
            Kind::List(element) => Values::List {
                offsets: first_offset(capacity),
                elements: Box::new(Self::new(&element.kind, capacity)),
            },
        })
    }

    pub fn of(values: Values) -> Self {
        Self { validity: Vec::new(), len: 0, values }
    }

    pub fn children(&mut self) -> &mut [Column] {
        match &mut self.values {
            Values::Struct(children) => children,
            _ => &mut [],
        }
    }

    pub fn is_null(&self, slot: usize) -> bool {
        self.validity.get(slot) == Some(&0)
    }

    /// Fills with nulls up to `len` slots.
    #[inline(always)]
    pub fn pad(&mut self, len: usize) {
        if self.len < len {
            self.append_nulls(len);
        }
    }

    fn append_nulls(&mut self, len: usize) {
        self.validity.resize(self.len, 1);
        self.validity.resize(len, 0);
        self.len = len;
        match &mut self.values {
            Values::Boolean(values) => values.resize(len, 0),
            Values::Long(values) => values.resize(len, 0),
            Values::Double(values) => values.resize(len, 0.0),
            Values::Bytes { offsets, .. } | Values::List { offsets, .. } => {
                offsets.resize(len + 1, last_offset(offsets) as i32)
            }
            Values::Struct(_) => {}
        }
    }

    pub fn set_long(&mut self, slot: usize, value: i64) {
        self.pad(slot);
        let Values::Long(values) = &mut self.values else { unreachable!("not a column of longs") };
        values.push(value);
        self.len += 1;
    }

    pub fn set_bytes(&mut self, slot: usize, value: &[u8]) {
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
        self.len = self.len.min(len);
        self.validity.truncate(len);
        match &mut self.values {
            Values::Boolean(values) => values.truncate(len),
            Values::Long(values) => values.truncate(len),
            Values::Double(values) => values.truncate(len),
            Values::Bytes { offsets, bytes } => {
                offsets.truncate(len + 1);
                bytes.truncate(last_offset(offsets));
            }
            Values::Struct(children) => children.iter_mut().for_each(|child| child.truncate(len)),
            Values::List { offsets, elements } => {
                offsets.truncate(len + 1);
                elements.truncate(last_offset(offsets));
            }
        }
    }

    /// Writes `len` slots: a tag, the validity, then the values, each buffer after its byte count.
    pub fn store(&mut self, len: usize, out: &mut Vec<u8>) {
        fn put<T: bytemuck::Pod>(buffer: &[T], out: &mut Vec<u8>) {
            out.extend((size_of_val(buffer) as u32).to_le_bytes());
            out.extend_from_slice(bytemuck::cast_slice(buffer));
        }
        if self.len == 0 {
            return out.push(tag::ALL_NULL);
        }
        self.pad(len);
        out.push(match self.values {
            Values::Boolean(_) => tag::BOOLEAN,
            Values::Long(_) => tag::LONG,
            Values::Double(_) => tag::DOUBLE,
            Values::Bytes { .. } => tag::BYTES,
            Values::Struct(_) => tag::STRUCT,
            Values::List { .. } => tag::LIST,
        });
        put(&self.validity, out);
        match &mut self.values {
            Values::Boolean(values) => put(values, out),
            Values::Long(values) => put(values, out),
            Values::Double(values) => put(values, out),
            Values::Bytes { offsets, bytes } => {
                put(offsets, out);
                put(bytes, out);
            }
            Values::Struct(children) => {
                out.extend((children.len() as u32).to_le_bytes());
                children.iter_mut().for_each(|child| child.store(len, out));
            }
            Values::List { offsets, elements } => {
                put(offsets, out);
                elements.store(last_offset(offsets), out);
            }
        }
    }

    /// Copies the `chosen` slots of a stored column to slots `at` and up, converting from the
    /// earlier schema that it may have been stored under.
    pub fn load(&mut self, at: usize, stored: &mut Stored<'_>, chosen: &[Range<usize>]) -> Result<()> {
        let tag = stored.take(1)?[0];
        if tag == tag::ALL_NULL {
            return Ok(());
        }
        self.pad(at);
        let validity = stored.buffer()?;
        for range in chosen {
            if range.start < validity.len() {
                self.validity.resize(self.len, 1);
                self.validity.extend_from_slice(&validity[range.start..range.end.min(validity.len())]);
            }
            self.len += range.len();
        }
        match (&mut self.values, tag) {
            (Values::Boolean(values), tag::BOOLEAN) => {
                copy(values, stored.buffer()?, chosen, u8::from_le_bytes)
            }
            (Values::Long(values), tag::LONG) => copy(values, stored.buffer()?, chosen, i64::from_le_bytes),
            (Values::Double(values), tag::DOUBLE) => {
                copy(values, stored.buffer()?, chosen, f64::from_le_bytes)
            }
            (Values::Double(values), tag::LONG) => {
                copy(values, stored.buffer()?, chosen, |long| i64::from_le_bytes(long) as f64)
            }
            (Values::Bytes { offsets, bytes }, tag::BYTES) => {
                let (stored_offsets, stored_bytes) = (stored.buffer()?, stored.buffer()?);
                for range in chosen {
                    bytes.extend_from_slice(&stored_bytes[copy_offsets(offsets, stored_offsets, range)]);
                }
            }
            (Values::Struct(children), tag::STRUCT) => {
                let children =
                    children.get_mut(..stored.count()?).context("a slice has more fields than its table")?;
                children.iter_mut().try_for_each(|child| child.load(at, stored, chosen))?;
            }
            (Values::List { offsets, elements }, tag::LIST) => {
                let (at, stored_offsets) = (last_offset(offsets), stored.buffer()?);
                let chosen: Vec<_> =
                    chosen.iter().map(|range| copy_offsets(offsets, stored_offsets, range)).collect();
                elements.load(at, stored, &chosen)?;
            }
            _ => bail!("a slice has a column of another kind than its table"),
        }
        Ok(())
    }

    pub fn into_arrow(mut self, len: usize, data_type: &DataType) -> Result<ArrayRef> {
        self.pad(len);
        let nulls = self.validity.contains(&0).then(|| {
            self.validity.resize(len, 1);
            NullBuffer::new(to_bits(&self.validity))
        });
        let to_offsets = |offsets: Vec<i32>| OffsetBuffer::new(offsets.into());
        Ok(match (self.values, data_type) {
            (Values::Boolean(values), _) => Arc::new(BooleanArray::new(to_bits(&values), nulls)),
            (Values::Long(values), DataType::Timestamp(_, zone)) => {
                Arc::new(TimestampMicrosecondArray::new(values.into(), nulls).with_timezone_opt(zone.clone()))
            }
            (Values::Long(values), _) => Arc::new(Int64Array::new(values.into(), nulls)),
            (Values::Double(values), _) => Arc::new(Float64Array::new(values.into(), nulls)),
            (Values::Bytes { offsets, bytes }, DataType::Utf8) => {
                Arc::new(StringArray::try_new(to_offsets(offsets), bytes.into(), nulls)?)
            }
            (Values::Bytes { offsets, bytes }, _) => {
                Arc::new(BinaryArray::try_new(to_offsets(offsets), bytes.into(), nulls)?)
            }
            (Values::Struct(children), DataType::Struct(fields)) => {
                let arrays = children
                    .into_iter()
                    .zip(fields)
                    .map(|(child, field)| child.into_arrow(len, field.data_type()));
                Arc::new(StructArray::try_new(fields.clone(), arrays.collect::<Result<_>>()?, nulls)?)
            }
            (Values::List { offsets, elements }, DataType::List(field)) => {
                let elements = elements.into_arrow(last_offset(&offsets), field.data_type())?;
                Arc::new(ListArray::try_new(field.clone(), to_offsets(offsets), elements, nulls)?)
            }
            _ => unreachable!("columns and Arrow types come from the same schema"),
        })
    }
}

fn to_bits(bytes: &[u8]) -> BooleanBuffer {
    BooleanBuffer::collect_bool(bytes.len(), |index| bytes[index] != 0)
}

fn copy<T, const N: usize>(
    values: &mut Vec<T>,
    stored: &[u8],
    chosen: &[Range<usize>],
    read: impl Fn([u8; N]) -> T,
) {
    let (stored, _) = stored.as_chunks::<N>();
    for range in chosen {
        values.extend(stored[range.clone()].iter().map(|bytes| read(*bytes)));
    }
}

/// Appends the offsets of the slots in `range`, and returns the stored items that they span.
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
