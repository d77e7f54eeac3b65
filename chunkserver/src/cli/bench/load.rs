//! The flags that describe a load, and the rows that they ask for.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use chunkserver::limits::CHUNK_BYTES_MAX;
use clap::{ValueEnum, value_parser};
use serde::Serialize;

use crate::cli::output::note;
use crate::cli::units::{parse_duration, parse_size};

const JOBS_MAX: u64 = 65_536;
const COUNT_MAX: u64 = 100_000_000;

/// One kind of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Work {
    /// Put new chunks
    Write,
    /// Grow new chunks by appends of --io-size
    Append,
    /// Get whole chunks, each once, in random order
    Read,
    /// Get --io-size bytes at random places
    #[value(aliases = ["small-read", "random-read"])]
    Randread,
    /// Overwrite --io-size bytes at random places
    Randwrite,
    /// Get or overwrite chunks at random, as --read-percent says
    Mixed,
    /// Overwrite chunks at random
    Churn,
}

impl Work {
    /// Whether it makes its own chunks, instead of needing some to be there.
    pub fn creates(self) -> bool {
        matches!(self, Self::Write | Self::Append)
    }

    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::Randread)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&flag_word(*self))
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Load")]
pub struct Load {
    /// The kinds of work, run in this order for each job count
    #[arg(long, value_delimiter = ',', default_value = "write,read")]
    pub rw: Vec<Work>,
    /// The numbers of concurrent jobs to sweep over
    #[arg(long, value_delimiter = ',', default_value = "8", value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1..=JOBS_MAX))]
    pub jobs: Vec<u64>,
    /// The length of each chunk
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = length)]
    pub chunk_size: u64,
    /// The chunks in each row, over all jobs [default: 32, or 2 a job if that is more]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=COUNT_MAX))]
    pub chunks: Option<u64>,
    /// Give each row this much for each of its jobs, instead of a fixed number of chunks
    #[arg(long, value_name = "SIZE", conflicts_with = "chunks", value_parser = positive_size)]
    pub size_per_job: Option<u64>,
    /// The bytes in one request [default: 4KiB at random places, 1MiB for append, the chunk for read]
    ///
    /// A put is one stream whatever this says, fed in pieces of this size up to 1 MiB.
    #[arg(long, value_name = "SIZE", value_parser = length)]
    pub io_size: Option<u64>,
    /// The requests in a row that picks at random [default: 2000 small ones, or else --chunks]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=COUNT_MAX))]
    pub ops: Option<u64>,
    /// The share of a mixed row's requests that are reads
    #[arg(long, default_value_t = 70, value_name = "PERCENT")]
    #[arg(value_parser = value_parser!(u32).range(..=100))]
    pub read_percent: u32,
    /// Acknowledge writes from memory; a row still ends with a flush, which is timed
    #[arg(long)]
    pub buffered: bool,
    /// Leave what is read to its CRCs, and save the time of comparing it with what was written
    #[arg(long)]
    pub no_compare: bool,
    /// Slow each writer down to this many bytes a second
    #[arg(long, value_name = "SIZE", value_parser = positive_size)]
    pub writer_rate: Option<u64>,
    /// Leave the pool idle for this long before each read row
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub pause: Option<Duration>,
    /// Decides the order of reads and overwrites
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub seed: u64,
}

/// One row to be measured.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub work: Work,
    pub jobs: u64,
    pub chunks: u64,
}

impl Step {
    /// Cuts a sweep so that each row that creates chunks can start on a fresh pool.
    pub fn by_pool(steps: &[Self]) -> impl Iterator<Item = &[Self]> {
        steps.chunk_by(|_, next| !next.work.creates())
    }
}

impl Load {
    /// The rows, in the order in which they run.
    pub fn steps(&self) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for &jobs in &self.jobs {
            let chunks = self.chunks_for(jobs);
            ensure!(
                chunks <= COUNT_MAX,
                "--size-per-job makes {chunks} chunks for {jobs} jobs; the limit is {COUNT_MAX}"
            );
            let is_small = |work: &Work| matches!(work, Work::Randread | Work::Randwrite);
            if chunks < jobs && !self.rw.iter().all(is_small) {
                note(format_args!(
                    "note: {chunks} chunks cannot keep {jobs} jobs busy"
                ));
            }
            steps.extend(self.rw.iter().map(|&work| Step { work, jobs, chunks }));
        }
        Ok(steps)
    }

    fn chunks_for(&self, jobs: u64) -> u64 {
        match (self.chunks, self.size_per_job) {
            (Some(chunks), _) => chunks,
            (None, Some(bytes)) => bytes.div_ceil(self.chunk_size).saturating_mul(jobs),
            (None, None) => (2 * jobs).max(32),
        }
    }

    /// The most chunks that any row works on.
    pub fn chunks_max(&self) -> u64 {
        let counts = self.jobs.iter().map(|&jobs| self.chunks_for(jobs));
        counts.max().unwrap_or(0)
    }

    /// The bytes in one request of `work`.
    pub fn request_bytes(&self, work: Work) -> u64 {
        let default = match work {
            Work::Randread | Work::Randwrite => 4096,
            Work::Append => 1 << 20,
            _ => self.chunk_size,
        };
        self.io_size.unwrap_or(default).min(self.chunk_size)
    }

    /// What a reader of the figures must know about the load.
    pub fn describe(&self) -> String {
        let size = indicatif::BinaryBytes(self.chunk_size);
        let acknowledged = if self.buffered { "buffered" } else { "durable" };
        let checked = if self.no_compare {
            "checked by CRC only"
        } else {
            "verified"
        };
        let mut text = format!(
            "Chunks of {size}, {acknowledged} writes timed through the last flush. \
             Every byte read is {checked}. MB is 10^6 bytes."
        );
        if let Some(rate) = self.writer_rate {
            text += &format!(" Each writer is held to {:.1} MB/s.", rate as f64 / 1e6);
        }
        text
    }
}

/// The word by which a flag takes `value`.
pub fn flag_word(value: impl ValueEnum) -> String {
    let word = value.to_possible_value().expect("no variant is skipped");
    word.get_name().into()
}

pub fn positive_size(text: &str) -> Result<u64> {
    let bytes = parse_size(text).map_err(anyhow::Error::msg)?;
    ensure!(bytes > 0, "it must be at least 1 byte");
    Ok(bytes)
}

fn length(text: &str) -> Result<u64> {
    let bytes = positive_size(text)?;
    ensure!(bytes <= CHUNK_BYTES_MAX, "the limit for a chunk is 16 GiB");
    Ok(bytes)
}
