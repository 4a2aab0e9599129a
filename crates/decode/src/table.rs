//! One type's records of a batch, decoded into slices under a schema that grows to fit them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_model::batch::{Batch, Record};
use freshet_model::dead_letter::{Reason, Rejection};
use freshet_model::envelope::KeyFields;
use freshet_model::limits::Limits;
use freshet_model::schema::{ROOT_ID, Schema};
use freshet_model::segment::{IdHash, NO_ID, RowKey, hash_id};
use freshet_model::time::{Micros, QUERYABLE, TimeReader, hour_of};
use freshet_model::wire::Wire;

use crate::admit::Admission;
use crate::binary::{Bindings, Tape, Token, fill_row, push_text, to_json};
use crate::json::{Flaw, text_of};
use crate::learn::{Learner, Lesson, fixes_a_type};
use crate::lookup::{find, hash_id_value, is_well_formed};
use crate::plan::Plan;
use crate::registry::KnownTable;
use crate::rescue;
use crate::row::{MAX_CELLS, write_row};
use crate::rules::Rules;
use crate::senders::{Sender, Senders};
use crate::slice::{Rows, Slice};
use crate::strict;

/// A slice ends after this much input, so that its columns stay in the processor's cache.
pub const SLICE_BYTES: usize = 4 << 20;
const WARMED_AT_ONCE: usize = 16;
const PATH_BYTES_PER_BYTE: usize = 32;
const PATHS_COUNTED: usize = 8;

/// What decoding saw in some rows.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub events: u64,
    pub without_id: u64,
    pub without_time: u64,
    pub rescued_values: u64,
    /// How many of the rescued values are only `[]` or `{}`, for which no column exists yet.
    pub rescued_empties: u64,
    /// Counts for the first few paths with other rescued values.
    pub rescued_paths: BTreeMap<String, u64>,
    pub times: Option<(Micros, Micros)>,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.events += other.events;
        self.without_id += other.without_id;
        self.without_time += other.without_time;
        self.rescued_values += other.rescued_values;
        self.rescued_empties += other.rescued_empties;
        other.rescued_paths.iter().for_each(|(path, count)| self.count_path(path, *count));
        other.times.into_iter().for_each(|(first, last)| self.cover(first, last));
    }

    fn cover(&mut self, first: Micros, last: Micros) {
        self.times = Some(self.times.map_or((first, last), |(min, max)| (min.min(first), max.max(last))));
    }

    fn count_path(&mut self, path: &str, count: u64) {
        if let Some(total) = self.rescued_paths.get_mut(path) {
            *total += count;
        } else if self.rescued_paths.len() < PATHS_COUNTED {
            self.rescued_paths.insert(path.to_owned(), count);
        }
    }
}

/// A binary event, or a record that is known to be UTF-8 and to start like an object.
#[derive(Clone, Copy)]
pub(crate) struct Routed {
    pub index: u32,
    pub span: Record,
    pub content: u64,
}

pub struct TableRows {
    /// The agreed table that decoding started from, if there was one.
    pub base: Option<Arc<KnownTable>>,
    pub keys: KeyFields,
    /// Present if the rows need more than the agreed schema.
    pub grown_schema: Option<Schema>,
    pub slices: Vec<Slice>,
    pub rejected: Vec<(u32, Rejection)>,
    pub tally: Tally,
    pub first_without_time: Option<u32>,
    /// Where the schemas came from that the table is seeing for the first time.
    pub admitted: Vec<String>,
    /// Each row's record and event time, if the batch has arrival times.
    pub(crate) times: Vec<(u32, Micros)>,
}

/// What one type's records are decoded with.
pub(crate) struct Job<'a> {
    pub batch: &'a Batch,
    pub senders: &'a Senders,
    pub rules: &'a Rules,
    pub keys: KeyFields,
    pub is_strict: bool,
    pub admission: Admission,
}

/// The slice being filled.
#[derive(Default)]
struct Draft {
    keys: Vec<RowKey>,
    text_bytes: usize,
    tally: Tally,
    rejected: Vec<(u32, Rejection)>,
    first_without_time: Option<u32>,
    times: Vec<(u32, Micros)>,
}

