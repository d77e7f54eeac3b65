//! An upload. A task writes its blob, so that one which stalls can lose its memory to others.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use chunkserver_ec::crc32c_append;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::blobs::{NewBlob, Writer};
use super::commit::commit;
use super::format::layout::{Footer, Span};
use super::nodes::unavailable;
use super::shared::Shared;
use crate::api::{Namespace, Position};
use crate::meta::{Draft, Write};
use crate::private::PrivateUpload;
use crate::{
    ChunkUpload, Error, ErrorKind, FlushToken, Lifetime, PutOptions, Receipt, Result, limits,
};

pub struct Upload {
    shared: Arc<Shared>,
    key: String,
    position: Position,
    options: PutOptions,
    length: u64,
    crc32c: u32,
    state: State,
}

enum State {
    Writing(
        mpsc::Sender<Message>,
        AbortOnDropHandle<Result<Option<NewBlob>>>,
    ),
    Written(Option<NewBlob>),
    Failed(Error),
}

enum Message {
    Data(Bytes),
    End(Box<Footer>),
}

fn cut_short() -> Error {
    unavailable("the upload was cut short".into())
}

async fn write_blob(
    shared: Arc<Shared>,
    mut messages: mpsc::Receiver<Message>,
    length_hint: Option<u64>,
    lifetime: Lifetime,
) -> Result<Option<NewBlob>> {
    let mut writer = Writer::new(&shared, length_hint.unwrap_or(0), lifetime).for_client();
    loop {
        let forfeited = writer.forfeited();
        let message = tokio::select! {
            biased;
            message = messages.recv() => message,
            error = forfeited => return Err(error),
        };
        match message.ok_or_else(cut_short)? {
            Message::Data(data) => writer.write(&data).await?,
            Message::End(footer) => return writer.finish(*footer).await,
        }
    }
}

impl Upload {
    pub fn start(
        shared: &Arc<Shared>,
        namespace: Namespace,
        key: &str,
        position: Position,
        options: PutOptions,
    ) -> Result<Self> {
        options.check_limits(namespace, key, position)?;
        shared.check_writable()?;
        let (sender, messages) = mpsc::channel(1);
        let task = tokio::spawn(write_blob(
            shared.clone(),
            messages,
            options.length_hint,
            options.lifetime,
        ));
        let state = State::Writing(sender, AbortOnDropHandle::new(task));
        Ok(Self {
            shared: shared.clone(),
            key: key.into(),
            position,
            options,
            length: 0,
            crc32c: 0,
            state,
        })
    }

    /// Passes a message to the task, and waits for the task if it has ended or `is_last`.
    async fn send(&mut self, message: Message, is_last: bool) -> Result<()> {
        // It stays failed if this future is dropped.
        self.state = match std::mem::replace(&mut self.state, State::Failed(cut_short())) {
            State::Writing(sender, task) => match sender.send(message).await {
                Ok(()) if !is_last => State::Writing(sender, task),
                _ => task
                    .await
                    .unwrap_or_else(|_| Err(cut_short()))
                    .map_or_else(State::Failed, State::Written),
            },
            state => state,
        };
        match &self.state {
            State::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    async fn commit(&mut self) -> Result<Receipt> {
        let namespace = Namespace::of(&self.key);
        self.options
            .check_limits(namespace, &self.key, self.position)?;
        let footer = Footer {
            key: self.key.clone(),
            is_edit: !matches!(self.position, Position::Replace | Position::Append(0)),
            spans: vec![Span {
                at: self.position.offset(),
                length: self.length,
            }],
            attributes: self.options.attributes.clone(),
            ..Footer::default()
        };
        self.send(Message::End(footer.into()), true).await?;
        let State::Written(blob) = std::mem::replace(&mut self.state, State::Failed(cut_short()))
        else {
            return Err(cut_short());
        };
        let options = &self.options;
        let draft = Draft {
            key: &self.key,
            position: self.position,
            options,
            length: self.length,
        };
        let write = Write {
            namespace,
            draft: Some(draft),
            batch: &options.batch,
        };
        let outcome = commit(&self.shared, write, blob.as_ref()).await;
        if let Err(ErrorKind::ConditionFailed | ErrorKind::NotFound) =
            outcome.as_ref().map_err(Error::kind)
        {
            self.state = State::Written(blob);
        }
        let mut composed = outcome?;
        let chunk = composed.remove(0);
        // A buffered write is durable at once, so any token will do.
        let token =
            (options.buffered && options.batch.is_empty()).then_some(FlushToken(chunk.version.0));
        Ok(Receipt {
            chunk,
            token,
            composed,
        })
    }
}

#[async_trait]
impl ChunkUpload for Upload {
    async fn write(&mut self, data: Bytes) -> Result<()> {
        self.length += data.len() as u64;
        if let Err(error) = limits::check_length(self.position.offset() + self.length) {
            self.state = State::Failed(error);
        }
        self.crc32c = crc32c_append(self.crc32c, &data);
        self.send(Message::Data(data), false).await
    }

    async fn flush_hint(&mut self) -> Result<()> {
        Ok(())
    }

    fn set_attribute(&mut self, name: &str, value: &str) {
        self.options.attributes.insert(name.into(), value.into());
    }

    fn crc32c(&self) -> u32 {
        self.crc32c
    }

    async fn finish(mut self: Box<Self>) -> Result<Receipt> {
        self.commit().await
    }
}

#[async_trait]
impl PrivateUpload for Upload {
    async fn try_finish(&mut self, options: PutOptions) -> Result<Receipt> {
        self.options = options;
        self.commit().await
    }
}
