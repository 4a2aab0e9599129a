//! Encodes rows of one hour as a Parquet row group.
//!
//! An open column writer takes a megabyte or more, so columns are encoded one after another.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Schema as ArrowSchema, SchemaRef};
use freshet_model::leaves::{innermost, split_into_leaves};
use freshet_model::schema::{Field, Kind, Schema};
use freshet_model::time::Hour;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::TypePtr;

use super::encodings::properties_for;
use super::statistics::{Leaf, leaves};

/// One schema in the forms that writing needs.
pub struct Layout {
    pub arrow: SchemaRef,
    pub(super) parquet: TypePtr,
    pub(super) leaves: Vec<Leaf>,
    /// For each leaf, the schema of a table that has no other.
    alone: Vec<(SchemaRef, TypePtr)>,
}

fn to_parquet(arrow: SchemaRef) -> Result<(SchemaRef, TypePtr)> {
    let parquet = ArrowSchemaConverter::new().schema_root("table").convert(&arrow)?;
    Ok((arrow, parquet.root_schema_ptr()))
}

/// `field` cut down to each of its leaves in turn.
fn cut_down(field: &Field) -> Vec<Field> {
    let with = |kind| Field { id: field.id, name: field.name.clone(), key: String::new(), kind };
    match &field.kind {
        Kind::Struct(members) => {
            members.iter().flat_map(cut_down).map(|member| with(Kind::Struct(vec![member]))).collect()
        }
        Kind::List(element) => {
            cut_down(element).into_iter().map(|element| with(Kind::List(Box::new(element)))).collect()
        }
        leaf => vec![with(leaf.clone())],
    }
}

impl Layout {
    pub fn new(schema: &Schema) -> Result<Arc<Self>> {
        let (arrow, parquet) = to_parquet(schema.to_arrow())?;
        let alone = schema
            .fields
            .iter()
            .chain([&Field::rescued()])
            .flat_map(cut_down)
            .map(|field| to_parquet(Arc::new(ArrowSchema::new(vec![field.to_arrow()]))))
            .collect::<Result<_>>()?;
        Ok(Arc::new(Self { arrow, parquet, leaves: leaves(schema), alone }))
    }
}

pub struct RowGroup {
    pub hour: Hour,
    pub(super) columns: Vec<ArrowColumnChunk>,
}

impl RowGroup {
    pub fn new(hour: Hour) -> Self {
        Self { hour, columns: Vec::new() }
    }

    pub fn of_batch(layout: &Layout, hour: Hour, rows: &RecordBatch) -> Result<Self> {
        let mut group = Self::new(hour);
        rows.columns()
            .iter()
            .try_for_each(|column| split_into_leaves(column, &mut |leaf| group.push(layout, &leaf)))?;
        Ok(group)
    }

    /// Encodes the next leaf of the layout.
    pub fn push(&mut self, layout: &Layout, leaf: &ArrayRef) -> Result<()> {
        let (arrow, parquet) = &layout.alone[self.columns.len()];
        // The factory takes its settings from a file writer, and nothing else.
        let settings = SerializedFileWriter::new(
            std::io::sink(),
            parquet.clone(),
            properties_for(innermost(leaf)).clone(),
        )?;
        let mut writer =
            ArrowRowGroupWriterFactory::new(&settings, arrow.clone()).create_column_writers(0)?.remove(0);
        writer.write(&compute_leaves(arrow.field(0), leaf)?[0])?;
        self.columns.push(writer.close()?);
        Ok(())
    }
}
