//! Sorting more records than fit the memory, in scratch files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::PathBuf;

use crate::Result;
use crate::store::config::PoolConfig;
use crate::store::pages::{scratch_error, scratch_file};

/// This many files of one size are merged into one.
const FAN_IN: usize = 32;
const FILE_BUFFER_BYTES: usize = 64 << 10;
/// What a record takes in memory, besides its bytes.
const OVERHEAD_BYTES: usize = 48;

/// Takes records in any order, and gives them back in the order of their bytes.
pub struct Sorter {
    folder: PathBuf,
    memory_bytes_max: usize,
    records: Vec<Vec<u8>>,
    memory_bytes: usize,
    /// Each is sorted. With it goes how many merges it has been through.
    files: Vec<(u32, File)>,
}

type Source = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>;

fn read_records(file: File) -> Source {
    let mut input = BufReader::with_capacity(FILE_BUFFER_BYTES, file);
    let mut next = move || {
        if input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let mut record = vec![0; u32::from_le_bytes(length) as usize];
        input.read_exact(&mut record).map(|()| Some(record))
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}

fn merged(mut sources: Vec<Source>) -> impl Iterator<Item = io::Result<Vec<u8>>> + Send {
    let mut heads = BinaryHeap::new();
    let mut unread = Vec::from_iter(0..sources.len());
    let mut next = move || {
        for at in unread.drain(..) {
            heads.extend(
                sources[at]
                    .next()
                    .transpose()?
                    .map(|head| Reverse((head, at))),
            );
        }
        Ok(heads.pop().map(|Reverse((least, at))| {
            unread.push(at);
            least
        }))
    };
    std::iter::from_fn(move || next().transpose())
}

impl Sorter {
    /// It takes as much memory as one of the index's tables.
    pub fn new(config: &PoolConfig) -> Self {
        let folder = config.settings.scratch.clone();
        let folder = folder.expect("a tool for a stopped pool has a scratch folder");
        Self::with_memory(folder, config.index.table_bytes as usize)
    }

    fn with_memory(folder: PathBuf, memory_bytes_max: usize) -> Self {
        Self {
            folder,
            memory_bytes_max,
            records: Vec::new(),
            memory_bytes: 0,
            files: Vec::new(),
        }
    }

    pub fn add(&mut self, record: Vec<u8>) -> Result<()> {
        self.memory_bytes += record.capacity() + OVERHEAD_BYTES;
        self.records.push(record);
        if self.memory_bytes >= self.memory_bytes_max {
            let records = self.take_sorted();
            self.spill(0, records)?;
        }
        Ok(())
    }

    fn take_sorted(&mut self) -> Source {
        self.memory_bytes = 0;
        self.records.sort_unstable();
        Box::new(std::mem::take(&mut self.records).into_iter().map(Ok))
    }

    fn spill(&mut self, merges: u32, records: Source) -> Result<()> {
        let mut output = BufWriter::with_capacity(FILE_BUFFER_BYTES, scratch_file(&self.folder)?);
        let write = || {
            for record in records {
                let record = record?;
                output.write_all(&(record.len() as u32).to_le_bytes())?;
                output.write_all(&record)?;
            }
            let mut file = output.into_inner()?;
            file.rewind().map(|()| file)
        };
        self.files.push((merges, write().map_err(scratch_error)?));
        let first = self.files.len().checked_sub(FAN_IN);
        let Some(first) = first.filter(|&first| self.files[first].0 == merges) else {
            return Ok(());
        };
        let inputs = self
            .files
            .drain(first..)
            .map(|(_, file)| read_records(file));
        let inputs = inputs.collect();
        self.spill(merges + 1, Box::new(merged(inputs)))
    }

    pub fn into_sorted(mut self) -> impl Iterator<Item = Result<Vec<u8>>> + Send {
        let in_memory = self.take_sorted();
        let files = self.files.into_iter().map(|(_, file)| read_records(file));
        merged(files.chain([in_memory]).collect()).map(|record| record.map_err(scratch_error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_in_order_through_two_levels_of_files() {
        let folder = tempfile::tempdir().unwrap();
        let mut sorter = Sorter::with_memory(folder.path().into(), 200);
        let record = |number: u64| (number * 7919 % 1009).to_string().into_bytes();
        let mut records = Vec::from_iter((0..5001).map(record));
        records
            .iter()
            .for_each(|record| sorter.add(record.clone()).unwrap());
        assert!(sorter.files[0].0 == 2 && sorter.files.len() < 3 * FAN_IN);
        records.sort();
        assert_eq!(
            sorter.into_sorted().collect::<Result<Vec<_>>>().unwrap(),
            records
        );
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
