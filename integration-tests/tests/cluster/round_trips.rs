//! What an S3 request costs the catalog, as counted on the wire and by PostgreSQL.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use chunkserver::testing::s3::{S3Front, S3Request};
use chunkserver::{Cluster, ClusterOptions};
use integration_tests::trial::Trial;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

/// Background work and new connections only ever add to a count, so the least of so many is taken.
const TRIES: usize = 12;
/// Replies are held back this long, so that requests which do not wait for them all arrive first.
const LATENCY: Duration = Duration::from_millis(3);

/// Counts each time that a client sends after its server has.
async fn pass(
    mut client: TcpStream,
    server: String,
    round_trips: Arc<AtomicUsize>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let mut request = vec![0; 1 << 16];
    let mut reply = vec![0; 1 << 16];
    let mut is_answered = true;
    loop {
        tokio::select! {
            biased;
            length = client.read(&mut request) => {
                let length @ 1.. = length? else { return Ok(()) };
                round_trips.fetch_add(std::mem::take(&mut is_answered).into(), Ordering::SeqCst);
                server.write_all(&request[..length]).await?;
            }
            length = server.read(&mut reply) => {
                let length @ 1.. = length? else { return Ok(()) };
                sleep(LATENCY).await;
                if let Ok(more) = client.try_read(&mut request) {
                    round_trips.fetch_add(is_answered.into(), Ordering::SeqCst);
                    server.write_all(&request[..more]).await?;
                }
                is_answered = true;
                client.write_all(&reply[..length]).await?;
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_small_put_takes_5_round_trips_and_2_commits_and_a_get_or_a_head_2_and_1() {
    let trial = Trial::start("data=2 parity=1 nodes=3 gateways=0", "");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let catalog = trial.address("catalog-1");
    let url = (trial.ok("echo $CHUNKSERVER_CATALOG"))
        .replace(&catalog, &listener.local_addr().unwrap().to_string());
    let round_trips = Arc::<AtomicUsize>::default();
    let counter = round_trips.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(pass(client, catalog.clone(), counter.clone()));
        }
    });
    let cluster = Cluster::connect(ClusterOptions::new(&url).upkeep(false))
        .await
        .unwrap();
    let front = S3Front::new(&cluster, 5 << 20).unwrap();
    let send = async |request: &S3Request| {
        let reply = front.send(request.clone()).await;
        assert!(reply.status == 200 && reply.body.is_ok(), "{reply:?}");
        reply
    };
    // Every transaction that writes takes an id, and no other does.
    let commits = || -> usize {
        (trial
            .sql("select pg_snapshot_xmax(pg_current_snapshot())")
            .parse())
        .unwrap()
    };
    let cost = async |request: &S3Request| {
        let mut least = (usize::MAX, usize::MAX);
        // Apart from the commits, because asking for those can take so long that the keys are checked again.
        for _ in 0..TRIES {
            sleep(Duration::from_millis(60)).await;
            round_trips.store(0, Ordering::SeqCst);
            send(request).await;
            least.0 = least.0.min(round_trips.load(Ordering::SeqCst));
        }
        for _ in 0..TRIES {
            let commits_before = commits();
            send(request).await;
            least.1 = least.1.min(commits() - commits_before);
        }
        least
    };

    for (bucket, has_lock) in [("plain", false), ("locked", true)] {
        let request = |method, path: &str| S3Request {
            method,
            path: format!("/{bucket}{path}"),
            ..S3Request::default()
        };
        let mut create = request("PUT", "");
        create
            .headers
            .insert("x-amz-bucket-object-lock-enabled", has_lock.to_string());
        send(&create).await;
        let put = S3Request {
            body: vec![7; 4096].into(),
            ..request("PUT", "/key")
        };
        let first = send(&put).await;
        assert_eq!(cost(&put).await, (5, 2), "PUT in {bucket}");
        let mut get = request("GET", "/key");
        get.query
            .extend((first.headers.get("x-amz-version-id")).map(|id| ("versionId", id.clone())));
        assert_eq!(cost(&get).await, (2, 1), "GET in {bucket}");
        assert_eq!(
            cost(&request("HEAD", "/key")).await,
            (2, 1),
            "HEAD in {bucket}"
        );
    }
}
