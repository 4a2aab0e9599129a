//! What Freshet records in a table's Iceberg properties, in the same commit as the rows.

use std::collections::HashMap;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use freshet_model::segment::Place;
use freshet_model::table::TableId;
use freshet_model::time::{Micros, format_time, parse_time};
use uuid::Uuid;

const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub ledger: Uuid,
    pub table: TableId,
    /// The table holds the rows of every segment up to this place, and of none after it.
    pub place: Place,
    /// The segment at that place, by which a ledger restored from a backup is found out.
    pub segment: Uuid,
    pub schema_version: u32,
    pub duplicates: u64,
    pub conflicts: u64,
    pub rescued_values: u64,
    /// The table holds every event from before this time, except those that come late.
    pub watermark: Option<Micros>,
    /// Files and rewrites that were begun before this time may have been cleaned up after, and are refused.
    pub horizon: Option<Micros>,
    /// What daily passes have removed.
    pub day_duplicates: u64,
    pub day_conflicts: u64,
}

impl Stamp {
    /// Whether both stand for the same segments under the same schema.
    pub(crate) fn has_same_rows(&self, other: &Self) -> bool {
        *self
            == Self {
                watermark: self.watermark,
                horizon: self.horizon,
                day_duplicates: self.day_duplicates,
                day_conflicts: self.day_conflicts,
                ..*other
            }
    }

    /// The change from `base` to this stamp, made to `current` instead.
    pub(crate) fn rebased(self, base: &Self, current: &Self) -> Self {
        Self {
            watermark: self.watermark.max(current.watermark),
            horizon: self.horizon.max(current.horizon),
            day_duplicates: current.day_duplicates + self.day_duplicates - base.day_duplicates,
            day_conflicts: current.day_conflicts + self.day_conflicts - base.day_conflicts,
            ..if self.has_same_rows(base) { *current } else { self }
        }
    }
}

/// What the last commit left, by which changes from other engines are found out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seal {
    pub snapshot: i64,
    pub sequence_number: i64,
    pub columns: u64,
}

pub(crate) fn to_properties(stamp: &Stamp, seal: &Seal) -> HashMap<String, String> {
    let values: [(&str, &dyn ToString); 14] = [
        ("format", &FORMAT_VERSION),
        ("ledger", &stamp.ledger),
        ("table", &stamp.table),
        ("place", &stamp.place),
        ("segment", &stamp.segment),
        ("schema-version", &stamp.schema_version),
        ("duplicates", &stamp.duplicates),
        ("id-conflicts", &stamp.conflicts),
        ("rescued-values", &stamp.rescued_values),
        ("day-duplicates", &stamp.day_duplicates),
        ("day-id-conflicts", &stamp.day_conflicts),
        ("snapshot", &seal.snapshot),
        ("sequence-number", &seal.sequence_number),
        ("columns", &seal.columns),
    ];
    let times = [("watermark", stamp.watermark), ("horizon", stamp.horizon)]
        .into_iter()
        .filter_map(|(key, time)| Some((key, format_time(time?))));
    values
        .into_iter()
        .map(|(key, value)| (key, value.to_string()))
        .chain(times)
        .map(|(key, value)| (format!("freshet.{key}"), value))
        .collect()
}

#[derive(Debug, thiserror::Error)]
#[error("it lacks the property freshet.{0}, so Freshet did not make it and leaves it alone")]
pub(crate) struct Unstamped(String);

pub(crate) fn from_properties(properties: &HashMap<String, String>) -> Result<(Stamp, Seal)> {
    fn get<T: FromStr>(properties: &HashMap<String, String>, key: &str) -> Result<T> {
        let value = properties.get(&format!("freshet.{key}")).and_then(|value| value.parse().ok());
        value.with_context(|| Unstamped(key.into()))
    }
    ensure!(get::<u32>(properties, "format")? == FORMAT_VERSION, "a later version of Freshet wrote it");
    let time = |key| parse_time(&get::<String>(properties, key).ok()?).ok();
    let stamp = Stamp {
        ledger: get(properties, "ledger")?,
        table: get(properties, "table")?,
        place: get(properties, "place")?,
        segment: get(properties, "segment")?,
        schema_version: get(properties, "schema-version")?,
        duplicates: get(properties, "duplicates")?,
        conflicts: get(properties, "id-conflicts")?,
        rescued_values: get(properties, "rescued-values")?,
        watermark: time("watermark"),
        horizon: time("horizon"),
        day_duplicates: get(properties, "day-duplicates").unwrap_or(0),
        day_conflicts: get(properties, "day-id-conflicts").unwrap_or(0),
    };
    let seal = Seal {
        snapshot: get(properties, "snapshot")?,
        sequence_number: get(properties, "sequence-number")?,
        columns: get(properties, "columns")?,
    };
    Ok((stamp, seal))
}
