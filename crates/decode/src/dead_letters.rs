//! Dead letters as slices of their own table.

use freshet_model::dead_letter::{self, Rejection};
use freshet_model::segment::{IdHash, NO_ID, RowKey};
use freshet_model::time::{Micros, hour_of};

use crate::slice::{Rows, Slice};
use crate::table::SLICE_BYTES;

pub struct DeadLetter<'a> {
    pub rejection: &'a Rejection,
    /// The source, and the line or offset in it.
    pub origin: (&'a str, u64),
    pub event_type: Option<&'a str>,
    pub record: &'a [u8],
}

pub struct DeadLetters {
    received_at: Micros,
    rows: Rows,
    keys: Vec<RowKey>,
    text_bytes: usize,
    slices: Vec<Slice>,
}

impl DeadLetters {
    pub fn new(received_at: Micros) -> Self {
        Self {
            received_at,
            rows: Rows::new(&dead_letter::table().schema, 0),
            keys: Vec::new(),
            text_bytes: 0,
            slices: Vec::new(),
        }
    }

    pub fn push(&mut self, letter: &DeadLetter<'_>) {
        self.push_once(NO_ID, letter);
    }

    /// Another letter with this id and the same hour of receipt counts as a duplicate.
    pub fn push_once(&mut self, id: IdHash, letter: &DeadLetter<'_>) {
        self.keys.push(RowKey { id, content: 1, hour: hour_of(self.received_at), record: 0 });
        let slot = self.rows.count();
        let [received_at, reason, detail, source, position, event_type, record, raw] =
            self.rows.fields.children()
        else {
            unreachable!("the table of dead letters has these columns")
        };
        received_at.set_long(slot, self.received_at);
        reason.push_bytes(slot, letter.rejection.reason.to_string().as_bytes());
        detail.push_bytes(slot, letter.rejection.detail.as_bytes());
        source.push_bytes(slot, letter.origin.0.as_bytes());
        position.set_long(slot, letter.origin.1 as i64);
        if let Some(name) = letter.event_type {
            event_type.push_bytes(slot, name.as_bytes());
        }
        let text = String::from_utf8_lossy(letter.record);
        record.push_bytes(slot, text.as_bytes());
        if text.as_bytes() != letter.record {
            raw.push_bytes(slot, letter.record);
        }
        self.rows.fields.len += 1;
        self.text_bytes += text.len() + letter.rejection.detail.len() + letter.origin.0.len();
        if self.text_bytes >= SLICE_BYTES {
            self.close_slice();
        }
    }

    fn close_slice(&mut self) {
        if !self.keys.is_empty() {
            self.slices.push(self.rows.take_slice(&std::mem::take(&mut self.keys)));
            self.text_bytes = 0;
        }
    }

    pub fn finish(mut self) -> Vec<Slice> {
        self.close_slice();
        self.slices
    }
}
