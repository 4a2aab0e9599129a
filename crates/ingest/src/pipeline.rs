//! Decode, agree, upload, commit. Decoding and uploading overlap; agreeing and committing keep the
//! order of the source, so that what is stored of it is always a prefix.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use freshet_decode::{Decoded, Rules, Slice, likely_time_fields};
use freshet_ledger::{Checkpoint, Ledger, Refused};
use freshet_model::batch::Batch;
use freshet_model::compute::{Task, compute};
use freshet_model::env::SharedEnv;
use freshet_model::segment::SliceEntry;
use freshet_model::table::{DEAD_LETTERS_ID, TableId};
use freshet_storage::segment::{self, Footer};
use freshet_storage::{PutPayload, Storage};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use uuid::Uuid;

use crate::agree::{Agreed, Schemas};
use crate::receipt::{Receipt, Rejected, TableReceipt};

const UPLOADS_AHEAD: usize = 2;

#[derive(Clone)]
pub struct Pipeline {
    pub ledger: Ledger,
    pub storage: Storage,
    pub env: SharedEnv,
    pub schemas: Arc<Schemas>,
    pub rules: Arc<Rules>,
    /// Names this run in the ledger's tallies.
    pub writer: Uuid,
    pub lanes: usize,
}

/// A segment that is durable but not yet committed.
struct Uploaded {
    checkpoint: Checkpoint,
    receipt: Receipt,
    /// For each mark, the input that it belongs to and whether its own piece has an event.
    marked_inputs: Vec<(usize, bool)>,
}

impl Pipeline {
    /// Stores batches until they end or one fails, and sends a receipt for each once it is committed.
    pub async fn run(&self, mut batches: Receiver<Batch>, receipts: Sender<Receipt>) -> Result<()> {
        let (to_agree, mut decoding) = channel(self.lanes);
        let (to_commit, uploading) = channel(UPLOADS_AHEAD);
        let decode = async move {
            while let Ok(slot) = to_agree.reserve().await {
                let batch =
                    tokio::select! { batch = batches.recv() => batch, () = to_agree.closed() => None };
                let Some(batch) = batch else { break };
                let (rules, registry) = (self.rules.clone(), self.schemas.current());
                slot.send(compute(move || Decoded::new(batch, &rules, &registry)));
            }
        };
        let agree = async move {
            while let Ok(slot) = to_commit.reserve().await {
                let decoded =
                    tokio::select! { decoded = decoding.recv() => decoded, () = to_commit.closed() => None };
                let Some(decoded) = decoded else { break };
                let agreed = self.schemas.agree(decoded.await?, &self.rules).await?;
                slot.send(Task::spawn(self.clone().upload(agreed)));
            }
            anyhow::Ok(())
        };
        let ((), agreed, committed) = tokio::join!(decode, agree, self.commit_in_order(uploading, receipts));
        committed.and(agreed)
    }

    async fn upload(self, agreed: Agreed) -> Result<Uploaded> {
        let (id, storage) = (self.env.new_id(), self.storage.clone());
        let (payload, uploaded) =
            tokio::task::spawn_blocking(move || self.build_segment(id, agreed)).await??;
        storage.put(&segment::path(id), payload).await.map(|()| uploaded)
    }

    fn build_segment(&self, id: Uuid, agreed: Agreed) -> Result<(PutPayload, Uploaded)> {
        let Agreed { mut decoded, registry, changed } = agreed;
        let placed = |table: TableId, schema_version: u32| {
            move |slice: Slice| {
                (SliceEntry { table, schema_version, ..slice.entry }, Bytes::from(slice.bytes))
            }
        };
        let (rejections, letters) = decoded.dead_letters(&self.rules.limits);
        let mut slices: Vec<_> = letters.into_iter().map(placed(DEAD_LETTERS_ID, 1)).collect();
        let (mut receipt, mut without_time) = (Receipt::default(), None);
        for (event_type, rows) in decoded.tables() {
            let def = registry.get(event_type).expect("every type with rows was agreed").def.clone();
            slices.extend(rows.slices.drain(..).map(placed(def.id, def.version)));
            without_time = without_time.or(rows.first_without_time);
            receipt.tables.push(TableReceipt { def, tally: std::mem::take(&mut rows.tally) });
        }

        let batch = decoded.batch;
        receipt.records = batch.records.len() as u64;
        receipt.likely_time_fields =
            without_time.map(|index| likely_time_fields(batch.record(index))).unwrap_or_default();
        let (mut ranges, mut marks, mut marked_inputs) = (Vec::new(), Vec::new(), Vec::new());
        let mut rejections = rejections.into_iter().peekable();
        for piece in batch.pieces {
            let rejected_before = receipt.rejected.len();
            while let Some((index, rejection)) =
                rejections.next_if(|(index, _)| piece.records.contains(index))
            {
                receipt.rejected.push(Rejected {
                    input: piece.input,
                    position: batch.origins.of(index).1,
                    rejection,
                });
            }
            let has_events = receipt.rejected.len() - rejected_before < piece.records.len();
            if has_events || piece.mark.as_ref().is_some_and(|mark| mark.has_events) {
                receipt.inputs_with_events.push(piece.input);
            }
            marked_inputs.extend(piece.mark.is_some().then_some((piece.input, has_events)));
            ranges.extend(piece.range);
            marks.extend(piece.mark);
        }
        let new_tables = changed.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
        let mut footer =
            Footer { id, ranges, marks, origins: batch.origins, new_tables, directory: Vec::new() };
        let payload = segment::build(slices, &mut footer)?;
        let checkpoint = Checkpoint {
            segment: id,
            writer: self.writer,
            directory: footer.directory,
            ranges: footer.ranges,
            marks: footer.marks,
        };
        Ok((payload, Uploaded { checkpoint, receipt, marked_inputs }))
    }

    async fn commit_in_order(
        &self,
        mut uploading: Receiver<Task<Result<Uploaded>>>,
        receipts: Sender<Receipt>,
    ) -> Result<()> {
        let (mut inputs_with_events, mut unused) = (HashSet::new(), Vec::new());
        let committed = async {
            while let Some(upload) = uploading.recv().await {
                let Uploaded { mut checkpoint, receipt, marked_inputs } = upload.await?;
                for (mark, (input, has_events)) in checkpoint.marks.iter_mut().zip(marked_inputs) {
                    inputs_with_events.extend(has_events.then_some(input));
                    mark.has_events |= inputs_with_events.contains(&input);
                }
                let committed = self.ledger.commit(&checkpoint).await;
                let place = committed.inspect_err(|error| {
                    unused.extend(error.is::<Refused>().then_some(checkpoint.segment))
                })?;
                if receipts.send(Receipt { place, ..receipt }).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let committed = committed.await;
        uploading.close();
        while let Some(upload) = uploading.recv().await {
            unused.extend(upload.await.map(|uploaded| uploaded.checkpoint.segment));
        }
        // Clean-up finds whatever this leaves behind.
        drop(self.storage.delete(unused.into_iter().map(segment::path).collect()).await);
        committed
    }
}
