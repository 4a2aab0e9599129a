//! One pass over a record, straight into its table's columns. What fits where is decided here.

use freshet_model::schema::FieldId;

use crate::column::{Column, Values, last_offset};
use crate::json::{Cursor, Flaw, Parsed, is_exact_as_double};
use crate::learn::Lesson;
use crate::plan::{Fit, Node, Role};
use crate::rescue::{PathStep, Rescued};
use crate::values::push_declared;

/// In Parquet and Arrow, each element of a list of structs takes a cell in each of the struct's columns.
pub const MAX_CELLS: usize = 16 << 20;

/// What a record held besides the values that went into columns.
#[derive(Default)]
pub struct Findings<'a> {
    pub id: Option<&'a [u8]>,
    pub time: Option<&'a [u8]>,
    pub rescued: Vec<Rescued<'a>>,
    pub lessons: Vec<Lesson<'a>>,
}

impl<'a> Findings<'a> {
    /// For the value of `node` that lies from `start` up to the cursor.
    #[inline(always)]
    fn note_role(&mut self, node: &Node, cursor: &Cursor<'a>, start: usize) {
        match node.role {
            Role::None => {}
            Role::Id => self.id = self.id.or(Some(cursor.since(start))),
            Role::Time => self.time = self.time.or(Some(cursor.since(start))),
        }
    }
}

/// Writes `record` at `slot`, all but its event time. After an error the slot is half written.
#[inline(always)]
pub fn write_row<'a>(
    record: &'a [u8],
    root: &Node,
    row: &mut Column,
    slot: usize,
    depth: usize,
    most_cells: usize,
) -> Parsed<Findings<'a>> {
    let mut writer =
        RowWriter { cursor: Cursor::new(record), found: Findings::default(), cells: 0, most_cells };
    writer.object(root, row.children(), slot, depth)?;
    writer.cursor.expect_end()?;
    row.len = slot + 1;
    Ok(writer.found)
}

struct RowWriter<'a> {
    cursor: Cursor<'a>,
    found: Findings<'a>,
    cells: usize,
    most_cells: usize,
}

impl<'a> RowWriter<'a> {
    fn object(&mut self, node: &Node, columns: &mut [Column], slot: usize, depth: usize) -> Parsed<()> {
        let depth = depth.checked_sub(1).ok_or(Flaw::TooDeep)?;
        let object = self.cursor.rest();
        let (mut expected, mut more) = (0, self.cursor.open(b'}'));
        while more {
            // Producers nearly always write keys in the same order. A copy of the cursor stays in registers.
            let mut cursor = self.cursor;
            for (member, column) in node.children[expected..].iter().zip(&mut columns[expected..]) {
                cursor.peek();
                let at_key = cursor.at;
                if !cursor.take(&member.token) || column.len > slot {
                    cursor.at = at_key;
                    break;
                }
                let (first, start) = (cursor.peek(), cursor.at);
                if push_plain(&mut cursor, first, member, column, slot).is_some() {
                    self.found.note_role(member, &cursor, start);
                } else {
                    let rescued_before = self.found.rescued.len();
                    self.cursor.at = start;
                    self.member(first, member, column, slot, depth)?;
                    if self.found.rescued.len() > rescued_before {
                        self.name_rescued(rescued_before, at_key)?;
                    }
                    cursor.at = self.cursor.at;
                }
                expected += 1;
                if !cursor.more(b'}')? {
                    self.cursor.at = cursor.at;
                    return Ok(());
                }
            }
            self.cursor.at = cursor.at;
            let position = self.unexpected_member(node, columns, slot, depth, object)?;
            expected = position.map_or(expected, |position| position + 1);
            more = self.cursor.more(b'}')?;
        }
        Ok(())
    }

    /// Reads a key and its value, and returns the key's position if it has a column.
    #[inline(never)]
    fn unexpected_member(
        &mut self,
        node: &Node,
        columns: &mut [Column],
        slot: usize,
        depth: usize,
        object: &'a [u8],
    ) -> Parsed<Option<usize>> {
        let (at_key, rescued_before) = (self.cursor.at, self.found.rescued.len());
        let key = self.cursor.key()?;
        let (position, first) = (node.position_of(&key.to_bytes().ok_or(Flaw::Syntax)?), self.cursor.peek());
        match position.map(|position| (&node.children[position], &mut columns[position])) {
            _ if first == b'n' => self.cursor.literal(b"null")?,
            None => {
                let (json, key) = (self.rescue(depth)?, key.to_str().ok_or(Flaw::Syntax)?);
                self.found.lessons.push(Lesson::NewKey { parent: node.id, key, json });
            }
            Some((_, column)) if column.len > slot => self.collision(node.id, object, depth)?,
            Some((member, column)) => {
                let (mut cursor, start) = (self.cursor, self.cursor.at);
                if push_plain(&mut cursor, first, member, column, slot).is_some() {
                    self.found.note_role(member, &cursor, start);
                    self.cursor.at = cursor.at;
                } else {
                    self.member(first, member, column, slot, depth)?;
                }
            }
        }
        if self.found.rescued.len() > rescued_before {
            self.name_rescued(rescued_before, at_key)?;
        }
        Ok(position)
    }

