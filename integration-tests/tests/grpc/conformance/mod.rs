//! What every back end of the `Chunks` trait must do. Each test runs against each of them.

use bytes::Bytes;
use chunkserver::limits::BATCH_OPERATIONS_MAX;
use chunkserver::{
    Batch, ChunkInfo, Chunks, Compose, Condition, GetOptions, ListOptions, PutOptions,
};
use chunkserver_ec::crc32c;

const ALWAYS: Condition = Condition::Always;

async fn put(chunks: &dyn Chunks, key: &str, data: impl Into<Bytes>) -> ChunkInfo {
    let options = PutOptions::new().attribute("origin", key);
    chunks.put(key, data.into(), options).await.unwrap().chunk
}

/// Checks a chunk's bytes, length and CRC.
async fn assert_holds(chunks: &dyn Chunks, key: &str, data: &[u8]) -> ChunkInfo {
    let chunk = chunks.stat(key).await.unwrap();
    assert!(
        chunks.get(key, GetOptions::new()).await.unwrap() == data,
        "{key} has other bytes"
    );
    assert_eq!(
        (chunk.length, chunk.crc32c),
        (data.len() as u64, crc32c(data)),
        "{key}"
    );
    chunk
}

/// All keys and common prefixes, page by page.
async fn list(chunks: &dyn Chunks, mut options: ListOptions) -> Vec<String> {
    let mut all = Vec::new();
    loop {
        let page = chunks.list(options.clone()).await.unwrap();
        let keys = page.chunks.iter().map(|chunk| chunk.key.clone());
        let mut names: Vec<_> = keys.chain(page.prefixes.clone()).collect();
        names.sort();
        all.extend(names);
        match page.next() {
            Some(last) => options = options.start_after(last),
            None => return all,
        }
    }
}

async fn make_empty_chunks(chunks: &dyn Chunks, keys: impl IntoIterator<Item = String>) {
    let keys: Vec<_> = keys.into_iter().collect();
    for keys in keys.chunks(BATCH_OPERATIONS_MAX) {
        let batch = keys.iter().fold(Batch::new(), |batch, key| {
            batch.compose(key, Compose::new())
        });
        assert_eq!(chunks.batch(batch).await.unwrap().len(), keys.len());
    }
}

/// With `without_grpc`, the tests run only against the back ends themselves.
macro_rules! against_every_back_end {
    (without_grpc: $($test:ident,)*) => {$(
        mod $test {
            against_every_back_end!(@direct $test);
        }
    )*};
    ($($test:ident,)*) => {$(
        mod $test {
            against_every_back_end!(@direct $test);

            #[tokio::test]
            async fn client() {
                let node = Node::start().await;
                super::$test(&node.client().await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn cluster_gateway() {
                let trial = Trial::start("data=2 parity=1 nodes=3 gateways=1", "");
                super::$test(&trial.client("gateway-1").await).await;
            }
        }
    )*};
    (@direct $test:ident) => {
        use integration_tests::simulator::cluster::World;
        use integration_tests::trial::Trial;

        use crate::harness::Node;

        #[tokio::test]
        async fn store() {
            super::$test(&Node::start().await.store).await;
        }

        #[tokio::test(start_paused = true)]
        async fn cluster_in_memory() {
            let (_world, cluster) = World::sound().await.unwrap();
            super::$test(&cluster).await;
        }

        #[tokio::test]
        #[ignore = "needs PostgreSQL"]
        async fn cluster() {
            let trial = Trial::start("data=2 parity=1 nodes=3 gateways=0", "");
            super::$test(&trial.cluster().await).await;
        }
    };
}

mod batches;
mod edits;
mod prefixes;
mod private;