enum Outcome {
    Stored,
    /// The record needs this schema. If it splits a key, earlier records must not see the change.
    Needs {
        schema: Schema,
        splits_a_key: bool,
    },
}

struct TableDecoder<'a> {
    batch: &'a Batch,
    limits: &'a Limits,
    job: Job<'a>,
    tape: Tape<'a>,
    bindings: Bindings,
    /// Holds the spelling of one value.
    text: Vec<u8>,
    done: TableRows,
    plan: Arc<Plan>,
    rows: Rows,
    draft: Draft,
    times: TimeReader,
}

impl TableRows {
    pub(crate) fn decode(mut job: Job<'_>, mut records: &[Routed], base: Option<Arc<KnownTable>>) -> Self {
        let (tally, slices, rejected, times, tape, bindings, text) = Default::default();
        let grown_schema = job.admission.schema.take().or_else(|| base.is_none().then(Schema::default));
        let (keys, admitted) = (job.keys.clone(), std::mem::take(&mut job.admission.origins));
        let done = Self {
            base,
            keys,
            grown_schema,
            slices,
            rejected,
            tally,
            first_without_time: None,
            admitted,
            times,
        };
        let agreed = done.base.as_ref().filter(|_| done.grown_schema.is_none());
        let plan = agreed.map_or_else(|| Arc::new(Plan::new(done.schema(), &done.keys)), |base| base.plan());
        let rows = Rows::new(done.schema(), records.len());
        let draft = Draft { keys: Vec::with_capacity(records.len().min(1 << 14)), ..Draft::default() };
        let (batch, limits) = (job.batch, &job.rules.limits);
        let mut decoder = TableDecoder {
            batch,
            limits,
            job,
            tape,
            bindings,
            text,
            done,
            plan,
            rows,
            draft,
            times: TimeReader::default(),
        };
        while !records.is_empty() {
            records = &records[decoder.fill_slice(records)..];
            decoder.close_slice();
        }
        decoder.done
    }

    pub(crate) fn reject_all(&mut self, records: &[Routed], rejection: &Rejection) {
        (self.grown_schema, self.slices, self.tally, self.times) = Default::default();
        self.rejected = records.iter().map(|record| (record.index, rejection.clone())).collect();
    }

    fn schema(&self) -> &Schema {
        let agreed = self.base.as_ref().map(|base| &base.def.schema);
        self.grown_schema.as_ref().or(agreed).expect("a new table starts with a schema of its own")
    }
}

impl<'a> TableDecoder<'a> {
    /// Decodes records until the slice is full, and returns how many it took.
    ///
    /// A change of schema empties the slice. Decoding goes on, to learn what else is new, and then
    /// starts over, so that many changes cost one more pass.
    fn fill_slice(&mut self, records: &[Routed]) -> usize {
        loop {
            let (mut next, mut is_whole) = (0, true);
            while next < records.len() && self.draft.text_bytes < SLICE_BYTES {
                if next % WARMED_AT_ONCE == 0 {
                    self.warm(&records[next..]);
                }
                let count = self.rows.count();
                match self.append(records[next]) {
                    Ok(Outcome::Stored) => next += 1,
                    Ok(Outcome::Needs { splits_a_key: true, .. }) if next > 0 => {
                        self.rows.truncate(count);
                        break;
                    }
                    Ok(Outcome::Needs { schema, .. }) => {
                        (self.plan, self.bindings) =
                            (Arc::new(Plan::new(&schema, &self.done.keys)), Bindings::default());
                        (self.rows, self.draft) = (Rows::new(&schema, 0), Draft::default());
                        self.done.grown_schema = Some(schema);
                        is_whole &= next == 0;
                    }
                    Err(rejection) => {
                        self.rows.truncate(count);
                        self.draft.rejected.push((records[next].index, rejection));
                        next += 1;
                    }
                }
            }
            if is_whole {
                return next;
            }
            self.rows.truncate(0);
            self.draft = Draft::default();
        }
    }

    /// One type's records lie scattered over the batch. Touching several together lets their trips
    /// to memory overlap.
    fn warm(&self, records: &[Routed]) {
        let lines = records
            .iter()
            .take(WARMED_AT_ONCE)
            .flat_map(|record| self.batch.text(record.span).iter().step_by(64).take(16));
        std::hint::black_box(lines.fold(0, |sum, byte| sum ^ byte));
    }

