//! The clock, randomness and durable steps, passed in so that tests can replace them.

use std::io;
use std::sync::Arc;

use uuid::Uuid;

use crate::time::Micros;

/// A change that outlives the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Put,
    Delete,
    LedgerCommit,
    CatalogCommit,
}

pub trait Env: Send + Sync + 'static {
    fn now(&self) -> Micros;

    fn random(&self) -> u128;

    /// An error here stands for a step that never happened.
    fn before(&self, _step: Step) -> io::Result<()> {
        Ok(())
    }

    /// An error here stands for a step that happened but whose reply was lost.
    fn after(&self, _step: Step) -> io::Result<()> {
        Ok(())
    }

    /// A unique id that records when it was made.
    fn new_id(&self) -> Uuid {
        let [random @ .., _, _, _, _, _, _] = self.random().to_le_bytes();
        uuid::Builder::from_unix_timestamp_millis((self.now() / 1000) as u64, &random).into_uuid()
    }
}

pub type SharedEnv = Arc<dyn Env>;

/// When [`Env::new_id`] made `id`, to the millisecond.
pub fn made_at(id: Uuid) -> Micros {
    (id.as_u128() >> 80) as Micros * 1000
}

pub struct SystemEnv;

impl Env for SystemEnv {
    fn now(&self) -> Micros {
        chrono::Utc::now().timestamp_micros()
    }

    fn random(&self) -> u128 {
        rand::random()
    }
}
