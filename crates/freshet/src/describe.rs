//! A table's columns, nested ones by their dotted paths.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use freshet_model::names::same_key;
use freshet_model::schema::{Field, Kind, RESCUED_ID};
use freshet_model::table::TableDef;

pub struct Column {
    pub path: String,
    /// The path as the events spell it.
    pub original: String,
    pub field: Field,
}

/// Every column and member, each parent before its members.
pub fn flatten(fields: &[Field]) -> Vec<Column> {
    let mut columns = Vec::new();
    for field in fields {
        columns.push(Column { path: field.name.clone(), original: field.key.clone(), field: field.clone() });
        let (mut kind, mut lists) = (&field.kind, String::new());
        while let Kind::List(element) = kind {
            (kind, lists) = (&element.kind, lists + "[]");
        }
        columns.extend(flatten(kind.children()).into_iter().map(|member| Column {
            path: format!("{}{lists}.{}", field.name, member.path),
            original: format!("{}{lists}.{}", field.key, member.original),
            ..member
        }));
    }
    columns
}

pub fn columns(def: &TableDef) -> Result<RecordBatch> {
    let columns = flatten(&def.schema.columns());
    let note = |column: &Column| match column.field.kind {
        Kind::EventTime => "event time, partitions by hour",
        _ if column.field.id == RESCUED_ID => "values that fit no column, as JSON",
        _ if same_key(&column.original, &def.keys.id_field) => "id, drops duplicates",
        _ => "",
    };
    let text = |value: &dyn Fn(&Column) -> String| {
        Arc::new(StringArray::from_iter_values(columns.iter().map(value))) as ArrayRef
    };
    Ok(RecordBatch::try_from_iter([
        ("column", text(&|column| column.path.clone())),
        ("type", text(&|column| column.field.kind.to_string())),
        ("original", text(&|column| column.original.clone())),
        ("note", text(&|column| note(column).to_owned())),
    ])?)
}
