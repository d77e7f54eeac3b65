//! Following the log on the nodes back from one record, with no catalog and in little memory.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::try_join_all;

use crate::cluster::format::log::{Position, Record};
use crate::cluster::format::names::{Names, parse_record};
use crate::cluster::nodes::Node;
use crate::{ChunkInfo, ErrorKind, GetOptions, ListOptions, Result};

const RECORDS_AT_ONCE: usize = 32;
const BYTES_AT_ONCE: u64 = 16 << 20;

/// One record, as the nodes list it.
pub struct Link {
    pub position: Position,
    previous: Position,
    key: String,
    length: u64,
    holders: Vec<Arc<Node>>,
}

/// What one node has yet to list.
struct Source {
    node: Arc<Node>,
    page: VecDeque<ChunkInfo>,
    next: Option<String>,
}

pub struct Chain {
    names: Names,
    sources: Vec<Source>,
    expected: Position,
    /// The number of the record that was given last, and of the last to give.
    last: u64,
    base: u64,
    /// How often a record was missing or damaged. The chain goes on with the next that there is.
    pub gaps: usize,
}

impl Link {
    /// `None` if no copy is whole.
    async fn read(&self) -> Result<Option<Record>> {
        let mut outcome = Ok(None);
        for node in &self.holders {
            let bytes = node.link()?.get(&self.key, GetOptions::new()).await;
            match bytes.and_then(|bytes| Record::verify(&bytes, self.position)) {
                Ok(record) => return Ok(Some(record)),
                Err(error) if matches!(error.kind(), ErrorKind::DataLoss | ErrorKind::NotFound) => {
                }
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}

impl Chain {
    /// With a `base` of 0, it goes on to the first record that there is.
    pub fn new(names: Names, nodes: &[Arc<Node>], tip: Position, base: u64) -> Self {
        let source = |node: &Arc<Node>| Source {
            node: node.clone(),
            page: VecDeque::new(),
            next: None,
        };
        let mut chain = Self {
            names,
            sources: nodes.iter().map(source).collect(),
            expected: tip,
            last: tip.number + 1,
            base,
            gaps: 0,
        };
        chain.rewind();
        chain
    }

    /// Lists again from the records before the one that was given last.
    fn rewind(&mut self) {
        for source in &mut self.sources {
            source.page.clear();
            source.next = Some(self.names.after_record(self.last));
        }
    }

    /// The next record that any node lists, of whichever chain.
    async fn next_listed(&mut self) -> Result<Option<Link>> {
        loop {
            for source in self
                .sources
                .iter_mut()
                .filter(|source| source.page.is_empty())
            {
                if let Some(after) = source.next.take() {
                    let options = ListOptions::new()
                        .prefix(self.names.records())
                        .start_after(after);
                    let page = source.node.link()?.list(options).await?;
                    source.next = page.next().map(Into::into);
                    source.page = page.chunks.into();
                }
            }
            let firsts = self.sources.iter().filter_map(|source| source.page.front());
            let Some(ChunkInfo { key, length, .. }) =
                firsts.min_by_key(|chunk| &chunk.key).cloned()
            else {
                return Ok(None);
            };
            let mut holders = Vec::new();
            for source in &mut self.sources {
                if source.page.pop_front_if(|chunk| chunk.key == key).is_some() {
                    holders.push(source.node.clone());
                }
            }
            if let Some((position, previous)) = parse_record(&key) {
                return Ok(Some(Link {
                    position,
                    previous,
                    key,
                    length,
                    holders,
                }));
            }
        }
    }

    async fn find_expected(&mut self) -> Result<Option<Link>> {
        while let Some(link) = self.next_listed().await?
            && link.position.number >= self.expected.number
        {
            if link.position == self.expected {
                return Ok(Some(link));
            }
        }
        Ok(None)
    }

    /// The next older record, by its name alone.
    pub async fn next_link(&mut self) -> Result<Option<Link>> {
        if self.last <= self.base || self.expected.number == 0 {
            return Ok(None);
        }
        let mut link = self.find_expected().await?;
        if link.is_none() {
            self.gaps += 1;
            self.rewind();
            link = self.next_listed().await?;
            // A record that is newer than the missing one is of another chain, which has another base.
            if link
                .as_ref()
                .is_some_and(|link| link.position.number > self.expected.number)
            {
                self.base = 0;
            }
        }
        let link = link.filter(|link| link.position.number >= self.base);
        self.last = link.as_ref().map_or(0, |link| link.position.number);
        self.expected = link.as_ref().map(|link| link.previous).unwrap_or_default();
        Ok(link)
    }

    /// The next record that is whole.
    pub async fn next_record(&mut self) -> Result<Option<Record>> {
        while let Some(link) = self.next_link().await? {
            match link.read().await? {
                Some(record) => return Ok(Some(record)),
                None => self.gaps += 1,
            }
        }
        Ok(None)
    }

    /// The next few records, the newest first. `None` at the end.
    pub async fn next_records(&mut self) -> Result<Option<Vec<Record>>> {
        let mut links = Vec::new();
        let mut bytes = 0;
        while links.len() < RECORDS_AT_ONCE
            && bytes < BYTES_AT_ONCE
            && let Some(link) = self.next_link().await?
        {
            bytes += link.length;
            links.push(link);
        }
        let records = try_join_all(Vec::from_iter(links.iter().map(Link::read))).await?;
        self.gaps += records.iter().filter(|record| record.is_none()).count();
        Ok((!links.is_empty()).then(|| records.into_iter().flatten().collect()))
    }
}
