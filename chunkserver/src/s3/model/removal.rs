//! Destroying many versions of one key in a few batches.

use s3s::{S3Error, S3ErrorCode};

use super::Backend;
use super::history::History;
use super::names::ObjectName;
use super::record::Micros;
use super::version::{Stored, Version};
use crate::s3::error::{Refusal, Result};

/// A version takes two of the 1,000 operations of a batch if it has parts. With a foreign id it
/// takes one more, and the batch may have to be split.
const VERSIONS_AT_ONCE: usize = 490;

/// Says whether to destroy a version that was found, given the index of its id.
pub type Judge<'a> = dyn Fn(usize, &History, &Stored) -> Result<bool> + Sync + 'a;

/// The version that was destroyed, if it was there and its judge agreed.
pub type Removed = Result<Option<Version>>;

pub struct Removal<'a> {
    pub backend: &'a Backend,
    pub name: &'a ObjectName,
    /// A version that is locked at this time stays.
    pub now: Micros,
    pub bypasses_governance: bool,
    pub judge: &'a Judge<'a>,
}

/// The same refusal, for another version.
pub fn duplicate(refusal: &Refusal) -> Refusal {
    let mut error = S3Error::with_message(refusal.0.code().clone(), refusal.to_string());
    if let Some(status) = refusal.0.status_code() {
        error.set_status_code(status);
    }
    Refusal(error)
}

/// A shorter batch is less likely to lose a race. And a batch must fit one stripe, of which a pool
/// of small zones has short ones.
fn fewer_may_pass(refusal: &Refusal) -> bool {
    refusal.is_race() || *refusal.0.code() == S3ErrorCode::InvalidArgument
}

impl Removal<'_> {
    /// Returns what became of each id. A version that has to stay holds up no other.
    pub async fn run(&self, ids: &[&str]) -> Vec<Removed> {
        let mut outcomes = Vec::new();
        let mut at_once = VERSIONS_AT_ONCE;
        while outcomes.len() < ids.len() {
            let first = outcomes.len();
            let some = &ids[first..ids.len().min(first + at_once)];
            let outcome = match some {
                [_] => retrying!(self.attempt(first, some).await),
                _ => self.attempt(first, some).await,
            };
            match outcome {
                Ok(removed) => {
                    outcomes.extend(removed);
                    at_once = VERSIONS_AT_ONCE.min(2 * at_once);
                }
                Err(refusal) if some.len() > 1 && fewer_may_pass(&refusal) => {
                    at_once = some.len() / 2;
                }
                Err(refusal) => outcomes.extend(some.iter().map(|_| Err(duplicate(&refusal)))),
            }
        }
        outcomes
    }

    async fn attempt(&self, first: usize, ids: &[&str]) -> Result<Vec<Removed>> {
        let history = History::load_to_remove(self.backend, self.name, ids.len()).await?;
        let mut chosen = Vec::new();
        let mut outcomes = Vec::new();
        for (index, id) in ids.iter().enumerate() {
            match self.choose(&history, first + index, id, &mut chosen).await {
                Err(refusal) if refusal.is_race() => return Err(refusal),
                outcome => outcomes.push(outcome),
            }
        }
        if !chosen.is_empty() {
            history
                .remove(self.backend, &chosen, self.now, self.bypasses_governance)
                .await?;
        } else if outcomes.iter().any(Result::is_ok) {
            history.confirm(self.backend).await?;
        }
        Ok(outcomes)
    }

    /// Adds the version `id` to `chosen`, if it is to go and is not there yet.
    async fn choose(
        &self,
        history: &History,
        index: usize,
        id: &str,
        chosen: &mut Vec<Stored>,
    ) -> Removed {
        let Some(stored) = history.find(self.backend, id).await? else {
            return Ok(None);
        };
        let is_repeated = chosen.iter().any(|other| other.value.id == stored.value.id);
        if is_repeated || !(self.judge)(index, history, &stored)? {
            return Ok(None);
        }
        stored.check_known()?;
        let version = stored.value.clone();
        version.check_not_locked(self.now, self.bypasses_governance)?;
        chosen.push(stored);
        Ok(Some(version))
    }
}
