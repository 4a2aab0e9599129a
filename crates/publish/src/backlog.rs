//! What is committed but not yet published, by table, and which tables are due.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;
use freshet_ledger::{Ledger, Published, SegmentRow, TableRow};
use freshet_model::env::made_at;
use freshet_model::limits::Budget;
use freshet_model::segment::Place;
use freshet_model::table::TableId;
use freshet_model::time::{Micros, SECOND};

use crate::group::Job;
use crate::slices::{Segment, SliceRef};

/// Leaves time for the publish itself within the promised minute.
const MAX_WAIT: Micros = 45 * SECOND;
/// About what fills a file once it is compressed.
const FULL_BYTES: u64 = 512 << 20;
const TABLES_PER_GROUP: usize = 128;
const SEGMENTS_PER_READ: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    Publishing,
    /// Its slices are not held in memory, and their segments are not let go.
    Stopped,
}

struct Queue {
    row: TableRow,
    state: State,
    slices: VecDeque<SliceRef>,
    rows: usize,
    bytes: u64,
}

/// What a segment is still needed for.
#[derive(Default)]
struct Hold {
    slices: usize,
    by_stopped_table: bool,
}

pub struct Backlog {
    budget: Budget,
    epoch: i64,
    /// Every segment up to here has been taken in.
    pub tailed: Place,
    /// Tables with anything unpublished up to here are due, however little it is.
    pub flush_to: Place,
    queues: BTreeMap<TableId, Queue>,
    holds: BTreeMap<Place, Hold>,
    slice_count: usize,
}

/// Segments that no waiting table needs.
#[derive(Default)]
pub struct Unheld {
    pub free: Vec<Place>,
    pub kept_for_stopped_tables: Vec<Place>,
}

impl Unheld {
    pub fn is_empty(&self) -> bool {
        self.free.is_empty() && self.kept_for_stopped_tables.is_empty()
    }
}

