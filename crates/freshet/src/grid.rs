//! Rows as aligned text. Table libraries, which also wrap and style, take ten times as long.

use std::borrow::Cow;
use std::fmt::{Display, Write};

use unicode_width::UnicodeWidthStr;

/// Text that cannot move the cursor or otherwise drive a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

pub struct Grid {
    is_numeric: Vec<bool>,
    /// The headings, then the rows: each cell's text and width.
    cells: Vec<(String, usize)>,
}

impl Grid {
    /// Each column is a heading, and whether it holds numbers.
    pub fn new<'a>(columns: impl IntoIterator<Item = (&'a str, bool)>) -> Self {
        let (headings, is_numeric): (Vec<_>, _) = columns.into_iter().unzip();
        let mut grid = Self { is_numeric, cells: Vec::new() };
        grid.push(headings);
        grid
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = impl Display>) {
        let mut text = String::new();
        for cell in row {
            text.clear();
            write!(text, "{cell}").expect("strings grow");
            let text = printable(&text).into_owned();
            let width = if text.is_ascii() { text.len() } else { text.width() };
            self.cells.push((text, width));
        }
    }

    pub fn row_count(&self) -> usize {
        self.cells.len().checked_div(self.is_numeric.len()).map_or(0, |rows| rows - 1)
    }

    /// The grid as text. Only the headings stay.
    pub fn take(&mut self) -> String {
        let count = self.is_numeric.len();
        let widest = |column: usize| {
            self.cells.iter().skip(column).step_by(count).map(|(_, width)| *width).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..count).map(widest).collect();
        let rule =
            widths.iter().fold("+".to_owned(), |rule, width| rule + &"-".repeat(width + 2) + "+") + "\n";
        let (mut out, spaces) = (rule.clone(), " ".repeat(rule.len()));
        for (number, row) in self.cells.chunks(count).enumerate() {
            for (((text, width), widest), is_numeric) in row.iter().zip(&widths).zip(&self.is_numeric) {
                let padding = &spaces[..widest - width];
                out.extend(if *is_numeric { ["| ", padding, text, " "] } else { ["| ", text, padding, " "] });
            }
            out.extend(["|\n", if number == 0 { &rule } else { "" }]);
        }
        self.cells.truncate(count);
        out + &rule
    }
}
