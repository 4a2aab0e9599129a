//! Any JSON objects in; every value comes back from the columns and `_rescued`.

use std::collections::HashMap;

use rand::prelude::*;
use serde_json::{Map, Value, json};

use crate::support::*;

const KEYS: [&str; 12] = ["a", "A", "b", "c", "a_b", "a-b", "a.b", "x[0]", "\\", "", "É", "_rescued"];

fn random_value(random: &mut StdRng, depth: u32) -> Value {
    match random.random_range(0..if depth == 0 { 8 } else { 13 }) {
        0 => Value::Null,
        1 => random.random::<bool>().into(),
        2 | 3 => random.random_range(-100..100).into(),
        4 => [
            json!(i64::MIN),
            json!(u64::MAX),
            json!((1_i64 << 53) + 1),
            json!(1_i64 << 60),
            json!(7),
            json!(8),
            json!(9),
        ]
        .choose(random)
        .unwrap()
        .clone(),
        5 => (random.random::<f64>() * 10_f64.powi(random.random_range(-20..20))).into(),
        6 | 7 => (0..random.random_range(0..30))
            .map(|_| *['a', '"', '\\', '\n', '\0', 'é', '😀', '}'].choose(random).unwrap())
            .collect::<String>()
            .into(),
        8 | 9 => (0..random.random_range(0..4)).map(|_| random_value(random, depth - 1)).collect(),
        _ => random_object(random, depth - 1).into(),
    }
}

fn random_object(random: &mut StdRng, depth: u32) -> Map<String, Value> {
    (0..random.random_range(0..6))
        .map(|_| (KEYS.choose(random).unwrap().to_string(), random_value(random, depth)))
        .collect()
}

/// One stored row, read as a user would: by the paths that `describe` and `_rescued` give.
struct Row {
    /// From a column's path to the key that it came from.
    keys: HashMap<String, String>,
    rescued: Map<String, Value>,
}

impl Row {
    /// Whether `stored`, at `column`, holds exactly `sent`, at `path`. Uses up what it needs of `rescued`.
    fn holds(&mut self, sent: &Value, path: &str, stored: &Value, column: &str) -> bool {
        match (sent, stored) {
            (Value::Object(members), Value::Object(columns)) => {
                let join = |parent: &str, name: &str| {
                    if column.is_empty() { name.to_owned() } else { format!("{parent}.{name}") }
                };
                let mut unclaimed: Vec<_> = columns.iter().filter(|(_, value)| !value.is_null()).collect();
                let mut members: Vec<_> = members.iter().filter(|(_, value)| !value.is_null()).collect();
                members.sort_by_key(|(key, _)| {
                    !unclaimed.iter().any(|(name, _)| self.keys[&join(column, name)] == **key)
                });
                for (key, value) in members {
                    let path = join(path, &key.replace('\\', "\\\\").replace('.', "\\.").replace('[', "\\["));
                    if self.takes_rescued(value, &path) {
                        continue;
                    }
                    let original = |name: &str| &self.keys[&join(column, name)];
                    let exact = unclaimed.iter().position(|(name, _)| original(name) == key);
                    let Some(found) = exact.or_else(|| {
                        unclaimed
                            .iter()
                            .position(|(name, _)| original(name).to_lowercase() == key.to_lowercase())
                    }) else {
                        return false;
                    };
                    let (name, stored) = unclaimed.remove(found);
                    if !self.holds(value, &path, stored, &join(column, name)) {
                        return false;
                    }
                }
                unclaimed.is_empty()
            }
            (Value::Array(sent), Value::Array(stored)) => {
                let mut pairs = sent.iter().zip(stored).enumerate();
                sent.len() == stored.len()
                    && pairs.all(|(index, (sent, stored))| {
                        let path = format!("{path}[{index}]");
                        (stored.is_null() && self.takes_rescued(sent, &path))
                            || self.holds(sent, &path, stored, &format!("{column}[]"))
                    })
            }
            (Value::Number(_) | Value::Bool(_), Value::String(text)) => sent.to_string().eq(text),
            (Value::Number(sent), Value::Number(stored)) if stored.is_f64() && !sent.is_f64() => {
                sent.as_i128()
                    == stored.as_f64().filter(|double| double.fract() == 0.0).map(|double| double as i128)
            }
            _ => sent == stored,
        }
    }

    fn takes_rescued(&mut self, sent: &Value, path: &str) -> bool {
        self.rescued.get(path) == Some(sent) && self.rescued.remove(path).is_some()
    }
}

#[test]
fn every_value_can_be_recovered() {
    for seed in 0..6 {
        let mut random = StdRng::seed_from_u64(seed);
        let sandbox = Sandbox::with_config(if seed % 3 == 0 { "limits.columns = 12" } else { "" });
        let events: Vec<Value> = (0..300)
            .map(|id| {
                let mut event = event(id, random_object(&mut random, 3).into());
                event["event_name"] = format!("t{}", id % 10).into();
                event["occurred_at"] = format!("2026-03-02T1{}:00:00Z", random.random_range(0..2)).into();
                event
            })
            .collect();
        for run in [&events[..20], &events[20..100], &events[100..]] {
            assert_eq!(sandbox.load(lines(run.to_vec()))[1], run.len() as u64);
        }

        for table in 0..10 {
            let mut originals = HashMap::<String, String>::new();
            let mut keys = HashMap::new();
            for column in sandbox.json(&["describe", &format!("t{table}")]) {
                let [path, original] =
                    ["column", "original"].map(|name| column[name].as_str().unwrap().to_owned());
                let parent_length = path.rsplit_once('.').map_or(0, |(parent, _)| {
                    let bare = parent.trim_end_matches("[]");
                    originals[bare].len() + parent.len() - bare.len() + 1
                });
                keys.insert(path.clone(), original[parent_length..].to_owned());
                originals.insert(path, original);
            }
            let rows = sandbox.json(&["sql", &format!("select * from t{table}")]);
            assert_eq!(rows.len(), 30);
            for mut stored in rows {
                let rescued = stored["_rescued"].take();
                let sent = &events[stored["event_id"].as_u64().unwrap() as usize];
                let mut row = Row {
                    keys: keys.clone(),
                    rescued: serde_json::from_str(rescued.as_str().unwrap_or("{}")).unwrap(),
                };
                assert!(
                    row.holds(sent, "", &stored, "") && row.rescued.is_empty(),
                    "seed {seed}\nsent {sent}\nstored {stored}\nrescued {rescued}"
                );
            }
        }
    }
}
