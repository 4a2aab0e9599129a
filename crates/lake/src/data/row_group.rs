//! Encodes rows of one hour as a Parquet row group.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_model::schema::Schema;
use freshet_model::time::Hour;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves,
};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use super::encodings::properties_for;
use super::statistics::{Leaf, leaves};

/// One schema in the forms that writing needs.
pub struct Layout {
    pub arrow: SchemaRef,
    pub(super) parquet: SchemaDescriptor,
    pub(super) leaves: Vec<Leaf>,
}

impl Layout {
    pub fn new(schema: &Schema) -> Result<Arc<Self>> {
        let arrow = schema.to_arrow();
        let parquet = ArrowSchemaConverter::new().schema_root("table").convert(&arrow)?;
        Ok(Arc::new(Self { arrow, parquet, leaves: leaves(schema) }))
    }
}

pub struct RowGroup {
    pub hour: Hour,
    pub(super) columns: Vec<ArrowColumnChunk>,
}

pub struct RowGroupEncoder {
    hour: Hour,
    writers: Vec<ArrowColumnWriter>,
}

impl RowGroupEncoder {
    /// Adds rows to the `open` row group, or starts one with encodings that suit them.
    pub fn extend(open: Option<Self>, layout: &Layout, hour: Hour, rows: &RecordBatch) -> Result<Self> {
        let mut encoder = open.map_or_else(|| Self::start(layout, hour, rows), Ok)?;
        encoder.write(rows)?;
        Ok(encoder)
    }

    fn start(layout: &Layout, hour: Hour, sample: &RecordBatch) -> Result<Self> {
        let properties = Arc::new(properties_for(sample, &layout.parquet));
        // The factory takes its settings from a file writer, and nothing else.
        let settings =
            SerializedFileWriter::new(std::io::sink(), layout.parquet.root_schema_ptr(), properties)?;
        let writers =
            ArrowRowGroupWriterFactory::new(&settings, layout.arrow.clone()).create_column_writers(0)?;
        Ok(Self { hour, writers })
    }

    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let mut writers = self.writers.iter_mut();
        for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            for (leaf, writer) in compute_leaves(field, column)?.iter().zip(&mut writers) {
                writer.write(leaf)?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<RowGroup> {
        Ok(RowGroup {
            hour: self.hour,
            columns: self.writers.into_iter().map(ArrowColumnWriter::close).collect::<Result<_, _>>()?,
        })
    }
}
