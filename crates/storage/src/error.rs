//! Storage failures, worded for the person who must mend them.

use std::error::Error;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {location}: {cause}")]
pub struct StorageError {
    action: &'static str,
    location: String,
    cause: String,
    not_found: bool,
}

impl StorageError {
    pub(crate) fn new(action: &'static str, location: &str, error: &(dyn Error + 'static)) -> Self {
        // Each layer repeats the path; only the innermost says what went wrong.
        let innermost = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        Self {
            action,
            location: location.strip_prefix("file://").unwrap_or(location).to_owned(),
            cause: innermost.to_string(),
            not_found: matches!(error.downcast_ref(), Some(object_store::Error::NotFound { .. })),
        }
    }
}

pub fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref::<StorageError>().is_some_and(|error| error.not_found)
}
