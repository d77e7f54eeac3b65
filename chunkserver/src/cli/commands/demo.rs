//! `demo`: the whole job on a temporary pool.

use std::fmt::Display;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use chunkserver::device::{Emulation, Paths};
use chunkserver::server::{Server, ServerOptions};
use chunkserver::{
    Client, ClientOptions, DriveState, FormatOptions, GetOptions, PutOptions, Store, StoreOptions,
};
use futures::future::try_join_all;
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use serde::Serialize;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::cli::output::{self, Format};
use crate::cli::process::Stop;
use crate::cli::units;

const DRIVES: usize = 8;
const LOST_DRIVES: [usize; 2] = [1, 4];
/// How many chunks of which length. The odd lengths end inside a shard.
const LOAD: [(usize, usize); 4] = [(1, 0), (40, 4_321), (16, 1_000_003), (7, 16 << 20)];

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    chunks: usize,
    verified_bytes: u64,
    missing_drives: usize,
    write_mb_per_s: f64,
    read_mb_per_s: f64,
    degraded_read_mb_per_s: f64,
}

struct Demo {
    format: Format,
    drives: Vec<std::path::PathBuf>,
    chunks: Vec<(String, Bytes)>,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let stop = Stop::listen()?;
    let directory = TempDir::with_prefix("chunkserver-demo-")
        .context("cannot make a temporary directory; set TMPDIR")?;
    let drive = |index| directory.path().join(format!("drive{index}"));
    let demo = Demo {
        format: args.format,
        drives: (0..DRIVES).map(drive).collect(),
        chunks: random_chunks(),
    };
    demo.say(format_args!("working in {}", directory.path().display()))?;
    // Never interrupted: its thread would create drives in a directory that is being removed.
    let emulation = Emulation::new().zones(64).zone_bytes(16 << 20);
    Paths::new(&demo.drives)
        .prepare(Some(emulation), false)
        .await?;
    let report = stop.interrupt(demo.perform()).await?;
    directory
        .close()
        .context("cannot remove the temporary pool")?;
    let text = format!(
        "ok: all {} chunks came back identical with {} of {DRIVES} drives gone; the pool is removed",
        report.chunks, report.missing_drives
    );
    args.format.print(&report, text)
}

fn random_chunks() -> Vec<(String, Bytes)> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let lengths = LOAD.iter().flat_map(|&(count, length)| vec![length; count]);
    let chunk = |(index, length)| {
        let mut data = vec![0; length];
        random.fill_bytes(&mut data);
        (format!("demo/{index:02}"), data.into())
    };
    lengths.enumerate().map(chunk).collect()
}

impl Demo {
    async fn perform(&self) -> Result<Report> {
        Store::format(Paths::new(&self.drives), FormatOptions::new()).await?;
        self.say(format_args!(
            "formatted a 6+2 pool on {DRIVES} files that emulate zoned drives"
        ))?;

        let (write_mb_per_s, read_mb_per_s) = self
            .serve(async |client| Ok((self.write(client).await?, self.read(client).await?)))
            .await?;

        // An open file outlives its name, so the drives are deleted while no server runs.
        for index in LOST_DRIVES {
            fs::remove_file(&self.drives[index])?;
            self.say(format_args!("deleted {}", self.drives[index].display()))?;
        }
        let (degraded_read_mb_per_s, status) = self
            .serve(async |client| Ok((self.read(client).await?, client.status().await?)))
            .await?;
        let states = status.drives.iter().map(|drive| drive.state);
        Ok(Report {
            chunks: self.chunks.len(),
            verified_bytes: self.total_bytes(),
            missing_drives: states.filter(|&state| state == DriveState::Missing).count(),
            write_mb_per_s,
            read_mb_per_s,
            degraded_read_mb_per_s,
        })
    }

    /// Opens the pool and serves it on loopback for as long as `work` takes.
    async fn serve<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let server = Server::bind(ServerOptions::new().listen("127.0.0.1:0")).await?;
        let store = Store::open(Paths::new(&self.drives), StoreOptions::new()).await?;
        let url = server.url();
        self.say(format_args!("serving gRPC on {url}"))?;
        let done = CancellationToken::new();
        let client = async {
            let _done = done.clone().drop_guard();
            work(&Client::connect(&url, ClientOptions::new()).await?).await
        };
        let serving = server.serve(store.clone(), done.clone().cancelled_owned());
        let (served, result) = tokio::join!(serving, client);
        let result = result?;
        served?;
        store.close().await?;
        self.say("stopped the server")?;
        Ok(result)
    }

    async fn write(&self, client: &Client) -> Result<f64> {
        let started = Instant::now();
        let chunks = self.chunks.iter();
        try_join_all(chunks.map(|(key, data)| client.put(key, data.clone(), PutOptions::new())))
            .await?;
        self.finished("wrote", started)
    }

    async fn read(&self, client: &Client) -> Result<f64> {
        let started = Instant::now();
        try_join_all(self.chunks.iter().map(|(key, data)| async move {
            let read = client.get(key, GetOptions::new()).await?;
            ensure!(
                read == data,
                "{key} came back with other bytes than were written"
            );
            Ok(())
        }))
        .await?;
        self.finished("read and compared", started)
    }

    /// Reports a pass over all chunks, and returns its MB/s.
    fn finished(&self, verb: &str, started: Instant) -> Result<f64> {
        let rate = self.total_bytes() as f64 / 1e6 / started.elapsed().as_secs_f64();
        let count = self.chunks.len();
        let size = units::size(self.total_bytes());
        self.say(format_args!(
            "  {verb} {count} chunks, {size}, at {rate:.0} MB/s"
        ))?;
        Ok(rate)
    }

    fn total_bytes(&self) -> u64 {
        self.chunks.iter().map(|(_, data)| data.len() as u64).sum()
    }

    fn say(&self, step: impl Display) -> Result<()> {
        if self.format.json {
            Ok(())
        } else {
            output::line(step)
        }
    }
}