impl Backlog {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            epoch: -1,
            tailed: 0,
            flush_to: 0,
            queues: BTreeMap::new(),
            holds: BTreeMap::new(),
            slice_count: 0,
        }
    }

    /// Takes in new segments as far as memory allows.
    pub async fn tail(&mut self, ledger: &Ledger) -> Result<()> {
        loop {
            let last = ledger.last_place().await?;
            let is_full = self.slice_count >= self.budget.backlog_slices;
            let segments = if is_full {
                Vec::new()
            } else {
                ledger.segments_after(self.tailed, SEGMENTS_PER_READ).await?
            };
            // Read second, so that no slice is newer than its table's schema.
            for row in ledger.tables_since(self.epoch).await? {
                self.update(row);
            }
            let has_more = segments.len() == SEGMENTS_PER_READ;
            segments.into_iter().for_each(|segment| self.take_in(segment));
            if self.slice_count >= self.budget.backlog_slices * 3 / 4 && !self.is_flushing() {
                self.flush_to = self.flush_to.max(self.tailed);
            }
            if !has_more {
                self.tailed = if is_full { self.tailed } else { self.tailed.max(last) };
                return Ok(());
            }
        }
    }

    fn update(&mut self, row: TableRow) {
        let (id, published) = (row.def.id, if row.is_dropped { Place::MAX } else { row.published });
        self.epoch = row.epoch;
        let new =
            || Queue { row: row.clone(), state: State::Waiting, slices: VecDeque::new(), rows: 0, bytes: 0 };
        let queue = self.queues.entry(id).or_insert_with(new);
        queue.row = TableRow { published: queue.row.published.max(row.published), ..row };
        self.let_go(id, published, false);
    }

    fn take_in(&mut self, SegmentRow { place, id, writer, object, directory }: SegmentRow) {
        let (segment, hold) =
            (Arc::new(Segment { place, id, writer, object }), self.holds.entry(place).or_default());
        for entry in directory {
            let queue =
                self.queues.get_mut(&entry.table).expect("a table is agreed before a segment uses it");
            if queue.row.is_dropped || place <= queue.row.published {
                continue;
            }
            if queue.state == State::Stopped {
                hold.by_stopped_table = true;
                continue;
            }
            queue.slices.push_back(SliceRef { segment: segment.clone(), entry, bytes: None });
            queue.rows += entry.rows as usize;
            queue.bytes += entry.stored_bytes();
            hold.slices += 1;
            self.slice_count += 1;
        }
        self.tailed = place;
    }

    fn let_go(&mut self, table: TableId, up_to: Place, is_stopped: bool) {
        let Some(queue) = self.queues.get_mut(&table) else { return };
        while let Some(SliceRef { segment, entry, .. }) =
            queue.slices.pop_front_if(|slice| slice.segment.place <= up_to)
        {
            queue.rows -= entry.rows as usize;
            queue.bytes -= entry.stored_bytes();
            self.slice_count -= 1;
            let hold = self.holds.entry(segment.place).or_default();
            hold.slices -= 1;
            hold.by_stopped_table |= is_stopped;
        }
        queue.slices.shrink_to(2 * queue.slices.len());
    }

    /// Whether some table still has something to publish up to `flush_to`.
    pub fn is_flushing(&self) -> bool {
        self.holds.range(..=self.flush_to).any(|(_, hold)| hold.slices > 0)
    }

    /// Whether sources should wait, so that the backlog on storage stays in proportion to memory.
    pub fn is_behind(&self) -> bool {
        let is_far_behind =
            |queue: &Queue| queue.rows > 2 * self.budget.publish_rows || queue.bytes > 2 * FULL_BYTES;
        self.slice_count >= self.budget.backlog_slices || self.queues.values().any(is_far_behind)
    }

    /// One heavy table, or as many light ones as can be read at once. They count as publishing from now on.
    pub fn next_group(&mut self, now: Micros) -> Vec<Job> {
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        // Once one light table has waited long enough, all go: they share segments.
        let oldest = self
            .queues
            .values()
            .filter(|queue| queue.state == State::Waiting)
            .filter_map(|queue| queue.slices.front());
        if oldest.map(|slice| made_at(slice.segment.id)).min().is_some_and(|since| now - since >= MAX_WAIT) {
            self.flush_to = self.flush_to.max(self.tailed);
        }
        for queue in self.queues.values_mut().filter(|queue| queue.state == State::Waiting) {
            let is_full = queue.rows >= self.budget.publish_rows || queue.bytes >= FULL_BYTES;
            if !is_full && queue.slices.front().is_none_or(|first| first.segment.place > self.flush_to) {
                continue;
            }
            bytes += queue.bytes;
            if !jobs.is_empty() && (jobs.len() == TABLES_PER_GROUP || bytes > self.budget.part_bytes as u64) {
                break;
            }
            queue.state = State::Publishing;
            jobs.push(Job {
                row: queue.row.clone(),
                slices: whole_segments(&queue.slices, self.budget.publish_rows),
            });
        }
        jobs
    }

    pub fn published(&mut self, news: &Published) {
        if let Some(queue) = self.queues.get_mut(&news.table) {
            (queue.row.published, queue.row.bytes, queue.state) =
                (queue.row.published.max(news.place), news.bytes, State::Waiting);
        }
        self.let_go(news.table, news.place, false);
    }

    pub fn retry(&mut self, table: TableId) {
        self.queues.entry(table).and_modify(|queue| queue.state = State::Waiting);
    }

    pub fn is_dropped(&self, table: TableId) -> bool {
        self.queues.get(&table).is_none_or(|queue| queue.row.is_dropped)
    }

    pub fn stop(&mut self, table: TableId) {
        self.queues.entry(table).and_modify(|queue| queue.state = State::Stopped);
        self.let_go(table, Place::MAX, true);
    }

    pub fn take_unheld(&mut self) -> Unheld {
        let mut unheld = Unheld::default();
        for (place, hold) in self.holds.extract_if(.., |_, hold| hold.slices == 0) {
            if hold.by_stopped_table {
                unheld.kept_for_stopped_tables.push(place)
            } else {
                unheld.free.push(place)
            }
        }
        unheld
    }
}

/// The first slices, up to the end of the segment in which they reach about `rows`.
fn whole_segments(slices: &VecDeque<SliceRef>, rows: usize) -> Vec<SliceRef> {
    let (mut taken, mut total) = (Vec::<SliceRef>::new(), 0);
    for slice in slices {
        if total >= rows && taken.last().is_some_and(|last| last.segment.place < slice.segment.place) {
            break;
        }
        total += slice.entry.rows as usize;
        taken.push(slice.clone());
    }
    taken
}
