//! The files that other engines read, and how they stay few.

use std::fs::File;
use std::sync::Arc;

use freshet_model::time::HOUR;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ParquetMetaDataReader;
use serde_json::json;

use crate::crashes::{TestEnv, ingest};
use crate::support::*;

#[test]
fn parquet_has_zstd_field_ids_a_page_index_and_encodings_that_suit() {
    let sandbox = Sandbox::new();
    sandbox.load(lines(
        (0..1000)
            .map(|n| event(format!("id{n}"), json!({ "n": n, "o": { "city": (["x", "y"].get(n % 3)) } }))),
    ));
    let footer = ParquetMetaDataReader::new()
        .parse_and_finish(&File::open(&sandbox.stored(".parquet")[0]).unwrap())
        .unwrap();
    let columns = footer.row_group(0).columns();
    for column in columns {
        assert!(matches!(column.compression(), Compression::ZSTD(_)));
        assert!(column.column_descr().self_type().get_basic_info().has_id());
        assert!(column.column_index_offset().is_some() && column.offset_index_offset().is_some());
    }
    for (path, encoding) in [
        ("event_id", Encoding::DELTA_LENGTH_BYTE_ARRAY),
        ("n", Encoding::DELTA_BINARY_PACKED),
        ("o.city", Encoding::RLE_DICTIONARY),
    ] {
        let column = columns.iter().find(|column| column.column_path().string() == path).unwrap();
        assert!(column.encodings().any(|used| used == encoding), "{path}");
    }
}

#[test]
fn a_commit_of_thousands_of_files_has_several_manifests_and_all_its_rows() {
    let sandbox = Sandbox::new();
    sandbox.write("a", lines((0..2100).map(|n| event(n, json!({ "occurred_at": TEN - 3600 * n })))));
    sandbox.ingest("a");
    assert_eq!(sandbox.stored("-m1.avro").len(), 1);
    assert_eq!(sandbox.number("select count(*) from published.t"), 2100);
}

#[test]
fn metadata_levels_off_and_replaced_files_go_once_no_query_needs_them() {
    let (sandbox, env) = (Sandbox::new(), Arc::new(TestEnv::default()));
    for n in 0..90 {
        sandbox
            .write("a", lines([event(n, json!({ "n": n, "v": if n < 5 { json!(1) } else { json!(0.5) } }))]));
        ingest(&sandbox, "a", env.clone()).unwrap();
        if n == 30 {
            // Five files were restitched into one, and are still there.
            assert_eq!(sandbox.stored(".parquet").len(), 32);
            env.clock_shift.store(2 * HOUR, std::sync::atomic::Ordering::SeqCst);
        }
    }
    sandbox.assert_holds(0..90);
    assert_eq!(
        (sandbox.stored(".parquet").len(), sandbox.number("select files from system.tables")),
        (86, 86)
    );
    assert_eq!(sandbox.stored("metadata.json").len(), 11);
    assert!((20..=24).contains(&sandbox.stored("snap-").len()));
    assert!(sandbox.stored("-m0.avro").len() <= 40);
    assert!(sandbox.stored("ids/").len() <= 14);
    assert!(sandbox.stored("segments/").is_empty());
}
