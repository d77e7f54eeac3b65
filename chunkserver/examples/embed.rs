//! Embeds the store: formats eight drive files, writes, and reads back with two of them gone.
//!
//! `cargo run --example embed`

use std::error::Error;

use bytes::Bytes;
use chunkserver::device::{Emulation, Paths};
use chunkserver::{Condition, FormatOptions, GetOptions, PutOptions, Store, StoreOptions};
use futures::TryStreamExt;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let files: Vec<_> = (0..8)
        .map(|drive| directory.path().join(format!("drive-{drive}")))
        .collect();
    let drives = Paths::new(&files);
    drives.prepare(Some(Emulation::new()), false).await?;
    Store::format(drives.clone(), FormatOptions::new()).await?;

    let store = Store::open(drives.clone(), StoreOptions::new()).await?;
    let if_absent = PutOptions::new().condition(Condition::IfAbsent);
    store.put("greeting", "hello", if_absent).await?;
    store
        .append("greeting", 5, ", world", PutOptions::new())
        .await?;

    let mut upload = store.put_stream("large", PutOptions::new()).await?;
    for byte in 0..16 {
        upload.write(Bytes::from(vec![byte; 1 << 20])).await?;
    }
    upload.finish().await?;
    store.close().await?;

    std::fs::remove_file(&files[0])?;
    std::fs::remove_file(&files[5])?;
    let store = Store::open(drives, StoreOptions::new()).await?;
    println!("health: {:?}", store.status().await?.health);
    println!(
        "greeting: {:?}",
        store.get("greeting", GetOptions::new()).await?
    );

    let mut download = store.get_stream("large", GetOptions::new()).await?;
    let mut length = 0;
    while let Some(piece) = download.try_next().await? {
        length += piece.len();
    }
    println!("large: {length} bytes");
    Ok(store.close().await?)
}
