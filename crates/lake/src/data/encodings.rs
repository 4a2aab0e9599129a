//! Picks each column's encoding from a sample of its values.

use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use foldhash::{HashSet, HashSetExt};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{WriterProperties, WriterPropertiesPtr};

const SAMPLE: usize = 512;
/// Fewer values repay neither a dictionary's own page nor the headers of deltas.
const FEW_VALUES: usize = 32;

fn properties(encoding: Encoding, has_dictionary: bool) -> WriterPropertiesPtr {
    let builder = WriterProperties::builder()
        .set_created_by(concat!("freshet version ", env!("CARGO_PKG_VERSION")).to_owned())
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_write_batch_size(4096);
    Arc::new(builder.set_encoding(encoding).set_dictionary_enabled(has_dictionary).build())
}

pub static PLAIN: LazyLock<WriterPropertiesPtr> = LazyLock::new(|| properties(Encoding::PLAIN, false));
static DICTIONARY: LazyLock<WriterPropertiesPtr> = LazyLock::new(|| properties(Encoding::PLAIN, true));
static DELTAS: LazyLock<WriterPropertiesPtr> =
    LazyLock::new(|| properties(Encoding::DELTA_BINARY_PACKED, false));
static LENGTHS_APART: LazyLock<WriterPropertiesPtr> =
    LazyLock::new(|| properties(Encoding::DELTA_LENGTH_BYTE_ARRAY, false));

pub fn properties_for(values: &ArrayRef) -> &'static WriterPropertiesPtr {
    match values.data_type() {
        _ if values.len() - values.null_count() < FEW_VALUES => &PLAIN,
        DataType::Utf8 if recur(values, |slot| values.as_string::<i32>().value(slot)) => &DICTIONARY,
        DataType::Int64 if recur(values, |slot| values.as_primitive::<Int64Type>().value(slot)) => {
            &DICTIONARY
        }
        DataType::Float64
            if recur(values, |slot| values.as_primitive::<Float64Type>().value(slot).to_bits()) =>
        {
            &DICTIONARY
        }
        DataType::Utf8 => &LENGTHS_APART,
        DataType::Int64 | DataType::Timestamp(..) => &DELTAS,
        _ => &PLAIN,
    }
}

/// Whether values recur often enough to repay a dictionary.
fn recur<T: Hash + Eq>(values: &ArrayRef, value: impl Fn(usize) -> T) -> bool {
    let present = values.len() - values.null_count();
    let step = present.div_ceil(SAMPLE);
    let mut distinct = HashSet::with_capacity(present.min(SAMPLE));
    match values.nulls() {
        Some(nulls) => distinct.extend(nulls.valid_indices().step_by(step).map(value)),
        None => distinct.extend((0..present).step_by(step).map(value)),
    }
    distinct.len() * 4 <= present.div_ceil(step) * 3
}
