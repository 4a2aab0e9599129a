//! Query results as a table, CSV or JSON Lines.

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use arrow::json::writer::{EncoderOptions, LineDelimited, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use freshet_query::{Answer, Engine};
use futures::TryStreamExt;

use crate::grid::Grid;

/// A longer result is printed as several tables, so that it need not fit in memory.
const ROWS_PER_TABLE: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    /// One object a line
    Json,
}

pub async fn print_answers(engine: &Engine, sql: &str, format: Format) -> Result<()> {
    for query in freshet_query::parse(sql)? {
        let Answer { schema, mut batches } = engine.run(query).await?;
        let mut printer = Printer::new(schema, format);
        while let Some(batch) = batches.try_next().await? {
            printer.print(&batch)?;
        }
        printer.finish()?;
    }
    Ok(())
}

pub fn print_batch(batch: RecordBatch, format: Format) -> Result<()> {
    let mut printer = Printer::new(batch.schema(), format);
    printer.print(&batch)?;
    printer.finish()
}

struct Printer {
    schema: SchemaRef,
    format: Format,
    has_printed: bool,
    grid: Grid,
}

impl Printer {
    fn new(schema: SchemaRef, format: Format) -> Self {
        let grid = Grid::new(
            schema.fields().iter().map(|field| (field.name().as_str(), field.data_type().is_numeric())),
        );
        Self { schema, format, has_printed: false, grid }
    }

    fn print(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut text = Vec::new();
        match self.format {
            Format::Json => arrow::json::WriterBuilder::new()
                .with_explicit_nulls(true)
                .build::<_, LineDelimited>(&mut text)
                .write(batch)?,
            Format::Csv => {
                let columns = flat_columns(batch)?.into_iter().map(|column| without_formulas(&column));
                let named = self
                    .schema
                    .fields()
                    .iter()
                    .zip(columns)
                    .map(|(field, column)| Ok((field.name(), column?)));
                let batch = RecordBatch::try_from_iter(named.collect::<Result<Vec<_>>>()?)?;
                arrow::csv::WriterBuilder::new()
                    .with_header(!self.has_printed)
                    .build(&mut text)
                    .write(&batch)?;
            }
            Format::Table => {
                let (columns, options) = (flat_columns(batch)?, FormatOptions::new().with_null("NULL"));
                let formatters = columns
                    .iter()
                    .map(|column| ArrayFormatter::try_new(column, &options))
                    .collect::<Result<Vec<_>, _>>()?;
                (0..batch.num_rows())
                    .for_each(|row| self.grid.push(formatters.iter().map(|column| column.value(row))));
                if self.grid.row_count() < ROWS_PER_TABLE {
                    return Ok(());
                }
                text = self.grid.take().into_bytes();
            }
        }
        self.has_printed = true;
        Ok(std::io::stdout().write_all(&text)?)
    }

    fn finish(mut self) -> Result<()> {
        match self.format {
            _ if self.schema.fields().is_empty() => Ok(()),
            Format::Table if !self.has_printed || self.grid.row_count() > 0 => {
                Ok(std::io::stdout().write_all(self.grid.take().as_bytes())?)
            }
            Format::Csv if !self.has_printed => self.print(&RecordBatch::new_empty(self.schema.clone())),
            _ => Ok(()),
        }
    }
}

/// The columns, with structs and lists as JSON text.
fn flat_columns(batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    let flatten = |(field, column): (&FieldRef, &ArrayRef)| -> Result<ArrayRef> {
        if !field.data_type().is_nested() {
            return Ok(column.clone());
        }
        let options = EncoderOptions::default();
        let mut encoder = make_encoder(field, column, &options)?;
        let texts = (0..column.len()).map(|row| {
            let mut json = Vec::new();
            column
                .is_valid(row)
                .then(|| encoder.encode(row, &mut json))
                .and_then(|()| String::from_utf8(json).ok())
        });
        Ok(Arc::new(texts.collect::<StringArray>()))
    };
    batch.schema_ref().fields().iter().zip(batch.columns()).map(flatten).collect()
}

/// Puts an apostrophe before text that a spreadsheet would run.
fn without_formulas(column: &ArrayRef) -> Result<ArrayRef> {
    let is_formula = |text: &str| {
        text.len() > 1
            && text.trim_start().starts_with(['=', '+', '-', '@'])
            && !text.parse().is_ok_and(f64::is_finite)
    };
    let is_text =
        |data_type: &DataType| matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View);
    if !is_text(column.data_type())
        && !matches!(column.data_type(), DataType::Dictionary(_, values) if is_text(values))
    {
        return Ok(column.clone());
    }
    let texts = cast(column, &DataType::Utf8)?;
    if !texts.as_string::<i32>().iter().flatten().any(is_formula) {
        return Ok(texts);
    }
    let quoted = texts
        .as_string::<i32>()
        .iter()
        .map(|text| text.map(|text| if is_formula(text) { format!("'{text}") } else { text.to_owned() }));
    Ok(Arc::new(quoted.collect::<StringArray>()))
}
