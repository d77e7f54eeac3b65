//! Going through the entries of one run, or of several as one, in the order of their addresses.

use std::sync::Arc;

use futures::future::try_join_all;

use super::blocks::{BlockReader, malformed};
use crate::Result;
use crate::format::{Block, BlockCursor, PageValue, Slot};
use crate::store::index::{BlockKind, Part, Run};

/// The first entry of a block from an address on. The block's parent has promised one.
pub fn seek(block: Arc<Block>, address: &[u8]) -> Result<BlockCursor> {
    block.seek(address).ok_or_else(malformed)
}

/// Points at one entry of a run.
struct RunCursor {
    reader: BlockReader,
    /// The present part, and those after it.
    parts: std::vec::IntoIter<Arc<Part>>,
    part: Arc<Part>,
    top: BlockCursor,
    directory: BlockCursor,
    page: BlockCursor,
}

impl RunCursor {
    /// `None` if the run has no entry from the address on.
    async fn seek(mut reader: BlockReader, run: &Run, address: &[u8]) -> Result<Option<Self>> {
        let address = address.max(&run.start);
        let mut parts = run.parts_from(address).to_vec().into_iter();
        let Some(part) = parts.next() else {
            return Ok(None);
        };
        let top = seek(reader.top(&part).await?, address)?;
        let directory = seek(
            reader.child(&part, &top, BlockKind::Directory).await?,
            address,
        )?;
        let page = seek(
            reader.child(&part, &directory, BlockKind::Page).await?,
            address,
        )?;
        Ok(Some(Self {
            reader,
            parts,
            part,
            top,
            directory,
            page,
        }))
    }

    /// Goes to the first entry of the next page. Returns false at the end of the run.
    async fn turn_page(&mut self) -> Result<bool> {
        let reader = &mut self.reader;
        if !self.directory.advance() {
            if !self.top.advance() {
                let Some(part) = self.parts.next() else {
                    return Ok(false);
                };
                self.top = seek(reader.top(&part).await?, b"")?;
                self.part = part;
            }
            let directory = reader.child(&self.part, &self.top, BlockKind::Directory);
            self.directory = seek(directory.await?, b"")?;
        }
        let page = reader.child(&self.part, &self.directory, BlockKind::Page);
        self.page = seek(page.await?, b"")?;
        Ok(true)
    }
}

/// An entry of a page.
pub struct PageEntry<'a> {
    pub address: &'a [u8],
    pub slot: Slot,
    pub key: &'a [u8],
    pub value: PageValue<'a>,
}

/// Goes through several runs. Where they have the same address, it gives the newest entry.
pub struct Scan {
    /// The newest first. Each has an entry left.
    cursors: Vec<RunCursor>,
    /// Those that point at the least address, in order.
    least: Vec<usize>,
}

impl Scan {
    /// The runs are given oldest first.
    pub async fn seek(
        runs: &[Run],
        address: &[u8],
        reader: impl Fn(&Run) -> BlockReader,
    ) -> Result<Self> {
        let seeks = runs
            .iter()
            .rev()
            .map(|run| RunCursor::seek(reader(run), run, address));
        let cursors = try_join_all(Vec::from_iter(seeks)).await?;
        let mut scan = Self {
            cursors: cursors.into_iter().flatten().collect(),
            least: Vec::new(),
        };
        scan.find_least();
        Ok(scan)
    }

    fn find_least(&mut self) {
        self.least.clear();
        for (at, cursor) in self.cursors.iter().enumerate() {
            let least = self
                .least
                .first()
                .map(|&least| self.cursors[least].page.key());
            match least.map(|least| cursor.page.key().cmp(least)) {
                Some(std::cmp::Ordering::Greater) => continue,
                Some(std::cmp::Ordering::Less) => self.least.clear(),
                _ => {}
            }
            self.least.push(at);
        }
    }

    /// `None` at the end.
    pub fn entry(&self) -> Result<Option<PageEntry<'_>>> {
        let Some(&least) = self.least.first() else {
            return Ok(None);
        };
        let page = &self.cursors[least].page;
        let (slot, key) = Slot::split_address(page.key()).ok_or_else(malformed)?;
        Ok(Some(PageEntry {
            address: page.key(),
            slot,
            key,
            value: PageValue::decode(page.value()).ok_or_else(malformed)?,
        }))
    }

    pub async fn advance(&mut self) -> Result<()> {
        while let Some(at) = self.least.pop() {
            let cursor = &mut self.cursors[at];
            if !cursor.page.advance() && !Box::pin(cursor.turn_page()).await? {
                self.cursors.remove(at);
            }
        }
        self.find_least();
        Ok(())
    }
}
