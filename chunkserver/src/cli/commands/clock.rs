//! `clock`: show the store's clock, or set it to the server's time.

use anyhow::Result;
use chunkserver::{Clocks, OnLoss};
use serde::Serialize;

use crate::cli::connection::Connection;
use crate::cli::output::Format;
use crate::cli::progress;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Set the store's clock to the time of the server's host; check that time first
    #[arg(long)]
    accept: bool,
    /// Do so even if locks would end or objects would expire
    #[arg(long, requires = "accept")]
    accept_loss: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    clocks: Clocks,
    gap_seconds: f64,
    agree: bool,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    let clocks = if args.accept {
        let on_loss = OnLoss::accept_if(args.accept_loss);
        let _spinner = progress::spinner("checking what would end or expire");
        client.accept_clock(on_loss).await?
    } else {
        client.clock().await?
    };
    let shown = Shown {
        clocks,
        gap_seconds: clocks.gap_seconds(),
        agree: clocks.agree(),
    };
    let mut text = clocks.to_string();
    if !clocks.agree() {
        text += "\nThey differ by a day or more. Correct the host's clock, or if it is right, run \
            `chunkserver clock --accept`.";
    }
    args.format.print(&shown, text)
}
