//! Picks each column's encoding from a sample of its values.
//!
//! Only encodings that Presto, Trino, Spark and DuckDB all read are used.

use std::hash::Hash;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use foldhash::{HashSet, HashSetExt};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::SchemaDescriptor;

const SAMPLE: usize = 512;

pub fn common_properties() -> WriterPropertiesBuilder {
    WriterProperties::builder()
        .set_created_by(concat!("freshet version ", env!("CARGO_PKG_VERSION")).to_owned())
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_dictionary_enabled(false)
        .set_write_batch_size(4096)
}

pub fn properties_for(sample: &RecordBatch, schema: &SchemaDescriptor) -> WriterProperties {
    let mut leaves = Vec::new();
    sample.columns().iter().for_each(|column| collect_leaves(column, &mut leaves));
    let mut properties = common_properties();
    for (leaf, column) in leaves.into_iter().zip(schema.columns()) {
        if repeats(leaf) {
            properties = properties.set_column_dictionary_enabled(column.path().clone(), true);
        } else if matches!(leaf.data_type(), DataType::Int64 | DataType::Timestamp(..)) {
            properties = properties.set_column_encoding(column.path().clone(), Encoding::DELTA_BINARY_PACKED);
        } else if *leaf.data_type() == DataType::Utf8 {
            properties =
                properties.set_column_encoding(column.path().clone(), Encoding::DELTA_LENGTH_BYTE_ARRAY);
        }
    }
    properties.build()
}

fn collect_leaves<'a>(array: &'a ArrayRef, leaves: &mut Vec<&'a ArrayRef>) {
    match array.data_type() {
        DataType::Struct(_) => {
            array.as_struct().columns().iter().for_each(|child| collect_leaves(child, leaves))
        }
        DataType::List(_) => collect_leaves(array.as_list::<i32>().values(), leaves),
        _ => leaves.push(array),
    }
}

/// Whether values recur often enough to repay a dictionary.
fn repeats(leaf: &ArrayRef) -> bool {
    fn recur<T: Hash + Eq>(leaf: &ArrayRef, value: impl Fn(usize) -> T) -> bool {
        let present = leaf.len() - leaf.null_count();
        // The dictionary's own page costs more than a few rows save.
        if present < 32 {
            return false;
        }
        let (mut distinct, mut sampled) = (HashSet::with_capacity(present.min(SAMPLE)), 0);
        for slot in (0..leaf.len()).step_by(present.div_ceil(SAMPLE)).filter(|&slot| leaf.is_valid(slot)) {
            distinct.insert(value(slot));
            sampled += 1;
        }
        distinct.len() * 4 <= sampled * 3
    }
    match leaf.data_type() {
        DataType::Utf8 => recur(leaf, |slot| leaf.as_string::<i32>().value(slot)),
        DataType::Int64 => recur(leaf, |slot| leaf.as_primitive::<Int64Type>().value(slot)),
        DataType::Float64 => recur(leaf, |slot| leaf.as_primitive::<Float64Type>().value(slot).to_bits()),
        _ => false,
    }
}
