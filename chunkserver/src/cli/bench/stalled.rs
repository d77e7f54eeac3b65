//! Clients that open a stream and then stop, to see whether the others keep moving.

use anyhow::{Context, Result};
use chunkserver::client::{Download, Upload};
use chunkserver::{Client, GetOptions, PutOptions};
use futures::{StreamExt, TryStreamExt, stream};

use super::chunks::{OwnChunks, Place, Writer};
use super::payload::Payload;
use crate::cli::connection::Connection;

/// Far more than fits the buffers between the server's store and a reader.
const CHUNK_BYTES: u64 = 64 << 20;
/// What a put sends before it stalls: part of a stripe, which the server has to hold or spill.
const SENT_MIB: u64 = 4;
const OPENED_AT_ONCE: usize = 16;

/// Streams that stay open, unmoving, until this is dropped. Each has a connection to itself:
/// on a shared one, it would use up the client's own flow-control window.
#[derive(Default)]
pub struct Stalled {
    _puts: Vec<(Client, Upload)>,
    _gets: Vec<(Client, Download)>,
}

impl Stalled {
    pub async fn start(
        server: &Connection,
        chunks: &OwnChunks<Client>,
        count: u16,
    ) -> Result<Self> {
        if count == 0 {
            return Ok(Self::default());
        }
        let unread = chunks.unused();
        chunks
            .write(unread, Place::Whole, CHUNK_BYTES, Writer::FASTEST)
            .await?;
        chunks.target.flush(None).await?;
        let connect = || server.connect_with(server.options().connections(1));
        let piece = Payload::repeating().piece(0, 0, 1 << 20);

        let put = async |_| {
            let client = connect().await?;
            let key = chunks.key(chunks.unused());
            let mut upload = client.put_stream(&key, PutOptions::new()).await?;
            for _ in 0..SENT_MIB {
                upload.write(piece.clone()).await?;
            }
            anyhow::Ok((client, upload))
        };
        let get = async |_| {
            let client = connect().await?;
            let key = chunks.key(unread);
            let download = client.get_stream(&key, GetOptions::new()).await?;
            anyhow::Ok((client, download))
        };
        let puts = stream::iter(0..count / 2).map(put);
        let puts = puts.buffer_unordered(OPENED_AT_ONCE).try_collect();
        let gets = stream::iter(count / 2..count).map(get);
        let gets = gets.buffer_unordered(OPENED_AT_ONCE).try_collect();
        Ok(Self {
            _puts: puts.await.context("opening the stalled puts")?,
            _gets: gets.await.context("opening the stalled gets")?,
        })
    }
}
