//! Flushes. A client remembers its own buffered writes, so it can ask about exactly those, also
//! after the server has restarted.

use chunkserver_proto::v1 as pb;

use super::Client;
use crate::{Error, ErrorKind, FlushToken, Result};

/// Past this many, the oldest tokens are flushed. Most often their writes are long durable.
const TOKENS_MAX: usize = 1 << 16;

fn is_loss(error: &Error) -> bool {
    error.kind() == ErrorKind::BufferedWriteLost
}

impl Client {
    /// Makes the buffered writes of this client and its clones durable, or says that one was lost.
    /// The connections close when the last clone is dropped.
    pub async fn close(&self) -> Result<()> {
        self.flush_own().await
    }

    /// Makes a buffered write durable, or says that it was lost.
    ///
    /// Without a token it does so for the writes of this client and its clones, and for all that
    /// the server has acknowledged since it started. A client that has made no buffered write must
    /// mean those of others, so its flush also fails if the server's last run ended in a crash.
    pub async fn flush(&self, token: Option<FlushToken>) -> Result<()> {
        let Some(token) = token.map(u64::from) else {
            if !self.buffered.state.lock().has_written {
                return self.flush_one(None).await;
            }
            self.flush_own().await?;
            return self.flush_current_run().await;
        };
        let outcome = self.flush_one(Some(token)).await;
        if outcome.as_ref().err().is_none_or(is_loss) {
            self.buffered.forget(&[token]);
        }
        outcome
    }

    /// Makes all that the server has acknowledged since it started durable, or says that some of it
    /// was lost. It says nothing of earlier writes.
    pub async fn flush_current_run(&self) -> Result<()> {
        self.flush_many(&[], true).await
    }

    /// Notes the token of a write that was acknowledged from memory.
    pub(super) async fn remember(&self, token: FlushToken) {
        let count = {
            let mut state = self.buffered.state.lock();
            state.has_written = true;
            state.tokens.insert(token.into());
            state.tokens.len()
        };
        if count > TOKENS_MAX
            && let Ok(_trimming) = self.buffered.trimming.try_lock()
        {
            let oldest = self.buffered.oldest_up_to(u64::MAX);
            match self.flush_many(&oldest, false).await {
                Ok(()) => {}
                Err(error) if is_loss(&error) => self.buffered.state.lock().loss = Some(error),
                // The next write tries again.
                Err(_) => return,
            }
            self.buffered.forget(&oldest);
        }
    }

    async fn flush_own(&self) -> Result<()> {
        let last = self.buffered.state.lock().tokens.last().copied();
        while let Some(last) = last
            && let tokens = self.buffered.oldest_up_to(last)
            && !tokens.is_empty()
        {
            self.flush_many(&tokens, false).await?;
            self.buffered.forget(&tokens);
        }
        let loss = self.buffered.state.lock().loss.clone();
        loss.map_or(Ok(()), Err)
    }

    async fn flush_one(&self, flush_token: Option<u64>) -> Result<()> {
        let request = pb::FlushRequest { flush_token };
        let reply = self.link.chunks().flush(request).await;
        self.message(reply).map(drop)
    }

    async fn flush_many(&self, tokens: &[u64], current_run: bool) -> Result<()> {
        let request = pb::FlushWritesRequest {
            flush_tokens: tokens.into(),
            current_run,
        };
        let reply = self.link.chunks().flush_writes(request).await;
        self.message(reply).map(drop)
    }
}