    /// For the value of a key whose column is still free.
    #[inline(always)]
    fn member(
        &mut self,
        first: u8,
        node: &Node,
        column: &mut Column,
        slot: usize,
        depth: usize,
    ) -> Parsed<()> {
        let start = self.cursor.at;
        if first == b'n' {
            self.cursor.literal(b"null")?;
        } else if node.fit == Fit::EventTime {
            // The caller stores the time once it is read; this only claims the slot.
            self.found.time = Some(self.cursor.skip(depth)?);
            column.set_long(slot, 0);
        } else {
            self.other_value(first, node, column, slot, depth)?;
            self.found.note_role(node, &self.cursor, start);
        }
        Ok(())
    }

    /// Adds the key at `at_key` to the paths of the rescued values from `first` on.
    #[cold]
    fn name_rescued(&mut self, first: usize, at_key: usize) -> Parsed<()> {
        let mut cursor = self.cursor;
        cursor.at = at_key;
        let key = cursor.key()?.to_str().ok_or(Flaw::Syntax)?;
        for value in &mut self.found.rescued[first..] {
            value.reversed_path.push(PathStep::Key(key.clone()));
        }
        Ok(())
    }

    /// Writes the elements from slot `start` on, and returns the slot after the last.
    fn array(&mut self, node: &Node, elements: &mut Column, start: usize, depth: usize) -> Parsed<usize> {
        let depth = depth.checked_sub(1).ok_or(Flaw::TooDeep)?;
        let mut slot = start;
        let mut more = self.cursor.open(b']');
        while more {
            self.cells += node.cells;
            if self.cells > self.most_cells {
                return Err(Flaw::TooManyCells);
            }
            let rescued_before = self.found.rescued.len();
            match self.cursor.peek() {
                b'n' => self.cursor.literal(b"null")?,
                first => self.value(first, node, elements, slot, depth)?,
            }
            for value in &mut self.found.rescued[rescued_before..] {
                value.reversed_path.push(PathStep::Index(slot - start));
            }
            slot += 1;
            more = self.cursor.more(b']')?;
        }
        Ok(slot)
    }

    /// Fills `slot` with the value that starts with `first`, or with null if the value does not fit.
    #[inline(always)]
    fn value(
        &mut self,
        first: u8,
        node: &Node,
        column: &mut Column,
        slot: usize,
        depth: usize,
    ) -> Parsed<()> {
        let mut cursor = self.cursor;
        if push_plain(&mut cursor, first, node, column, slot).is_none() {
            return self.other_value(first, node, column, slot, depth);
        }
        self.cursor.at = cursor.at;
        Ok(())
    }

    /// For a value that [`push_plain`] has left.
    #[inline(always)]
    fn other_value(
        &mut self,
        first: u8,
        node: &Node,
        column: &mut Column,
        slot: usize,
        depth: usize,
    ) -> Parsed<()> {
        let start = self.cursor.at;
        let stored = match (&mut column.values, first) {
            _ if node.fit.is_rich() => None,
            (Values::Long(values), b'-' | b'0'..=b'9') if node.fits_double => {
                self.beyond_a_long(node)?.map(|long| values.push(long))
            }
            (Values::Struct(columns), b'{') => Some(self.object(node, columns, slot, depth)?),
            (Values::List { offsets, elements }, b'[') => {
                let end = self.array(&node.children[0], elements, last_offset(offsets), depth)?;
                offsets.push(end as i32);
                Some(())
            }
            (Values::Bytes { offsets, bytes }, b'-' | b'0'..=b'9' | b't' | b'f') => {
                bytes.extend_from_slice(self.cursor.skip(depth)?);
                offsets.push(bytes.len() as i32);
                Some(())
            }
            _ => None,
        };
        if stored.is_none() {
            return self.misfit(start, node, column, slot, depth);
        }
        column.len += 1;
        Ok(())
    }

    /// For a number that decides whether its column of longs becomes one of doubles.
    #[cold]
    fn beyond_a_long(&mut self, node: &Node) -> Parsed<Option<i64>> {
        let number = self.cursor.number()?;
        let long = number.to_long();
        match long {
            Some(_) => self.found.lessons.push(Lesson::WideInteger(node.id)),
            // An id must stay as it was written.
            None if node.role != Role::Id
                && node.terms.is_none()
                && !number.is_integer
                && number.to_double().is_some() =>
            {
                self.found.lessons.push(Lesson::Fraction(node.id))
            }
            None => {}
        }
        Ok(long)
    }

