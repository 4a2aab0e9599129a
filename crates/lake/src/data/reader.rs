//! Reads a whole data file back under a later schema.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StructArray, new_null_array};
use arrow::datatypes::{DataType, Fields, SchemaRef};
use bytes::Bytes;
use freshet_storage::{Path, Storage};
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};
use iceberg::spec::DataFile;
use parquet::arrow::ParquetRecordBatchStreamBuilder;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

const BATCH_BYTES: usize = 4 << 20;

pub async fn read_file(
    storage: &Storage,
    file: &DataFile,
    schema: SchemaRef,
) -> Result<impl Stream<Item = Result<RecordBatch>> + use<>> {
    let location = file.file_path().to_owned();
    let unreadable = move || format!("cannot read {location}");
    let builder = ParquetRecordBatchStreamBuilder::new(StoredFile::new(storage, file)?)
        .await
        .with_context(&unreadable)?;
    let plain_bytes: i64 = builder.metadata().row_groups().iter().map(|group| group.total_byte_size()).sum();
    let row_bytes =
        plain_bytes as usize / file.record_count().max(1) as usize + 8 * schema.flattened_fields().len();
    let batches = builder.with_batch_size((BATCH_BYTES / row_bytes).clamp(1, 8192)).build()?;
    Ok(batches.map(move |batch| conform(&batch.with_context(&unreadable)?, &schema)))
}

/// Names are never reused, so columns match by name. New ones are null, and longs may become doubles.
fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(schema.clone(), conform_members(&batch.clone().into(), schema.fields())?)?)
}

fn conform_members(array: &StructArray, fields: &Fields) -> Result<Vec<ArrayRef>> {
    let members = fields.iter().map(|field| match array.column_by_name(field.name()) {
        Some(member) => conform_array(member, field.data_type()),
        None => Ok(new_null_array(field.data_type(), array.len())),
    });
    members.collect()
}

fn conform_array(array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
    Ok(match (array.data_type(), target) {
        (DataType::Struct(_), DataType::Struct(fields)) => Arc::new(StructArray::try_new(
            fields.clone(),
            conform_members(array.as_struct(), fields)?,
            array.nulls().cloned(),
        )?),
        (DataType::List(_), DataType::List(element)) => {
            let (_, offsets, values, nulls) = array.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(
                element.clone(),
                offsets,
                conform_array(&values, element.data_type())?,
                nulls,
            )?)
        }
        _ => arrow::compute::cast(array, target)?,
    })
}

struct StoredFile {
    storage: Storage,
    path: Path,
    size: u64,
}

impl StoredFile {
    fn new(storage: &Storage, file: &DataFile) -> Result<Self> {
        Ok(Self {
            storage: storage.clone(),
            path: storage.path_of(file.file_path())?,
            size: file.file_size_in_bytes(),
        })
    }
}

impl AsyncFileReader for StoredFile {
    fn get_bytes(&mut self, range: std::ops::Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        async {
            self.storage
                .get_range(&self.path, range)
                .await
                .map_err(|error| ParquetError::External(error.into()))
        }
        .boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<std::ops::Range<u64>>,
    ) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        async move {
            self.storage
                .get_ranges(&self.path, &ranges)
                .await
                .map_err(|error| ParquetError::External(error.into()))
        }
        .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        let size = self.size;
        async move { Ok(Arc::new(ParquetMetaDataReader::new().load_and_finish(self, size).await?)) }.boxed()
    }
}
