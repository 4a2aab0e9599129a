//! What a source hands over: records, where each came from, and the positions they use up.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use uuid::Uuid;

use crate::segment::Place;
use crate::time::Micros;

/// A place in a shard. Positions compare as bytes, because Kinesis numbers have up to 129 digits.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(pub Vec<u8>);

impl From<u64> for Position {
    fn from(offset: u64) -> Self {
        Self(offset.to_be_bytes().to_vec())
    }
}

impl Position {
    pub fn offset(&self) -> Option<u64> {
        Some(u64::from_be_bytes(self.0.as_slice().try_into().ok()?))
    }
}

/// The positions of a shard above `after`, up to and including `last`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceRange {
    pub shard: String,
    pub after: Position,
    pub last: Position,
}

/// What a reader of JSON text must remember to carry on from some point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Framing {
    pub lines_before: u64,
    pub in_array: bool,
    /// Within a record too large to hold, which began at this indentation.
    pub oversize_indent: Option<u32>,
}

/// Proof that the first `length` bytes of some file are stored, whatever its name is now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileMark {
    /// A hash of the file's first record, by which marks are looked up.
    pub head: i64,
    pub length: u64,
    pub hash: u128,
    /// The same for all marks from one pass over one file.
    pub reading: Uuid,
    /// That pass knew the marks of this head up to this place. The ledger refuses the mark if another
    /// writer has filed one since, because both may be reading the same text.
    pub knew_up_to: Place,
    pub framing: Framing,
    /// No record followed when the file was read.
    pub at_end: bool,
    /// The last record was cut off by the end of the file, and may yet be completed.
    pub torn: bool,
    /// Some record so far was an event.
    pub has_events: bool,
    /// The field flags that the file was read with.
    pub flags: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub start: u32,
    pub end: u32,
    /// This is one part of a record too large to hold at once.
    pub is_fragment: bool,
}

/// Which source, and which line or offset of it, each record of a batch came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origins {
    sources: Vec<String>,
    runs: Vec<OriginRun>,
}

/// Records from `first_record` on have consecutive positions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct OriginRun {
    first_record: u32,
    source: u32,
    position: u64,
}

impl Origins {
    /// Later records come from `source`.
    pub fn begin(&mut self, source: &str) {
        if self.sources.last().is_none_or(|last| last != source) {
            self.sources.push(source.to_owned());
        }
    }

    #[inline]
    fn push(&mut self, record: u32, position: u64) {
        let source = self.sources.len() as u32 - 1;
        let continues = |run: &OriginRun| {
            run.source == source && run.position + u64::from(record - run.first_record) == position
        };
        if !self.runs.last().is_some_and(continues) {
            self.runs.push(OriginRun { first_record: record, source, position });
        }
    }

    pub fn of(&self, record: u32) -> (&str, u64) {
        let run = &self.runs[self.runs.partition_point(|run| run.first_record <= record) - 1];
        (&self.sources[run.source as usize], run.position + u64::from(record - run.first_record))
    }
}

/// A stretch of one source within a batch.
#[derive(Clone, Debug)]
pub struct Piece {
    /// The source's own number for the file or shard, by which counts come back to it.
    pub input: usize,
    pub records: Range<u32>,
    /// A log has a range and a file a mark; a source that cannot be read twice has neither.
    pub range: Option<SourceRange>,
    pub mark: Option<FileMark>,
}

/// Everything that one checkpoint stores.
#[derive(Debug, Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    pub records: Vec<Record>,
    pub origins: Origins,
    pub pieces: Vec<Piece>,
    pub arrived_at: Micros,
}

impl Batch {
    #[inline]
    pub fn push(&mut self, span: Range<usize>, position: u64, is_fragment: bool) {
        self.origins.push(self.records.len() as u32, position);
        self.records.push(Record { start: span.start as u32, end: span.end as u32, is_fragment });
    }

    /// Forgets the records from `count` on.
    pub fn truncate(&mut self, count: u32) {
        self.records.truncate(count as usize);
        self.origins.runs.retain(|run| run.first_record < count);
    }

    #[inline]
    pub fn record(&self, index: u32) -> &[u8] {
        self.text(self.records[index as usize])
    }

    #[inline]
    pub fn text(&self, record: Record) -> &[u8] {
        &self.bytes[record.start as usize..record.end as usize]
    }
}
