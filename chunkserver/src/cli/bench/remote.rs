//! `bench run`: load on a running server.

use anyhow::{Context, Result, ensure};
use chunkserver::Client;
use clap::value_parser;
use tokio_util::sync::CancellationToken;

use super::chunks::OwnChunks;
use super::generator::Generator;
use super::load::{Load, Step};
use super::payload::Payload;
use super::printing::Output;
use super::results::Results;
use super::signals::cancel_on_interrupt;
use super::stalled::Stalled;
use crate::cli::connection::Connection;
use crate::cli::output;
use crate::cli::process::block_on;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Encode on the client and send EC stripes, instead of plain data
    #[arg(long)]
    stripes: bool,
    /// The connections that the jobs share
    #[arg(long, default_value_t = 2, value_name = "N")]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    connections: u16,
    /// Leave the last chunks under bench/NAME/, and use those that an earlier run left there
    #[arg(long, value_name = "NAME", value_parser = name)]
    keep: Option<String>,
    /// Hold this many more streams open that never move: half of them puts, half gets
    #[arg(long, default_value_t = 0, value_name = "N")]
    stalled: u16,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    connection: Connection,
}

fn name(text: &str) -> Result<String> {
    ensure!(
        !text.is_empty() && !text.contains('/'),
        "a name is not empty and holds no /"
    );
    Ok(text.into())
}

pub fn run(args: Args) -> Result<()> {
    let steps = args.load.steps()?;
    let sent = if args.stripes {
        "EC stripes"
    } else {
        "plain data"
    };
    let mut notes = vec![
        args.load.describe(),
        format!(
            "Real time. Incompressible bytes, sent as {sent} over {} connections.",
            args.connections
        ),
    ];
    if args.stalled > 0 {
        notes.push(format!("{} more streams are stalled.", args.stalled));
    }
    let results = Results::new(format!("Benchmark of {}", args.connection.server), notes);
    args.output.collect(results, |results| {
        block_on(sweep_and_tidy(&args, &steps, results))
    })
}

async fn sweep_and_tidy(args: &Args, steps: &[Step], results: &mut Results) -> Result<()> {
    let options = args.connection.options().stripes(args.stripes);
    let options = options.connections(args.connections.into());
    let client = args.connection.connect_with(options).await?;
    let prefix = match &args.keep {
        Some(name) => format!("bench/{name}/"),
        None => fresh_prefix(),
    };
    let chunks = OwnChunks::new(client.clone(), prefix, Payload::incompressible());
    let stop = CancellationToken::new();
    let generator = Generator::new(chunks, &args.load, stop.clone());
    generator.adopt().await?;

    let _interrupts = cancel_on_interrupt(stop)?;
    let stalled_chunks = OwnChunks::new(client, fresh_prefix(), Payload::repeating());
    let swept = async {
        let _stalled = Stalled::start(&args.connection, &stalled_chunks, args.stalled).await?;
        for &step in steps {
            generator.prepare(step).await?;
            results.rows.push(generator.measure(step).await?);
        }
        anyhow::Ok(())
    }
    .await;

    let mut tidied = tidy(&stalled_chunks).await;
    if args.keep.is_none() {
        tidied = tidy(&generator.chunks).await.and(tidied);
    }
    if let (Err(_), Err(left)) = (&swept, &tidied) {
        output::note(format_args!("warning: {}", output::describe(left)));
    }
    swept.and(tidied)
}

fn fresh_prefix() -> String {
    format!("bench/{:016x}/", rand::random::<u64>())
}

async fn tidy(chunks: &OwnChunks<Client>) -> Result<()> {
    let deleted = chunks.delete_from(0).await;
    deleted.with_context(|| format!("keys may be left under {}", chunks.prefix))
}
