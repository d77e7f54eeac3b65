//! `pool`: change the code of a running server's pool.

use anyhow::{Context, Result, ensure};
use chunkserver::limits::SHARDS_MAX;
use chunkserver::{ErrorKind, OnLoss};
use serde_json::json;

use super::admin::follow;
use crate::cli::connection::Connection;
use crate::cli::output::Format;
use crate::cli::progress;
use crate::cli::units::size;
use crate::cli::usage::Usage;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give new data another code, and convert the rest in the background
    Code {
        /// Data shards in a stripe
        #[arg(long, value_name = "K")]
        data: u8,
        /// Parity shards in a stripe: how many drives may fail
        #[arg(long, value_name = "M")]
        parity: u8,
        /// Wait until all data has that code
        #[arg(long)]
        wait: bool,
        /// Go ahead even if no whole failure domain may fail afterwards
        #[arg(long)]
        accept_loss: bool,
    },
}

/// Returns k and m, if a pool can have them.
pub(super) fn check_code(data: u8, parity: u8) -> Result<(usize, usize)> {
    let k = usize::from(data);
    let m = usize::from(parity);
    ensure!(
        k > m && m >= 1 && k + m <= SHARDS_MAX,
        Usage(format!(
            "cannot make {k}+{m} stripes: --parity must be at least 1, --data must be above it, \
             and the limit on their sum is {SHARDS_MAX}"
        ))
    );
    Ok((k, m))
}

pub(super) async fn run(args: Args) -> Result<()> {
    let Command::Code {
        data,
        parity,
        wait,
        accept_loss,
    } = args.command;
    let (k, m) = check_code(data, parity)?;
    let client = args.connection.connect().await?;
    let before = client.status().await?;
    let spinner = progress::spinner("changing the code");
    match client.set_code(k, m, OnLoss::accept_if(accept_loss)).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            return Err(error).context("the code may or may not have changed; repeat the command");
        }
        outcome => outcome?,
    }
    drop(spinner);
    let mut text = match (before.data_shards, before.parity_shards) {
        old if old == (k, m) => format!("the pool's code is {k}+{m} already"),
        (old_k, old_m) => format!("the pool's code is now {k}+{m}, in place of {old_k}+{old_m}"),
    };
    if wait {
        let converted = client.wait_for_conversion();
        let converted = follow(&client, "conversion", |status| status.conversion, converted).await;
        converted.with_context(|| format!("{text}, but the wait for the conversion failed"))?;
    }
    let after = client.status().await?;
    text += &match after.conversion {
        Some(_) => "; `chunkserver status` shows the data that is still to convert".into(),
        None => format!(
            "; all data has it, and the capacity is {}",
            size(after.capacity_bytes)
        ),
    };
    text += &format!(
        "\ndrive failures tolerated: {}, and {} before",
        after.failures_tolerated, before.failures_tolerated
    );
    if after.conversion.is_none() && after.failures_tolerated < m {
        text += &format!("; `chunkserver status` shows the drives that keep that below {m}");
    }
    let result = json!({
        "data_shards": k,
        "parity_shards": m,
        "finished": after.conversion.is_none(),
        "failures_tolerated": after.failures_tolerated,
        "capacity_bytes": after.capacity_bytes,
    });
    args.format.print(&result, text)
}