    fn close_slice(&mut self) {
        let Draft { mut keys, tally, rejected, first_without_time, times, .. } =
            std::mem::take(&mut self.draft);
        if !keys.is_empty() {
            self.done.slices.push(self.rows.take_slice(&keys));
        }
        self.done.tally.add(&tally);
        self.done.rejected.extend(rejected);
        self.done.times.extend(times);
        self.done.first_without_time = self.done.first_without_time.or(first_without_time);
        keys.clear();
        self.draft.keys = keys;
    }

    fn append(&mut self, routed: Routed) -> Result<Outcome, Rejection> {
        let (record, senders) = (self.batch.text(routed.span), self.job.senders);
        let Some(Sender { wire: Some(wire), header, is_text, .. }) = senders.of(routed.index) else {
            return self.append_json(routed, record);
        };
        if let Some(refusal) = self.job.admission.refused.get(&wire.fingerprint) {
            return Err(refusal.clone());
        }
        if *is_text {
            self.append_json(routed, record)
        } else {
            self.append_binary(routed, wire, &record[*header..])
        }
    }

    fn append_binary(
        &mut self,
        routed: Routed,
        wire: &'a Wire,
        message: &'a [u8],
    ) -> Result<Outcome, Rejection> {
        self.tape.read(wire, message, self.limits.depth).map_err(|fault| fault.explain(wire, self.limits))?;
        let slot = self.rows.count();
        if let Some(keys) = fill_row(
            &self.tape.tokens,
            &self.plan.root,
            &mut self.rows.fields,
            slot,
            self.job.is_strict,
            &mut self.bindings,
        ) && let Some(time) = self.time_of(keys.time)
        {
            let id = hash_id(spelled(keys.id, &mut self.text));
            self.finish_row(routed, slot, id, time, message.len() + 8 * self.tape.tokens.len());
            return Ok(Outcome::Stored);
        }
        self.rows.truncate(slot);
        let mut json = Vec::new();
        to_json(&mut &self.tape.tokens[..], true, &mut json);
        self.append_json(routed, &json)
    }

    /// None if it is a bad time.
    fn time_of(&mut self, token: Token<'_>) -> Option<Option<Micros>> {
        match token {
            Token::Null => Some(None),
            Token::Time(time) => QUERYABLE.contains(&time).then_some(Some(time)),
            other => self.times.read(spelled(other, &mut self.text)).ok().map(Some),
        }
    }

    fn append_json(&mut self, routed: Routed, record: &[u8]) -> Result<Outcome, Rejection> {
        if self.job.is_strict && self.done.schema().contract.is_some() && is_well_formed(record) {
            strict::check(&self.plan.root, record, &self.job.rules.envelope.type_field)?;
        }
        let slot = self.rows.count();
        let mut found =
            write_row(record, &self.plan.root, &mut self.rows.fields, slot, self.limits.depth, MAX_CELLS)
                .map_err(|flaw| explain(flaw, record, self.limits))?;
        if !found.rescued.is_empty() {
            // The key fields may lie within something that has no column.
            found.id = found.id.or_else(|| find(record, &self.done.keys.id_field));
            found.time = found.time.or_else(|| find(record, &self.done.keys.time_field));
        }
        let time = found.time.map(|json| self.read_time(json)).transpose()?;
        if (!found.lessons.is_empty() || self.plan.time_path.is_empty())
            && let Some(outcome) = self.learn(&found.lessons)
        {
            return Ok(outcome);
        }

        if rescue::path_bytes(&found.rescued)
            > (PATH_BYTES_PER_BYTE * record.len() + (64 << 10)).min(256 << 20)
        {
            return Err(Rejection::new(Reason::TooLarge, "the paths of its rescued values would dwarf it"));
        }
        if !found.rescued.is_empty() {
            if self.job.is_strict {
                strict::check_rescued(&found.rescued)?;
            }
            self.rows.rescued.push_bytes(slot, &rescue::to_json(&found.rescued));
            let tally = &mut self.draft.tally;
            for value in &found.rescued {
                tally.rescued_values += 1;
                if fixes_a_type(value.json) {
                    tally.count_path(&value.path(), 1)
                } else {
                    tally.rescued_empties += 1
                }
            }
        }
        self.finish_row(routed, slot, hash_id_value(found.id), time, record.len());
        Ok(Outcome::Stored)
    }

