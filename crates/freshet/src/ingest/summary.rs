//! What became of every record of one run.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use freshet_decode::Tally;
use freshet_ingest::{Receipt, Rejected};
use freshet_ledger::Dropped;
use freshet_model::dead_letter::Reason;
use freshet_model::envelope::Envelope;
use freshet_model::table::{TableDef, TableId};
use freshet_publish::Failure;
use freshet_sources::{FileOutcome, Input};
use itertools::Itertools;

#[derive(Default)]
pub struct Summary {
    pub records: u64,
    pub(super) envelope: Envelope,
    pub(super) inputs: Vec<InputSummary>,
    pub(super) tables: BTreeMap<TableId, TableSummary>,
    /// For each reason, how many records and the first of them.
    pub(super) rejected: BTreeMap<Reason, (u64, Rejected)>,
    pub(super) likely_time_fields: Vec<String>,
    pub(super) found_unpublished: bool,
    pub(super) elapsed: Duration,
    pub(super) errors: Vec<anyhow::Error>,
    pub(super) failures: Vec<Failure>,
}

pub(super) struct InputSummary {
    pub name: String,
    pub outcome: Option<FileOutcome>,
    has_events: bool,
    first_rejection: Option<String>,
}

pub(super) struct TableSummary {
    pub def: Arc<TableDef>,
    pub tally: Tally,
    pub dropped: Dropped,
}

impl TableSummary {
    pub fn rows(&self) -> u64 {
        self.tally.events - self.dropped.duplicates - self.dropped.conflicts
    }
}

impl Summary {
    pub(super) fn new(inputs: &[Input], envelope: Envelope) -> Self {
        let inputs = inputs.iter().map(|input| InputSummary {
            name: input.name(),
            outcome: None,
            has_events: false,
            first_rejection: None,
        });
        Self { inputs: inputs.collect(), envelope, ..Self::default() }
    }

    pub(super) fn add(&mut self, receipt: Receipt) {
        self.records += receipt.records;
        for table in receipt.tables {
            let new = || TableSummary {
                def: table.def.clone(),
                tally: Tally::default(),
                dropped: Dropped::default(),
            };
            let summary = self.tables.entry(table.def.id).or_insert_with(new);
            summary.tally.add(&table.tally);
            summary.def = table.def;
        }
        for rejected in receipt.rejected {
            let describe = || {
                format!(
                    "line {}: {}: {}",
                    rejected.position, rejected.rejection.reason, rejected.rejection.detail
                )
            };
            self.inputs[rejected.input].first_rejection.get_or_insert_with(describe);
            self.rejected.entry(rejected.rejection.reason).or_insert((0, rejected)).0 += 1;
        }
        receipt.inputs_with_events.into_iter().for_each(|input| self.inputs[input].has_events = true);
        if self.likely_time_fields.is_empty() {
            self.likely_time_fields = receipt.likely_time_fields;
        }
    }

    pub(super) fn set_outcomes(&mut self, outcomes: Vec<FileOutcome>) {
        self.inputs.iter_mut().zip(outcomes).for_each(|(input, outcome)| input.outcome = Some(outcome));
    }

    pub(super) fn set_dropped(&mut self, dropped: &HashMap<TableId, Dropped>) {
        self.tables
            .iter_mut()
            .for_each(|(id, table)| table.dropped = dropped.get(id).copied().unwrap_or_default());
    }

    pub fn rows(&self) -> u64 {
        self.tables.values().map(TableSummary::rows).sum()
    }

    pub fn duplicates(&self) -> u64 {
        self.tables.values().map(|table| table.dropped.duplicates).sum()
    }

    pub(super) fn conflicts(&self) -> u64 {
        self.tables.values().map(|table| table.dropped.conflicts).sum()
    }

    pub fn dead_letters(&self) -> u64 {
        self.conflicts() + self.rejected.values().map(|(count, _)| count).sum::<u64>()
    }

    /// Fails with everything that went wrong, each cause once.
    pub fn into_result(self) -> Result<()> {
        let of_inputs =
            self.inputs.iter().filter_map(|input| match (input.outcome.as_ref()?, &input.first_rejection) {
                (FileOutcome::Failed(error), _) => Some(format!("{error:#}")),
                (FileOutcome::Read { .. }, Some(first)) if !input.has_events => {
                    Some(format!("no record in {} is an event; {first}", input.name))
                }
                (FileOutcome::Skipped { has_events: false }, _) => {
                    Some(format!("no record in {} is an event; see `freshet dead-letters list`", input.name))
                }
                _ => None,
            });
        let of_tables = self
            .failures
            .iter()
            .map(|Failure { table, error }| format!("cannot publish table {}: {error:#}", table.name));
        // A full disk fails a thousand files with one cause, which ends each message.
        let shared = self.errors.iter().map(|error| format!("{error:#}")).chain(of_tables);
        let shared = shared.unique_by(|message| {
            let is_full = ["No space left", "disk is full", "disk I/O error"]
                .iter()
                .any(|words| message.contains(words));
            message.rsplit(": ").next().filter(|_| !is_full).map(str::to_owned)
        });
        let messages = of_inputs.chain(shared).collect_vec();
        let more =
            messages.len().checked_sub(10).filter(|&more| more > 0).map(|more| format!("and {more} more"));
        if messages.is_empty() {
            Ok(())
        } else {
            Err(anyhow!(messages.into_iter().take(10).chain(more).join("\nerror: ")))
        }
    }
}
