//! The client as a back end of the [`Chunks`] trait.

use async_trait::async_trait;
use bytes::Bytes;

use super::{Client, Upload};
use crate::api::{Namespace, Position};
use crate::grpc::messages::edit;
use crate::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, DeleteOptions, Deletion, FlushToken,
    GetOptions, ListOptions, Page, PoolInfo, PutOptions, Result,
};

#[async_trait]
impl Chunks for Client {
    async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        let upload = Upload::start(self, key, Position::Replace, options)?;
        Ok(Box::new(upload))
    }

    async fn append_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        let upload = Upload::start(self, key, Position::Append(at), options)?;
        Ok(Box::new(upload))
    }

    async fn write_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        let upload = Upload::start(self, key, Position::Overwrite(at), options)?;
        Ok(Box::new(upload))
    }

    async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Box<dyn ChunkDownload>> {
        Ok(Box::new(Self::get_stream(self, key, options).await?))
    }

    async fn get(&self, key: &str, options: GetOptions) -> Result<Bytes> {
        Self::get(self, key, options).await
    }

    async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        Self::stat(self, key).await
    }

    async fn list(&self, options: ListOptions) -> Result<Page> {
        Self::list(self, options).await
    }

    async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        Self::delete(self, key, options).await
    }

    async fn flush(&self, token: Option<FlushToken>) -> Result<()> {
        Self::flush(self, token).await
    }

    async fn info(&self) -> Result<PoolInfo> {
        Self::info(self).await
    }

    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion> {
        let request = edit::encode_delete_prefix(prefix, after);
        let reply = self.link.chunks().delete_prefix(request).await;
        self.message(reply).map(edit::decode_deletion)
    }

    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>> {
        batch.check_limits(Namespace::Public, None)?;
        let reply = self.link.chunks().batch(edit::encode_batch(batch)).await;
        self.message(reply).map(edit::decode_composed)
    }
}
