//! Making buffered writes durable, or saying that they were lost.

use std::sync::Arc;

use super::waiting::{retry, wait};
use crate::store::engine::{Blocked, Engine};
use crate::store::errors::invalid;
use crate::store::ids::EntryNumber;
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, FlushToken, Result};

pub async fn flush(shared: &Arc<Shared>, token: Option<FlushToken>) -> Result<()> {
    shared.while_open(make_durable(shared, token)).await
}

async fn make_durable(shared: &Arc<Shared>, token: Option<FlushToken>) -> Result<()> {
    let last = shared.look(|engine| engine.journal().last());
    let number = token.map_or(last, |token| EntryNumber(token.into()));
    if number > last {
        return Err(invalid(format!(
            "this pool has not given out the token {}",
            number.0
        )));
    }
    let attempt = |engine: &mut Engine| {
        let journal = engine.journal();
        let is_void = token.is_some() && journal.lost().contains(number);
        if !is_void && journal.has_pending_up_to(number) {
            return Err(match engine.barred_for_now() {
                Some(error) => error.clone().into(),
                None => Blocked::Entry(engine.durable(number)),
            });
        }
        let what = match token {
            Some(_) if is_void => "the buffered write",
            None if journal.has_lost_buffered() => {
                "a buffered write since the store opened (flush its token to tell which)"
            }
            // The entry is durable, but its acknowledgement may be held.
            _ => return Ok(engine.durable(number)),
        };
        if journal.is_barred() {
            // Until a checkpoint has recorded the loss, a crash could still undo it.
            return Err(Blocked::Soon);
        }
        let message = format!("{what} was lost before it became durable; write it again");
        Err(Error::new(ErrorKind::BufferedWriteLost, message).into())
    };
    wait(retry(shared, |_| shared.quiet_step(attempt)).await?).await
}
