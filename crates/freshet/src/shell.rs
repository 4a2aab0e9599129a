//! The interactive SQL prompt.

use std::time::Instant;

use anyhow::Result;
use freshet_query::Engine;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::runtime::Handle;

use crate::output::{Format, print_answers};

pub const LIST_TABLES: &str =
    "select name, event_type, rows, files, bytes, columns, duplicates, rescued_values from system.tables";
const HELP: &str =
    r"End a statement with ; to run it. \d lists the tables, \d TABLE its columns, \q quits. Ctrl-C cancels.";

pub async fn run(engine: Engine, format: Format) -> Result<()> {
    let runtime = Handle::current();
    tokio::task::spawn_blocking(move || prompt(&engine, format, &runtime)).await?
}

fn prompt(engine: &Engine, format: Format, runtime: &Handle) -> Result<()> {
    let mut editor =
        DefaultEditor::with_config(rustyline::Config::builder().max_history_size(1000)?.build())?;
    // The shell works without a history, as on a first run or with no home folder.
    let history = std::env::home_dir().unwrap_or_default().join(".freshet_history");
    drop(editor.load_history(&history));
    println!("{HELP}");
    let mut typed = String::new();
    loop {
        match editor.readline(if typed.is_empty() { "freshet> " } else { "     ..> " }) {
            Ok(line) => typed = format!("{typed}\n{line}").trim_start().to_owned(),
            Err(ReadlineError::Interrupted) => typed.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        let sql = match typed.trim_end().trim_end_matches(';').split_whitespace().collect::<Vec<_>>()[..] {
            [r"\q" | "exit" | "quit"] => return Ok(()),
            [r"\d" | r"\dt"] => LIST_TABLES.to_owned(),
            [r"\d", table] => format!("describe {table}"),
            [command, ..] if command.starts_with('\\') || command == "help" => {
                println!("{HELP}");
                String::new()
            }
            _ if freshet_query::is_complete(&typed) => typed.clone(),
            _ => continue,
        };
        editor.add_history_entry(std::mem::take(&mut typed).trim_end())?;
        drop(editor.append_history(&history));
        let started = Instant::now();
        runtime.block_on(async {
            tokio::select! {
                outcome = print_answers(engine, &sql, format) => match outcome {
                    Ok(()) => eprintln!("{:.3} s", started.elapsed().as_secs_f64()),
                    Err(error) => crate::report(&error),
                },
                _ = tokio::signal::ctrl_c() => eprintln!("Cancelled."),
            }
        });
    }
}
