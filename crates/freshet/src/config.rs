//! Settings, from the file and then from `FRESHET_*` variables.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use figment::Figment;
use figment::providers::{Env, Format, Toml};
use freshet_decode::Rules;
use freshet_model::compute::cores;
use freshet_model::envelope::{Envelope, KeyOverrides, TableKeys};
use freshet_model::limits::{Budget, Limits};
use freshet_model::names::table_name;
use itertools::Itertools;
use serde::Deserialize;

pub const DEFAULT_FILE: &str = "freshet.toml";
const MAX_DEPTH: usize = 128;
const MAX_EVENT_SIZE: ByteSize = ByteSize::mib(256);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// What ingesting, or one query, may use.
    pub memory: ByteSize,
    pub type_field: Option<String>,
    pub id_field: Option<String>,
    pub time_field: Option<String>,
    /// The table for events without a type.
    pub table: Option<String>,
    pub limits: Limits,
    pub tables: TableKeys,
}

impl Default for Config {
    fn default() -> Self {
        let (type_field, id_field, time_field, table, limits, tables) = Default::default();
        Self { memory: ByteSize::mib(512), type_field, id_field, time_field, table, limits, tables }
    }
}

impl Config {
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let file = file.or(Some(Path::new(DEFAULT_FILE)).filter(|file| file.exists()));
        let mut settings = Figment::new();
        if let Some(file) = file {
            let text =
                std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
            settings = settings.merge(Toml::string(&text));
        }
        // Other variables with the prefix are not ours to refuse.
        let sections = ["memory", "type_field", "id_field", "time_field", "table", "limits", "tables"];
        let variables = Env::prefixed("FRESHET_").split("__").filter(move |key| {
            sections.iter().any(|section| {
                key.as_str().split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(section))
            })
        });
        let describe = |error: figment::Error| {
            let is_variable =
                error.metadata.as_ref().is_some_and(|source| source.name.contains("environment"));
            let source = file
                .filter(|_| !is_variable)
                .map_or_else(|| "FRESHET_* variables".to_owned(), |file| file.display().to_string());
            let key =
                if error.path.is_empty() { String::new() } else { format!(", {}", error.path.join(".")) };
            format!("{source}{key}: {}", error.kind)
        };
        let config: Self = settings
            .merge(variables)
            .extract()
            .map_err(|errors| anyhow!(errors.into_iter().map(describe).join("\n")))?;
        config.validate()?;
        Ok(config)
    }

    fn validate(&self) -> Result<()> {
        let Self { memory, limits, .. } = self;
        ensure!(*memory >= Budget::MINIMUM, "memory is {memory}, but must be at least {}", Budget::MINIMUM);
        ensure!(
            (1..=MAX_DEPTH).contains(&limits.depth),
            "limits.depth is {}, but must be from 1 to {MAX_DEPTH}",
            limits.depth
        );
        let size = limits.event_size;
        ensure!(
            (ByteSize::b(16)..=MAX_EVENT_SIZE).contains(&size),
            "limits.event_size is {size}, but must be from 16 B to {MAX_EVENT_SIZE}"
        );
        Ok(())
    }

    pub fn budget(&self) -> Budget {
        Budget::new(self.memory, cores())
    }

    pub fn rules(&self) -> Rules {
        let default = Envelope::default();
        let envelope = Envelope {
            type_field: self.type_field.clone().unwrap_or(default.type_field),
            default_type: self.table.clone().unwrap_or(default.default_type),
            keys: default.keys.overridden(Some(&KeyOverrides {
                id_field: self.id_field.clone(),
                time_field: self.time_field.clone(),
            })),
        };
        let table_keys =
            self.tables.iter().map(|(name, keys)| (table_name(name, |_| false), keys.clone())).collect();
        Rules { envelope, table_keys, limits: self.limits }
    }
}