    #[inline(always)]
    fn finish_row(
        &mut self,
        Routed { index, content, .. }: Routed,
        slot: usize,
        id: IdHash,
        time: Option<Micros>,
        text_bytes: usize,
    ) {
        if time.is_none() {
            self.draft.tally.without_time += 1;
            self.draft.first_without_time.get_or_insert(index);
        }
        let time = time.unwrap_or_else(|| self.batch.arrival(index));
        if !self.batch.arrivals.is_empty() {
            self.draft.times.push((index, time));
        }
        self.rows.set_time(&self.plan.time_path, slot, time);
        let tally = &mut self.draft.tally;
        tally.events += 1;
        tally.without_id += u64::from(id == NO_ID);
        tally.cover(time, time);
        self.draft.keys.push(RowKey { id, content, hour: hour_of(time), record: index });
        self.draft.text_bytes += text_bytes;
    }

    fn read_time(&mut self, json: &[u8]) -> Result<Micros, Rejection> {
        self.times.read(&text_of(json).unwrap_or_default()).map_err(|problem| {
            let shown: String = String::from_utf8_lossy(json).chars().take(80).collect();
            Rejection::new(
                Reason::BadTime,
                format!("{} is {shown}, which is {problem}", self.done.keys.time_field),
            )
        })
    }

    #[cold]
    fn learn(&self, lessons: &[Lesson<'_>]) -> Option<Outcome> {
        let too_large = self.done.base.as_ref().filter(|base| !base.may_restitch);
        let mut learner = Learner {
            schema: Cow::Borrowed(self.done.schema()),
            free_columns: self.limits.columns.saturating_sub(self.plan.leaf_count),
            frozen_up_to: too_large.map_or(ROOT_ID, |base| base.def.schema.last_id),
            split_a_key: false,
        };
        lessons.iter().for_each(|lesson| learner.learn(lesson));
        if self.plan.time_path.is_empty() {
            learner.add_event_time(&self.done.keys.time_field);
        }
        match learner.schema {
            Cow::Owned(schema) if schema != *self.done.schema() => {
                Some(Outcome::Needs { schema, splits_a_key: learner.split_a_key })
            }
            _ => None,
        }
    }
}

fn spelled<'t>(token: Token<'t>, room: &'t mut Vec<u8>) -> &'t [u8] {
    if let Token::Text(text) = token {
        return text;
    }
    room.clear();
    push_text(token, room);
    room
}

#[cold]
fn invalid_utf8(record: &[u8]) -> Rejection {
    let at = str::from_utf8(record).map_or_else(|error| error.valid_up_to(), str::len);
    Rejection::new(Reason::InvalidUtf8, format!("byte {} of the record is not UTF-8", at + 1))
}

/// Says what is wrong with a record that is not a well-formed object within the limits.
#[cold]
pub(crate) fn explain(flaw: Flaw, record: &[u8], limits: &Limits) -> Rejection {
    match flaw {
        Flaw::TooDeep => Rejection::new(
            Reason::TooDeep,
            format!("more than {} levels of nesting (limits.depth)", limits.depth),
        ),
        Flaw::TooManyCells => {
            Rejection::new(Reason::TooLarge, format!("its arrays would fill more than {MAX_CELLS} cells"))
        }
        Flaw::Syntax if str::from_utf8(record).is_err() => invalid_utf8(record),
        Flaw::Syntax => match serde_json::from_slice::<serde::de::IgnoredAny>(record) {
            Err(error) => Rejection::new(Reason::InvalidJson, error.to_string()),
            Ok(_) if record.starts_with(b"{") => {
                Rejection::new(Reason::InvalidJson, "a key holds half of a surrogate pair")
            }
            Ok(_) => Rejection::new(Reason::NotAnObject, "an event is a JSON object"),
        },
    }
}
