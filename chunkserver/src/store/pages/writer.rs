//! Writing sorted entries as the parts of a run.

use std::sync::Arc;

use super::sink::{Destination, Sink};
use crate::format::{Block, BlockBuilder, BlockPlace, PageValue, PartRecord, Slot};
use crate::store::ids::SegmentId;
use crate::store::index::{BlockKind, Part};
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// Dropping it lets go of the segments of the parts that were not taken.
pub struct RunWriter<'a> {
    shared: &'a Arc<Shared>,
    destination: Destination<'a>,
    open: Option<PartWriter>,
    parts: Vec<Arc<Part>>,
    value: Vec<u8>,
}

struct PartWriter {
    sink: Sink,
    capacity_bytes: u64,
    length: u64,
    page: BlockBuilder,
    directory: BlockBuilder,
    top: BlockBuilder,
    entries: u64,
    keys: u64,
}

fn value_bytes(value: PageValue<'_>) -> usize {
    match value {
        PageValue::Fields(fields) => 1 + fields.len(),
        _ => 1,
    }
}

impl<'a> RunWriter<'a> {
    pub fn new(shared: &'a Arc<Shared>, destination: Destination<'a>) -> Self {
        Self {
            shared,
            destination,
            open: None,
            parts: Vec::new(),
            value: Vec::new(),
        }
    }

    /// Whether an entry would have to begin another part.
    pub fn is_full_for(&self, address: &[u8], value: PageValue<'_>) -> bool {
        (self.open.as_ref()).is_some_and(|open| !open.has_room_for(address, value))
    }

    pub async fn add(&mut self, address: &[u8], value: PageValue<'_>) -> Result<()> {
        if self.is_full_for(address, value) {
            Box::pin(self.finish()).await?;
        }
        let open = match &mut self.open {
            Some(open) => open,
            none => none.insert(PartWriter::new(Sink::open(self.shared, self.destination)?)),
        };
        if !open.has_room_for(address, value) {
            let message = "a chunk's record does not fit a segment of the drives that are present";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        value.write(&mut self.value);
        open.page.add(address, &self.value);
        open.entries += 1;
        if let Some((Slot::ALL, key)) = Slot::split_address(address) {
            open.directory.add_to_filter(key);
            open.keys += 1;
        }
        if open.page.bytes_max_with(0) >= self.shared.config.index.page_bytes {
            Box::pin(open.write_page(self.shared)).await?;
        }
        Ok(())
    }

    /// Makes the last part durable.
    pub async fn finish(&mut self) -> Result<()> {
        if let Some(open) = self.open.take() {
            self.parts.push(Arc::new(open.finish(self.shared).await?));
        }
        Ok(())
    }

    /// The caller puts them among the runs at once.
    pub fn take_parts(&mut self) -> Vec<Arc<Part>> {
        std::mem::take(&mut self.parts)
    }
}

impl Drop for RunWriter<'_> {
    fn drop(&mut self) {
        for part in &self.parts {
            let _ = self.shared.try_step(|engine| {
                engine.release_index_segment(part.segment());
                Ok(())
            });
        }
    }
}

impl PartWriter {
    fn new(sink: Sink) -> Self {
        Self {
            capacity_bytes: sink.capacity_bytes(),
            sink,
            length: 0,
            page: BlockBuilder::default(),
            directory: BlockBuilder::default(),
            top: BlockBuilder::default(),
            entries: 0,
            keys: 0,
        }
    }

    /// Whether the part could still be finished with this entry as its last.
    fn has_room_for(&self, address: &[u8], value: PageValue<'_>) -> bool {
        let pointer_bytes = address.len() + BlockPlace::VALUE_BYTES_MAX;
        let bytes = self.page.bytes_max_with(address.len() + value_bytes(value))
            + self.directory.bytes_max_with(pointer_bytes)
            + self.top.bytes_max_with(pointer_bytes);
        self.length + bytes as u64 <= self.capacity_bytes
    }

    async fn append(&mut self, block: &[u8]) -> Result<BlockPlace> {
        let place = BlockPlace {
            offset: self.length,
            length: block.len() as u64,
        };
        self.length = place.end();
        self.sink.append(block).await?;
        tokio::task::yield_now().await;
        Ok(place)
    }

    /// Lookups will want a directory as soon as the run is in place.
    fn cache(&self, shared: &Shared, place: BlockPlace, directory: &[u8]) {
        let block = Block::decode(directory).expect("it was just encoded");
        let key = (SegmentId(self.sink.number()), place.offset);
        (shared.cache).insert(BlockKind::Directory, key, Arc::new(block));
    }

    async fn write_page(&mut self, shared: &Shared) -> Result<()> {
        let page = self.page.finish();
        let place = self.append(&page).await?;
        self.directory.add(self.page.last_key(), &place.to_value());
        if self.directory.count() >= shared.config.index.directory_pages {
            self.write_directory(shared).await?;
        }
        Ok(())
    }

    async fn write_directory(&mut self, shared: &Shared) -> Result<()> {
        let has_filter = self.directory.has_filter();
        let directory = self.directory.finish();
        let place = self.append(&directory).await?;
        self.top.add(self.directory.last_key(), &place.to_value());
        if has_filter {
            self.cache(shared, place, &directory);
        }
        Ok(())
    }

    async fn finish(mut self, shared: &Shared) -> Result<Part> {
        if self.page.count() > 0 {
            self.write_page(shared).await?;
        }
        if self.directory.count() > 0 {
            self.write_directory(shared).await?;
        }
        let block = self.top.finish();
        let top = self.append(&block).await?;
        self.cache(shared, top, &block);
        let record = PartRecord {
            segment: self.sink.number(),
            shard_bytes: self.sink.shard_bytes() as u32,
            top,
            last_address: self.top.last_key().into(),
            entries: self.entries,
            keys: self.keys,
        };
        let home = self.sink.finish(self.length).await?;
        Ok(Part { record, home })
    }
}
