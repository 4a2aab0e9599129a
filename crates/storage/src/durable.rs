//! Makes local files survive a power cut, which writing them does not.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

/// Syncs `files` and the folders between them and `root`.
pub fn sync(root: &Path, files: &[PathBuf]) -> io::Result<()> {
    // One flush of the file system costs less than a flush for each of many small files.
    #[cfg(target_os = "linux")]
    if files.len() > 64 {
        return Ok(rustix::fs::syncfs(File::open(root)?)?);
    }
    let paths: BTreeSet<&Path> =
        files.iter().flat_map(|file| file.ancestors().take_while(|path| path.starts_with(root))).collect();
    paths.into_iter().rev().try_for_each(|path| File::open(path)?.sync_all())
}
