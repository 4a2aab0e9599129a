//! Makes up a few thousand events, ingests them into `quickstart/`, and queries the tables.

use std::fmt::Write;
use std::process::ExitCode;

use clap::Parser;

fn sample() -> String {
    let mut lines = String::new();
    // Every fiftieth event is sent twice.
    for n in (0..6000_u64).flat_map(|n| std::iter::repeat_n(n, if n % 50 == 0 { 2 } else { 1 })) {
        let (time, city) = (1_772_445_600 + n, ["Lisbon", "Oslo", "Quito", "台北"][(n * n % 7 % 4) as usize]);
        let (name, body) = match n % 3 {
            0 => ("RideRequested", format!(r#""pickup":{{"city":"{city}"}},"seats":{}"#, 1 + n % 4)),
            1 => {
                ("RideCompleted", format!(r#""pickup":{{"city":"{city}"}},"fare":{}.{}"#, 5 + n % 40, n % 10))
            }
            _ => ("ScreenViewed", format!(r#""screen":"home","experiments":["exp_{}"]"#, n % 5)),
        };
        writeln!(lines, r#"{{"event_id":"e{n}","event_name":"{name}","occurred_at":{time},{body}}}"#)
            .expect("strings grow");
    }
    lines + "{\"event_name\":\"RideRequested\",\"pickup\":{\"ci\n"
}

fn main() -> std::io::Result<ExitCode> {
    std::fs::create_dir_all("quickstart")?;
    std::fs::write("quickstart/events.jsonl", sample())?;
    let query = "select pickup.city, count(*) as rides, round(avg(fare), 2) as fare from RideCompleted group by 1 order by 1";
    for [command, argument] in [["ingest", "quickstart/events.jsonl"], ["sql", query]] {
        println!("\n$ freshet --data quickstart/data {command} {argument:?}");
        let status = freshet::run(freshet::Cli::parse_from([
            "freshet",
            "--data",
            "quickstart/data",
            command,
            argument,
        ]));
        if status != ExitCode::SUCCESS {
            return Ok(status);
        }
    }
    Ok(ExitCode::SUCCESS)
}
