//! Uses the client. So that it runs anywhere, it starts its own server on simulated drives.
//!
//! `cargo run --example client`

use bytes::Bytes;
use chunkserver::device::sim::{SimRack, SimSpec};
use chunkserver::server::{Server, ServerOptions};
use chunkserver::{
    Client, ClientOptions, Condition, ErrorKind, FormatOptions, GetOptions, ListOptions,
    PutOptions, Result, Store, StoreOptions,
};

async fn use_client(url: &str) -> Result<()> {
    let client = Client::connect(url, ClientOptions::new()).await?;

    // Compare and swap: the second write from the same version loses.
    let first = client.put("counter", "1", PutOptions::new()).await?;
    let unchanged = PutOptions::new().condition(Condition::IfVersion(first.chunk.version));
    client.put("counter", "2", unchanged.clone()).await?;
    match client.put("counter", "3", unchanged).await {
        Err(error) if error.kind() == ErrorKind::ConditionFailed => println!("refused: {error}"),
        outcome => println!("stored: {:?}", outcome?.chunk),
    }

    // A buffered write is readable at once, and durable after its flush.
    let buffered = PutOptions::new().buffered(true);
    let mut upload = client.put_stream("log", buffered).await?;
    for line in ["one\n", "two\n", "three\n"] {
        upload.write(Bytes::from(line)).await?;
    }
    upload.set_attribute("lines", "3");
    let receipt = upload.finish().await?;
    client.flush(receipt.token).await?;

    let range = GetOptions::new().offset(4).length(3);
    println!("second line: {:?}", client.get("log", range).await?);
    for chunk in client.list(ListOptions::new()).await?.chunks {
        println!(
            "{}: {} bytes, {:?}",
            chunk.key, chunk.length, chunk.attributes
        );
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let rack = SimRack::new(1);
    for drive in 0..8 {
        rack.add(format!("drive-{drive}"), SimSpec::new(64, 16 << 20));
    }
    Store::format(rack.clone(), FormatOptions::new()).await?;
    let store = Store::open(rack, StoreOptions::new()).await?;

    let server = Server::bind(ServerOptions::new().listen("127.0.0.1:0")).await?;
    let url = server.url();
    let mut outcome = Ok(());
    let until_done = async { outcome = use_client(&url).await };
    server.serve(store.clone(), until_done).await?;
    store.close().await?;
    outcome
}