    /// For a value that is not plainly of an inferred kind. A declared column may take it all the same.
    fn misfit(
        &mut self,
        start: usize,
        node: &Node,
        column: &mut Column,
        slot: usize,
        depth: usize,
    ) -> Parsed<()> {
        self.cursor.at = start;
        let is_stored = match &mut column.values {
            Values::List { offsets, elements } if node.fit == Fit::Map && self.cursor.peek() == b'{' => {
                let (first, rescued_before) = (last_offset(offsets), self.found.rescued.len());
                let end = self.map(&node.children[0], elements, first, depth)?;
                let is_map = elements.has_unique_keys(first);
                if is_map {
                    offsets.push(end as i32);
                } else {
                    elements.truncate(first);
                    self.found.rescued.truncate(rescued_before);
                }
                is_map
            }
            values if node.terms.is_some() || node.fit.is_rich() => {
                let is_stored = push_declared(node, self.cursor.skip(depth)?, values).is_some();
                if let Values::Long(values) = values
                    && is_stored
                    && node.fits_double
                    && values.last().is_some_and(|last| !is_exact_as_double(*last))
                {
                    self.found.lessons.push(Lesson::WideInteger(node.id));
                }
                is_stored
            }
            _ => false,
        };
        if is_stored {
            column.len += 1;
        } else {
            self.cursor.at = start;
            self.rescue(depth)?;
            column.pad(slot + 1);
        }
        Ok(())
    }

    /// Writes the entries from slot `start` on, and returns the slot after the last.
    fn map(&mut self, node: &Node, entries: &mut Column, start: usize, depth: usize) -> Parsed<usize> {
        let depth = depth.checked_sub(1).ok_or(Flaw::TooDeep)?;
        let (mut slot, mut more) = (start, self.cursor.open(b'}'));
        while more {
            self.cells += node.cells;
            if self.cells > self.most_cells {
                return Err(Flaw::TooManyCells);
            }
            let (key, rescued_before) =
                (self.cursor.key()?.to_str().ok_or(Flaw::Syntax)?, self.found.rescued.len());
            let [keys, values] = entries.children() else { unreachable!("an entry has a key and a value") };
            keys.push_bytes(slot, key.as_bytes());
            match self.cursor.peek() {
                b'n' => self.cursor.literal(b"null")?,
                first => self.value(first, &node.children[1], values, slot, depth)?,
            }
            for value in &mut self.found.rescued[rescued_before..] {
                value.reversed_path.push(PathStep::Key(key.clone()));
            }
            slot += 1;
            entries.len = slot;
            more = self.cursor.more(b'}')?;
        }
        Ok(slot)
    }

    #[cold]
    fn rescue(&mut self, depth: usize) -> Parsed<&'a [u8]> {
        // A rescued value weighs about as much as this many slots until its row is done.
        self.cells += 16;
        if self.cells > self.most_cells {
            return Err(Flaw::TooManyCells);
        }
        let json = self.cursor.skip(depth)?;
        self.found.rescued.push(Rescued { reversed_path: Vec::new(), json });
        Ok(json)
    }

    #[cold]
    fn collision(&mut self, parent: FieldId, object: &'a [u8], depth: usize) -> Parsed<()> {
        if !matches!(self.found.lessons.last(), Some(Lesson::Collision { object: last, .. }) if std::ptr::eq(*last, object))
        {
            self.found.lessons.push(Lesson::Collision { parent, object });
        }
        self.rescue(depth).map(drop)
    }
}

/// Fills `slot` if the value is a well-formed scalar of the column's own kind, from which nothing is to be learnt.
/// Otherwise it fills the slots before, and leaves the cursor anywhere.
#[inline(always)]
fn push_plain(
    cursor: &mut Cursor<'_>,
    first: u8,
    node: &Node,
    column: &mut Column,
    slot: usize,
) -> Option<()> {
    column.pad(slot);
    match (node.fit, &mut column.values) {
        (Fit::String, Values::Bytes { offsets, bytes }) if first == b'"' => {
            cursor.copy_string(bytes).ok()??;
            offsets.push(bytes.len() as i32);
        }
        (Fit::Long, Values::Long(values)) => {
            let long = cursor.number().ok()?.to_long();
            values.push(long.filter(|&long| is_exact_as_double(long) || !node.fits_double)?);
        }
        (Fit::Double, Values::Double(values)) => values.push(cursor.number().ok()?.to_double()?),
        (Fit::Boolean, Values::Boolean(values)) => {
            cursor.literal(if first == b't' { b"true" } else { b"false" }).ok()?;
            values.push(u8::from(first == b't'));
        }
        _ => return None,
    }
    column.len += 1;
    Some(())
}
