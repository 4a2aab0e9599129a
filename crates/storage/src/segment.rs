//! One checkpoint's object: a slice or more for each table, then a footer that describes them.
//!
//! Layout: `FSEG`, the format version (u32), the footer's range (2 × u64), slices by table, footer.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytes::Bytes;
use freshet_model::batch::{FileMark, Origins, SourceRange};
use freshet_model::segment::SliceEntry;
use object_store::PutPayload;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Path, Storage};

const MAGIC: &[u8; 8] = b"FSEG\x01\0\0\0";
const HEADER_BYTES: u64 = 24;
/// Smaller slices are copied together, to spare a write for each.
const OWN_WRITE_BYTES: usize = 256 << 10;
/// Reading over a smaller gap is cheaper than another request.
const READ_GAP_BYTES: u64 = 16 << 10;

pub fn folder() -> Path {
    "segments".into()
}

pub fn path(object: Uuid) -> Path {
    folder().join(object.to_string())
}

/// The objects on storage, whether or not the ledger holds them.
pub async fn list(storage: &Storage) -> Result<Vec<Uuid>> {
    let paths = storage.list(&folder()).await?;
    Ok(paths.iter().filter_map(|path| path.filename()?.parse().ok()).collect())
}

/// With the segments before it, enough to rebuild what the ledger knows of this one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Footer {
    pub id: Uuid,
    pub ranges: Vec<SourceRange>,
    pub marks: Vec<FileMark>,
    pub origins: Origins,
    /// Table definitions that this segment is the first to use, as JSON.
    pub new_tables: Vec<String>,
    pub directory: Vec<SliceEntry>,
}

/// Lays out the slices, and fills the footer's directory with where they went.
pub fn build(mut slices: Vec<(SliceEntry, Bytes)>, footer: &mut Footer) -> Result<PutPayload> {
    slices.sort_by_key(|(entry, _)| entry.table);
    let (entries, slices): (Vec<_>, Vec<_>) = slices.into_iter().unzip();
    let mut offset = HEADER_BYTES;
    footer.directory.clear();
    for (entry, bytes) in entries.into_iter().zip(&slices) {
        footer.directory.push(SliceEntry { offset, ..entry });
        offset += bytes.len() as u64;
    }
    let together = slices.chunk_by(|a, b| a.len().max(b.len()) < OWN_WRITE_BYTES);
    let chunks = together.map(|slices| {
        if let [one] = slices {
            one.clone()
        } else {
            slices.iter().map(Bytes::as_ref).collect::<Vec<_>>().concat().into()
        }
    });
    let described = postcard::to_stdvec(footer)?;
    let header = [*MAGIC, offset.to_le_bytes(), (offset + described.len() as u64).to_le_bytes()].concat();
    Ok([Bytes::from(header)].into_iter().chain(chunks).chain([described.into()]).collect())
}

pub async fn read_footer(storage: &Storage, object: Uuid) -> Result<Footer> {
    let path = path(object);
    let header = storage.get_range(&path, 0..HEADER_BYTES).await?;
    let [magic, start, end] = header.as_chunks::<8>().0 else {
        anyhow::bail!("segment {object} is cut short")
    };
    ensure!(magic == MAGIC, "segment {object} is damaged, or was written by a later version of Freshet");
    Ok(postcard::from_bytes(
        &storage.get_range(&path, u64::from_le_bytes(*start)..u64::from_le_bytes(*end)).await?,
    )?)
}

/// Reads ascending `ranges` of a segment, near neighbours in one request.
pub async fn read_ranges(storage: &Storage, object: Uuid, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
    let neighbours: Vec<_> = ranges.chunk_by(|a, b| b.start - a.end <= READ_GAP_BYTES).collect();
    let spans: Vec<_> =
        neighbours.iter().map(|ranges| ranges[0].start..ranges[ranges.len() - 1].end).collect();
    let mut pieces = Vec::with_capacity(ranges.len());
    for ((ranges, span), bytes) in
        neighbours.into_iter().zip(&spans).zip(storage.get_ranges(&path(object), &spans).await?)
    {
        ensure!(bytes.len() as u64 == span.end - span.start, "segment {object} is cut short");
        pieces.extend(ranges.iter().map(|range| {
            bytes.slice((range.start - span.start) as usize..(range.end - span.start) as usize)
        }));
    }
    Ok(pieces)
}

/// Stores the slices of `from` that `footer` lists as the object `to`. The footer then says where they went.
pub async fn copy(storage: &Storage, from: Uuid, to: Uuid, footer: &mut Footer) -> Result<()> {
    let ranges: Vec<_> = footer.directory.iter().map(|entry| entry.offset..entry.columns().end).collect();
    let pieces = read_ranges(storage, from, &ranges).await?;
    let slices = footer.directory.iter().copied().zip(pieces).collect();
    storage.put(&path(to), build(slices, footer)?).await
}
