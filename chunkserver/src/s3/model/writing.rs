//! Writing the bytes of one object or part, encrypted or not.

use bytes::Bytes;

use super::Backend;
use crate::Result;
use crate::private::PrivateUpload;
use crate::runtime::sizes::FRAME_BYTES;
use crate::s3::cipher::DataKey;
use crate::s3::cipher::frames::{self, Sealer};

pub struct Writing {
    upload: Box<dyn PrivateUpload>,
    sealer: Option<Sealer>,
}

impl Writing {
    /// Starts to write about `size` bytes to a chunk.
    pub async fn start(
        backend: &Backend,
        chunk_key: &str,
        size: u64,
        is_encrypted: bool,
    ) -> Result<Self> {
        let length = match is_encrypted {
            true => frames::stored_length(size),
            false => size,
        };
        Ok(Self {
            upload: backend.start_put(chunk_key, length).await?,
            sealer: is_encrypted.then(Sealer::with_new_key),
        })
    }

    pub async fn write(&mut self, piece: Bytes) -> Result<()> {
        let Some(sealer) = &mut self.sealer else {
            return self.upload.write(piece).await;
        };
        // The sealed copy is outside the memory budget, so it must be small.
        for plain in piece.chunks(FRAME_BYTES) {
            let sealed = sealer.seal(plain);
            if !sealed.is_empty() {
                self.upload.write(sealed).await?;
            }
        }
        Ok(())
    }

    /// Returns the upload, which has yet to be committed, and the data key if there is one.
    pub async fn finish(mut self) -> Result<(Box<dyn PrivateUpload>, Option<DataKey>)> {
        let Some((last, key)) = self.sealer.map(Sealer::finish) else {
            return Ok((self.upload, None));
        };
        if !last.is_empty() {
            self.upload.write(last).await?;
        }
        Ok((self.upload, Some(key)))
    }
}
