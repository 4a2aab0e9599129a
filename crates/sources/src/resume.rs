//! Knows a file by its content, so that renaming, copying, rotating or appending stores nothing twice.
//!
//! Every checkpoint leaves a mark: the length and hash of the text stored so far. A file goes on
//! from the longest mark that its own text bears out.

use std::collections::HashSet;
use std::io::{self, Read};

use freshet_model::batch::FileMark;
use freshet_model::hash::{RunningHash, hash64};

use crate::content::Content;

pub const HEAD_BYTES: usize = 4096;

/// Hashes of the first 1, 2, 4, ... bytes. A mark is filed under the longest that it covers, which
/// stays the same when the file grows.
pub struct Heads(pub Vec<i64>);

impl Heads {
    pub fn of(start: &[u8]) -> Self {
        let lengths =
            (0..=HEAD_BYTES.ilog2()).map(|power| 1 << power).take_while(|&length| length <= start.len());
        Self(lengths.map(|length| hash64(&start[..length]) as i64).collect())
    }

    pub fn for_mark(&self, length: u64) -> i64 {
        self.0[(length.ilog2() as usize).min(self.0.len() - 1)]
    }
}

/// How much of a text has been read, and its hash.
#[derive(Clone, Default)]
pub struct Consumed {
    pub length: u64,
    pub hash: RunningHash,
}

impl Consumed {
    pub fn add(&mut self, text: &[u8]) {
        self.hash.write(text);
        self.length += text.len() as u64;
    }

    /// Reads up to the mark, and says whether the text so far is the mark's.
    pub fn reach(&mut self, content: &mut Content, mark: &FileMark) -> io::Result<bool> {
        let mut buffer = vec![0; (mark.length - self.length).min(256 << 10) as usize];
        while self.length < mark.length {
            match content.take(mark.length - self.length).read(&mut buffer)? {
                0 => return Ok(false),
                length => self.add(&buffer[..length]),
            }
        }
        Ok(self.hash.finish_128() == mark.hash)
    }
}

/// Which of `marks`, oldest first, to go on from. Reads as far as any of them might still match.
pub fn find_mark<'m>(
    marks: &'m [FileMark],
    content: &mut Content,
    consumed: &mut Consumed,
) -> io::Result<Option<&'m FileMark>> {
    let mut by_length: Vec<usize> = (0..marks.len()).collect();
    by_length.sort_by_key(|&index| marks[index].length);
    let (mut matching, mut other_files) = (Vec::new(), HashSet::new());
    for index in by_length {
        let mark = &marks[index];
        if other_files.contains(&mark.shard) {
            continue;
        }
        if !consumed.reach(content, mark)? {
            other_files.insert(&mark.shard);
        } else if !mark.torn
            || matches!(content.peek(3)?.trim_ascii_end(), [] | [b'\n', b'{', ..] | [b'\r', b'\n', b'{'])
        {
            matching.push(index);
        }
    }
    // A second reading that was cut short goes on, although the first got further.
    let cut_short = matching
        .iter()
        .max()
        .filter(|&&latest| !marks[latest].at_end && is_last_of_shard(&marks[latest], marks));
    Ok(cut_short.or(matching.last()).map(|&index| &marks[index]))
}

pub fn is_last_of_shard(mark: &FileMark, marks: &[FileMark]) -> bool {
    !marks.iter().any(|other| other.shard == mark.shard && other.length > mark.length)
}
