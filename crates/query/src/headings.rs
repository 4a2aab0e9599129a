//! Column headings as people write them: `payload.size`, where DataFusion says `pushevent.payload[size]`.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use itertools::Itertools;

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

fn dotted(heading: &str) -> Option<String> {
    let (column, fields) = heading.strip_suffix(']')?.split_once('[')?;
    let steps = [column.rsplit('.').next()?].into_iter().chain(fields.split("][")).collect_vec();
    (column.split('.').all(is_name) && steps.iter().all(|step| is_name(step))).then(|| steps.join("."))
}

pub fn tidy(schema: &Schema, sql: &str) -> SchemaRef {
    // A heading that the query spells out is an alias.
    let wanted = schema
        .fields()
        .iter()
        .map(|field| {
            dotted(field.name())
                .filter(|_| !sql.contains(field.name()))
                .unwrap_or_else(|| field.name().clone())
        })
        .collect_vec();
    let counts = wanted.iter().counts();
    // JSON output needs headings to differ, as in `select * from a, b`.
    let mut taken: Vec<String> = Vec::new();
    let fields = schema.fields().iter().zip(&wanted).map(|(field, name)| {
        let name = if counts[name] == 1 { name } else { field.name() };
        let numbered =
            (2..).map(|number| format!("{name}_{number}")).filter(|name| !counts.contains_key(name));
        let name = [name.clone()]
            .into_iter()
            .chain(numbered)
            .find(|name| !taken.contains(name))
            .expect("numbers never run out");
        taken.push(name.clone());
        field.as_ref().clone().with_name(name)
    });
    Arc::new(Schema::new(fields.collect_vec()))
}

pub fn rename(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let options =
        RecordBatchOptions::new().with_match_field_names(false).with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), batch.into_parts().1, &options)?)
}
