//! Skips row groups and pages by the bounds of nested fields, which DataFusion does only for plain columns.

use datafusion::datasource::physical_plan::parquet::ParquetAccessPlan;
use freshet_model::schema::Field;
use itertools::Itertools;
use parquet::arrow::arrow_reader::RowSelector;
use parquet::file::metadata::ParquetMetaData;

use crate::bounds::Bounds;
use crate::prune::{Condition, may_match};

pub fn access_plan(footer: &ParquetMetaData, conditions: &[&Condition]) -> ParquetAccessPlan {
    let (groups, columns) = (footer.row_groups(), footer.file_metadata().schema_descr().columns());
    let position = |field: &Field| {
        let ids = columns.iter().map(|column| column.self_type().get_basic_info());
        ids.into_iter().position(|info| info.has_id() && info.id() == field.id)
    };
    let rows = groups.iter().map(|group| Some(group.num_rows() as u64)).collect_vec();
    let of_chunk = |field: &Field, group: usize| {
        position(field)
            .map(|column| Bounds::of_chunk(field, groups[group].column(column)))
            .unwrap_or_default()
    };

    let mut plan = ParquetAccessPlan::new_all(groups.len());
    for (group, matches) in may_match(conditions.iter().copied(), &rows, &of_chunk).into_iter().enumerate() {
        if !matches {
            plan.skip(group);
            continue;
        }
        // Columns break into pages at different rows, so only a condition on one column can use them.
        for condition in conditions {
            let Some(column) = condition.fields.values().exactly_one().ok().and_then(position) else {
                continue;
            };
            let Some((bounds, offsets)) = footer.column_index().zip(footer.offset_index()) else { continue };
            let Some((bounds, offsets)) = bounds[group].get(column).zip(offsets[group].get(column)) else {
                continue;
            };
            let starts = offsets
                .page_locations()
                .iter()
                .map(|page| page.first_row_index)
                .chain([groups[group].num_rows()]);
            let rows = starts.tuple_windows().map(|(start, end)| Some((end - start) as u64)).collect_vec();
            let pages = may_match([*condition], &rows, &|field, page| Bounds::of_page(field, bounds, page));
            if pages.contains(&false) {
                let selectors = rows
                    .iter()
                    .flatten()
                    .zip(pages)
                    .map(|(&rows, matches)| RowSelector { row_count: rows as usize, skip: !matches });
                plan.scan_selection(group, selectors.collect());
            }
        }
    }
    plan
}
