//! The files that a list of paths stands for.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use walkdir::{DirEntry, WalkDir};

#[derive(Clone, Debug)]
pub struct Input {
    /// None for standard input.
    pub path: Option<PathBuf>,
    /// None for a pipe, which cannot be read twice.
    pub size: Option<u64>,
}

impl Input {
    pub fn name(&self) -> String {
        self.path.as_ref().map_or_else(|| "stdin".to_owned(), |path| path.display().to_string())
    }
}

/// Expands folders in name order, without their hidden files and without whatever is `excluded`.
pub fn list_inputs(paths: &[PathBuf], excluded: &[PathBuf]) -> Result<Vec<Input>> {
    let excluded: Vec<PathBuf> = excluded.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let is_wanted = |entry: &DirEntry| {
        let is_excluded = |path: &PathBuf| {
            path.file_name() == Some(entry.file_name())
                && entry.path().canonicalize().is_ok_and(|real| real == *path)
        };
        entry.depth() == 0
            || !(entry.file_name().as_encoded_bytes().starts_with(b".") || excluded.iter().any(is_excluded))
    };
    let mut inputs = Vec::new();
    for path in paths {
        if path == Path::new("-") {
            inputs.push(Input { path: None, size: None });
            continue;
        }
        for entry in
            WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_wanted)
        {
            let (metadata, entry) =
                entry.and_then(|entry| Ok((entry.metadata()?, entry))).map_err(|error| {
                    let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                    anyhow!("cannot read {}: {cause}", error.path().unwrap_or(path).display())
                })?;
            if metadata.is_file() || (entry.depth() == 0 && !metadata.is_dir()) {
                inputs.push(Input {
                    size: metadata.is_file().then_some(metadata.len()),
                    path: Some(entry.into_path()),
                });
            }
        }
    }
    Ok(inputs)
}
