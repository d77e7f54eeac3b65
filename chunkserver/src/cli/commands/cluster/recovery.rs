//! `cluster restore`, `unclaimed` and `salvage`: what is left after a catalog is lost.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use chunkserver::cluster::{RestoreOptions, Restored, Salvage, UnclaimedBlobs};
use chunkserver::{ChunkInfo, Cluster, ClusterOptions, OnLoss, Salvageable, s3};
use serde_json::json;

use crate::cli::builder::Builder;
use crate::cli::commands::salvage;
use crate::cli::output::{self, Format, printable};
use crate::cli::progress;
use crate::cli::units::size;

#[derive(clap::Args)]
pub(super) struct RestoreArgs {
    /// All nodes that are left
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// Change nothing on the nodes, and make a copy for `gateway --read-only`
    #[arg(long)]
    drill: bool,
    /// The cluster to restore, if the nodes belong to several
    #[arg(long)]
    id: Option<String>,
    /// Go ahead even if chunks may be missing or out of date
    #[arg(long)]
    accept_loss: bool,
}

#[derive(clap::Args)]
pub(super) struct UnclaimedArgs {
    /// Copy them to this directory; it is created for you alone, and nothing in it is overwritten
    #[arg(long, value_name = "DIR", conflicts_with = "delete")]
    to: Option<PathBuf>,
    #[command(flatten)]
    decryption: salvage::Decryption,
    /// Delete them; this needs --accept-loss
    #[arg(long)]
    delete: bool,
    /// Go ahead although they may be acknowledged puts
    #[arg(long, requires = "delete")]
    accept_loss: bool,
}

#[derive(clap::Args)]
pub(super) struct SalvageArgs {
    /// The directory to fill; it is created for you alone, and nothing in it is overwritten
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    decryption: salvage::Decryption,
    /// All nodes that are left
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
}

const UNSEARCHED: &str = "there may be more unclaimed blobs, or parts of these: too many nodes do not answer, or there are \
    over 100,000, which is the most that one run takes";

pub(super) async fn restore(
    args: RestoreArgs,
    options: ClusterOptions,
    format: Format,
) -> Result<()> {
    let restore = RestoreOptions::new(args.urls)
        .drill(args.drill)
        .on_loss(OnLoss::accept_if(args.accept_loss))
        .with(args.id, RestoreOptions::cluster_id);
    let spinner = progress::spinner("restoring the catalog");
    let restored = Cluster::restore(options, restore).await?;
    drop(spinner);
    let last_record = humantime::format_rfc3339_seconds(restored.last_record).to_string();
    let result = json!({
        "cluster_id": restored.cluster_id,
        "chunks": restored.chunks,
        "live_bytes": restored.live_bytes,
        "last_record": last_record,
        "exact": restored.doubts.is_empty(),
        "silent_nodes": restored.silent_nodes,
        "other_nodes": restored.other_nodes,
    });
    format.print(
        &result,
        describe_restore(&restored, &last_record, args.drill),
    )
}

fn describe_restore(restored: &Restored, last_record: &str, is_drill: bool) -> String {
    let mut lines = vec![format!(
        "restored the cluster {} as of {last_record}; chunks: {}, holding {}",
        restored.cluster_id,
        restored.chunks,
        size(restored.live_bytes)
    )];
    lines.extend(
        restored
            .doubts
            .iter()
            .map(|doubt| format!("it is not exact: {doubt}")),
    );
    lines.extend(
        restored
            .silent_nodes
            .iter()
            .map(|url| format!("{url} did not answer")),
    );
    lines.extend(
        (restored.other_nodes.iter())
            .map(|url| format!("{url} is not in the cluster; see `chunkserver cluster add`")),
    );
    lines.push(match is_drill {
        true => "this is a copy; serve it with `chunkserver gateway --read-only`".into(),
        false => {
            "the gateways can now serve it; `chunkserver cluster unclaimed` lists any later puts"
                .into()
        }
    });
    lines.join("\n")
}

pub(super) async fn unclaimed(
    args: UnclaimedArgs,
    cluster: &Cluster,
    format: Format,
) -> Result<()> {
    let mut reader = args.decryption.reader()?;
    let spinner = progress::spinner("comparing the nodes with the catalog");
    let unclaimed = cluster.unclaimed().await?;
    drop(spinner);
    let count = unclaimed.count();
    if let Some(directory) = args.to {
        reader.unlock_by_catalog(cluster).await?;
        let search = async { Ok(unclaimed.into_contents()) };
        salvage::save(search, reader, UNSEARCHED, &directory, format).await
    } else if args.delete {
        cluster
            .delete_unclaimed(&unclaimed, OnLoss::accept_if(args.accept_loss))
            .await?;
        format.print(
            &json!({ "deleted_blobs": count }),
            format!("the gateways now delete {count} blobs"),
        )
    } else {
        list(&unclaimed, format)
    }
}

fn list(unclaimed: &UnclaimedBlobs, format: Format) -> Result<()> {
    let chunks = unclaimed.contents().chunks();
    let written = |chunk: &ChunkInfo| humantime::format_rfc3339_seconds(chunk.modified).to_string();
    let record = |chunk: &ChunkInfo| json!({ "key": s3::describe(&chunk.key), "length": chunk.length, "modified": written(chunk) });
    let row = |chunk: &ChunkInfo| {
        vec![
            written(chunk),
            size(chunk.length),
            printable(&s3::describe(&chunk.key)),
        ]
    };
    let count = unclaimed.count();
    let mut text = format!("unclaimed blobs: {count}");
    if !chunks.is_empty() {
        text += &format!(
            "\n\n{}",
            output::table(&["written", ">size", "for the key"], chunks.iter().map(row))
        );
    }
    let is_exact = unclaimed.contents().is_exact();
    let records = Vec::from_iter(chunks.iter().map(record));
    format.print(
        &json!({ "unclaimed_blobs": count, "exact": is_exact, "chunks": records }),
        text,
    )?;
    ensure!(is_exact, UNSEARCHED);
    Ok(())
}

pub(super) async fn salvage(
    args: SalvageArgs,
    options: ClusterOptions,
    format: Format,
) -> Result<()> {
    let doubt = "it is as of the last record of the log, if the nodes that were named hold one. The bytes of later or unknown \
                 writes are in further files, as KEY~1 for a put, and with @OFFSET for an edit";
    let search = async {
        let salvage = Salvage::open_with(&args.urls, options).await?;
        if let Some(time) = salvage.last_record() {
            output::note(format_args!(
                "the log's last record is of {}",
                humantime::format_rfc3339_seconds(time)
            ));
        }
        Ok(salvage)
    };
    salvage::save(search, args.decryption.reader()?, doubt, &args.to, format).await
}
