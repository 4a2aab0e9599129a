//! Fits stored rows to columns that have been restitched since.
//!
//! Each row is spelled as an event again, `_rescued` included, and decoded under today's schema. So a
//! mended row is what the event would make of it now, and a value that fits no longer is rescued.

use std::ops::Range;

use anyhow::{Context, Result};
use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use freshet_model::envelope::KeyFields;
use freshet_model::schema::{Field, Schema, position_of};
use freshet_model::table::TableDef;
use freshet_model::time::parse_time;
use freshet_model::wire::{Encoding, Wire};
use itertools::Itertools;

use crate::binary::{name_fields, numbered_member};
use crate::json::{members, text_of};
use crate::lookup::SAFE_DEPTH;
use crate::plan::Plan;
use crate::rebuild::rebuild_event;
use crate::rescue::{self, PathStep};
use crate::row::write_row;
use crate::slice::Rows;

/// Arrow gives each null a slot, so the rows of a wide table are taken a few at a time.
const CELLS_AT_ONCE: usize = 1 << 20;

pub struct Mender {
    old: Schema,
    new: Schema,
    keys: KeyFields,
    /// What [`Self::mend`] takes and gives.
    pub from: SchemaRef,
    to: SchemaRef,
}

fn is_retyped(old: &Field, new: &Field) -> bool {
    old.id != new.id
        || old.kind.children().iter().zip(new.kind.children()).any(|(old, new)| is_retyped(old, new))
}

impl Mender {
    /// None if rows that were stored under `version` need no mending.
    pub fn new(def: &TableDef, version: u32) -> Option<Self> {
        let (old, new) = (def.schema.as_of(version)?, def.schema.clone());
        Some(Self { from: old.to_arrow(), to: new.to_arrow(), old, new, keys: def.keys.clone() })
    }

    /// Only the columns that were retyped, or that some rescued value belongs to, are touched.
    pub fn mend(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (last, mut columns) = (self.new.fields.len(), batch.columns().to_vec());
        let mut is_touched =
            self.old.fields.iter().zip(&self.new.fields).map(|(old, new)| is_retyped(old, new)).collect_vec();
        let rescued = batch.column(last).as_string::<i32>();
        for path in
            rescued.iter().flatten().flat_map(|json| members(json.as_bytes())).map(|(path, _)| path).unique()
        {
            if let [PathStep::Key(key), ..] = &rescue::parse_path(&path)[..]
                && let Some(position) = position_of(
                    &self.new.fields,
                    self.wire()
                        .and_then(|wire| numbered_member(wire, 0, key))
                        .map_or(key, |member| &member.name),
                )
            {
                is_touched[position] = true;
            }
        }
        if is_touched.contains(&true) {
            let positions = is_touched.iter().positions(|is_touched| *is_touched).chain([last]).collect_vec();
            let [old, new] =
                [&self.old, &self.new].map(|schema| schema.only(|position, _| is_touched[position]));
            let mut rows = Rows::new(&new, batch.num_rows());
            self.write_again(&old, &Plan::new(&new, &self.keys), &batch.project(&positions)?, &mut rows)?;
            for (position, column) in positions.into_iter().zip(rows.into_arrow(&new.to_arrow())?.columns()) {
                columns[position] = column.clone();
            }
        }
        Ok(RecordBatch::try_new(self.to.clone(), columns)?)
    }

    /// Adds the `chosen` rows from the column section of a slice.
    pub fn load(&self, rows: &mut Rows, columns: &[u8], chosen: &[Range<usize>]) -> Result<()> {
        let (plan, most) = (Plan::new(&self.new, &self.keys), 1 + CELLS_AT_ONCE / self.old.leaf_count());
        for numbers in chosen.iter().cloned().flatten().collect_vec().chunks(most) {
            let (mut old, mut new) =
                (Rows::new(&self.old, numbers.len()), Rows::new(&self.new, numbers.len()));
            old.load(columns, &numbers.iter().map(|&number| number..number + 1).collect_vec())?;
            self.write_again(&self.old, &plan, &old.into_arrow(&self.from)?, &mut new)?;
            rows.load(&new.take_slice(&[]).bytes, std::slice::from_ref(&(0..numbers.len())))?;
        }
        Ok(())
    }

    fn wire(&self) -> Option<&Wire> {
        self.new.contract.as_ref()?.wire.as_deref().filter(|wire| wire.encoding == Encoding::Protobuf)
    }

    fn write_again(&self, old: &Schema, plan: &Plan, batch: &RecordBatch, rows: &mut Rows) -> Result<()> {
        for slot in 0..batch.column(0).len() {
            let mut event = rebuild_event(old, batch, slot).into_bytes();
            if let Some(wire) = self.wire().filter(|_| batch.column(old.fields.len()).is_valid(slot)) {
                name_fields(wire, 0, &std::mem::take(&mut event), &mut event);
            }
            let found = write_row(&event, &plan.root, &mut rows.fields, slot, SAFE_DEPTH, usize::MAX)
                .map_err(|flaw| anyhow::anyhow!("a stored row cannot take the new types: {flaw:?}"))?;
            if !plan.time_path.is_empty() {
                let time = found
                    .time
                    .and_then(text_of)
                    .and_then(|text| parse_time(str::from_utf8(&text).ok()?).ok());
                rows.set_time(&plan.time_path, slot, time.context("a stored row has no event time")?);
            }
            if !found.rescued.is_empty() {
                rows.rescued.push_bytes(slot, &rescue::to_json(&found.rescued));
            }
        }
        Ok(())
    }
}
