//! A thousand streams, many of them stalled: memory stays bounded, and the others keep moving.
//!
//! The server runs in a child process over drive files, so that its resident memory is its own.

use std::process::Stdio;
use std::time::Instant;
use std::{env, fs};

use bytes::Bytes;
use chunkserver::device::{Emulation, Paths};
use chunkserver::server::{Server, ServerOptions};
use chunkserver::{
    Client, ClientOptions, FormatOptions, GetOptions, PutOptions, Store, StoreOptions,
};
use futures::TryStreamExt;
use futures::future::{join, join_all};
use rustix::process::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::harness::{MIB, eventually, noise};

const DIRECTORY_VARIABLE: &str = "CHUNKSERVER_TEST_CROWD_DIRECTORY";
const BUDGET_BYTES: usize = 320 * MIB;
/// Of each kind: stalled writers, stalled readers, writers and readers.
const STREAMS: usize = 250;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "the child process of the other tests here"]
async fn child() {
    let Ok(directory) = env::var(DIRECTORY_VARIABLE) else {
        return;
    };
    let paths = Paths::new((0..8).map(|drive| format!("{directory}/{drive}")));
    let emulation = Emulation::new().zones(64).zone_bytes(32 << 20);
    paths.prepare(Some(emulation), false).await.unwrap();
    Store::format(paths.clone(), FormatOptions::new())
        .await
        .unwrap();
    let options = StoreOptions::new().memory_budget(BUDGET_BYTES as u64);
    let store = Store::open(paths, options).await.unwrap();
    let server = Server::bind(ServerOptions::new().listen("127.0.0.1:0"));
    let server = server.await.unwrap();
    println!("\n{}", server.url());
    let parent_gone = async { drop(tokio::io::stdin().read_u8().await) };
    server.serve(store, parent_gone).await.unwrap();
}

async fn spawn_server(directory: &TempDir) -> (Child, String) {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["crowd::child", "--exact", "--ignored", "--nocapture"])
        .env(DIRECTORY_VARIABLE, directory.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    // Borrowed, because the child's test harness dies if the pipe closes.
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    loop {
        let line = lines.next_line().await.unwrap().expect("the child's URL");
        if line.starts_with("http://") {
            return (child, line);
        }
    }
}

fn peak_resident_bytes(child: &Child) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id().unwrap())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM:"));
    let kibibytes = line.unwrap().split_whitespace().nth(1).unwrap();
    kibibytes.parse::<usize>().unwrap() << 10
}

async fn read_all(download: chunkserver::client::Download, mut expected: Bytes) {
    let compare = |piece: Bytes| {
        assert!(piece == expected.split_to(piece.len()));
        futures::future::ok(())
    };
    download.try_for_each(compare).await.unwrap();
    assert!(expected.is_empty());
}

async fn crowd(connections: usize, stripes: bool) {
    let directory = TempDir::new().unwrap();
    let (child, url) = spawn_server(&directory).await;
    let options = ClientOptions::new().connections(connections);
    let client = &Client::connect(&url, options.stripes(stripes))
        .await
        .unwrap();
    let idle_bytes = peak_resident_bytes(&child);
    // More than the client's window, so that a download which nobody reads stalls.
    let data = &noise(1, 3 * MIB / 2);
    client
        .put("seed", data.clone(), PutOptions::new())
        .await
        .unwrap();

    let started = Instant::now();
    let start_writing = |key: String, length| async move {
        let mut upload = client.put_stream(&key, PutOptions::new()).await.unwrap();
        upload.write(data.slice(..length)).await.unwrap();
        upload
    };
    let start_reading = || async { client.get_stream("seed", GetOptions::new()).await.unwrap() };
    let stalled = join(
        join_all((0..STREAMS).map(|n| start_writing(format!("stalled-{n}"), MIB))),
        join_all((0..STREAMS).map(|_| start_reading())),
    );
    let (uploads, downloads) = eventually("streams to stall", stalled).await;
    let moving = join(
        join_all((0..STREAMS).map(|n| async move {
            let upload = start_writing(format!("moving-{n}"), MIB).await;
            assert_eq!(upload.finish().await.unwrap().chunk.length, MIB as u64);
        })),
        join_all(
            (0..STREAMS).map(|_| async { read_all(start_reading().await, data.clone()).await }),
        ),
    );
    eventually("the other streams", moving).await;
    let moved = started.elapsed();

    let resumed = join(
        join_all(
            uploads
                .into_iter()
                .map(|upload| async { upload.finish().await.unwrap() }),
        ),
        join_all(
            downloads
                .into_iter()
                .map(|download| read_all(download, data.clone())),
        ),
    );
    eventually("the stalled streams", resumed).await;
    let grown_bytes = peak_resident_bytes(&child) - idle_bytes;
    println!(
        "{connections} connections: from {} MiB, grew by {} MiB; the others were done in {moved:?}",
        idle_bytes / MIB,
        grown_bytes / MIB,
    );
    assert!(grown_bytes <= BUDGET_BYTES + BUDGET_BYTES / 4);
}

#[tokio::test]
async fn thousand_streams_on_one_connection_stay_within_the_budget() {
    crowd(1, false).await;
}

#[tokio::test]
async fn thousand_streams_on_a_connection_each_stay_within_the_budget() {
    crowd(1000, false).await;
}

#[tokio::test]
#[ignore = "the clients hold a gigabyte of stripes"]
async fn thousand_streams_of_stripes_stay_within_the_budget() {
    crowd(4, true).await;
}
