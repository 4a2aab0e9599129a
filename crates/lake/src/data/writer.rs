//! Joins row groups into data files, one hour to a file.

use std::sync::Arc;

use anyhow::Result;
use freshet_model::table::TableDef;
use freshet_model::time::{Hour, format_hour};
use freshet_storage::{Path, Staging, Upload};
use iceberg::spec::DataFile;
use parquet::file::writer::SerializedFileWriter;

use super::encodings::PLAIN;
use super::row_group::{Layout, RowGroup};
use super::statistics::describe_file;
use crate::{Lake, table_folder};

const FULL_FILE_BYTES: usize = 256 << 20;

pub struct DataWriter {
    lake: Lake,
    staging: Staging,
    layout: Arc<Layout>,
    folder: Path,
    open: Option<OpenFile>,
    files: Vec<DataFile>,
}

struct OpenFile {
    hour: Hour,
    location: String,
    parquet: SerializedFileWriter<Vec<u8>>,
    upload: Upload,
}

impl DataWriter {
    pub fn new(lake: &Lake, def: &TableDef, layout: Arc<Layout>, staging: Staging) -> Self {
        Self {
            lake: lake.clone(),
            staging,
            layout,
            folder: table_folder(def).join("data"),
            open: None,
            files: Vec::new(),
        }
    }

    /// Row groups of one hour must come one after another to share a file.
    pub async fn append(&mut self, group: RowGroup) -> Result<()> {
        if self
            .open
            .as_ref()
            .is_some_and(|open| open.hour != group.hour || open.parquet.bytes_written() >= FULL_FILE_BYTES)
        {
            self.close_file().await?;
        }
        let open = match self.open.take() {
            Some(open) => open,
            None => self.open_file(group.hour)?,
        };
        let open = self.open.insert(open);
        let mut writer = open.parquet.next_row_group()?;
        group.columns.into_iter().try_for_each(|column| column.append_to_row_group(&mut writer))?;
        writer.close()?;
        // A small file is better sent in one piece.
        if open.parquet.inner().len() >= 1 << 20 {
            open.upload.write(std::mem::take(open.parquet.inner_mut()).into()).await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Vec<DataFile>> {
        self.close_file().await?;
        Ok(self.files)
    }

    fn open_file(&self, hour: Hour) -> Result<OpenFile> {
        let path =
            self.folder.clone().join(format!("{}-{}.parquet", format_hour(hour), self.lake.env.new_id()));
        let parquet = SerializedFileWriter::new(Vec::new(), self.layout.parquet.clone(), PLAIN.clone())?;
        Ok(OpenFile {
            hour,
            location: self.lake.storage.location(&path),
            parquet,
            upload: self.staging.upload(path),
        })
    }

    async fn close_file(&mut self) -> Result<()> {
        let Some(OpenFile { hour, location, mut parquet, mut upload }) = self.open.take() else {
            return Ok(());
        };
        let metadata = parquet.finish()?;
        parquet.flush()?;
        upload.write(std::mem::take(parquet.inner_mut()).into()).await?;
        upload.finish().await?;
        self.files.push(describe_file(
            &self.layout.leaves,
            &metadata,
            location,
            parquet.bytes_written() as u64,
            hour,
        )?);
        Ok(())
    }
}
