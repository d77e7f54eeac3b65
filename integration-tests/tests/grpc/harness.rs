//! A server in this process, over simulated drives.

use std::fmt::Debug;
use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use chunkserver::device::sim::{SimRack, SimSpec};
use chunkserver::server::{Reloader, Server, ServerOptions};
use chunkserver::{
    Client, ClientOptions, ErrorKind, FormatOptions, PutOptions, Store, StoreOptions,
};
use chunkserver_proto::v1 as pb;
use pb::chunks_client::ChunksClient;
use pb::put_request::Part;
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::transport::{Channel, Endpoint};

pub const MIB: usize = 1 << 20;

pub struct Node {
    pub rack: SimRack,
    pub store: Store,
    pub url: String,
    pub address: SocketAddr,
    pub metrics_url: String,
    pub reloader: Reloader,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<chunkserver::Result<()>>,
}

pub fn drive_spec() -> SimSpec {
    SimSpec::new(48, 8 << 20)
}

impl Node {
    pub async fn start() -> Self {
        Self::with(ServerOptions::new()).await
    }

    pub async fn with(options: ServerOptions) -> Self {
        Self::with_shards(options, 6, 2).await
    }

    pub async fn with_shards(options: ServerOptions, k: usize, m: usize) -> Self {
        let rack = SimRack::new(1);
        for drive in 0..k + m {
            rack.add(format!("drive-{drive}"), drive_spec());
        }
        let format = FormatOptions::new().shards(k, m);
        Store::format(rack.clone(), format).await.unwrap();
        let budget_bytes = ((k + m) * 128 * MIB) as u64;
        let store = Store::open(
            rack.clone(),
            StoreOptions::new().memory_budget(budget_bytes),
        );
        let store = store.await.unwrap();

        let options = options.listen("127.0.0.1:0").metrics_listen("127.0.0.1:0");
        let server = Server::bind(options).await.unwrap();
        let (stop, stopped) = oneshot::channel();
        Self {
            rack,
            url: server.url(),
            address: server.local_addr(),
            metrics_url: server.metrics_url().unwrap(),
            reloader: server.reloader(),
            stop,
            serving: tokio::spawn(server.serve(store.clone(), async {
                let _ = stopped.await;
            })),
            store,
        }
    }

    pub async fn connect(&self, options: ClientOptions) -> chunkserver::Result<Client> {
        Client::connect(&self.url, options).await
    }

    pub async fn client(&self) -> Client {
        self.connect(ClientOptions::new()).await.unwrap()
    }

    /// A connection with tonic's default settings.
    pub async fn channel(&self) -> Channel {
        let endpoint = Endpoint::from_shared(self.url.clone()).unwrap();
        endpoint.connect().await.unwrap()
    }

    pub async fn stubs(&self) -> ChunksClient<Channel> {
        ChunksClient::new(self.channel().await)
    }

    pub async fn seed(&self, key: &str, data: impl Into<Bytes>) {
        self.store.put(key, data, PutOptions::new()).await.unwrap();
    }

    /// Asks the server to stop, and gives the task that ends when it has.
    pub fn stop(self) -> JoinHandle<chunkserver::Result<()>> {
        self.stop.send(()).unwrap();
        self.serving
    }

    /// The whole reply to an HTTP request to the metrics listener.
    pub async fn http(&self, request_line: &str, headers: &str) -> String {
        let address = self.metrics_url.split_once("://").unwrap().1;
        let mut socket = TcpStream::connect(address).await.unwrap();
        let request = format!("{request_line} HTTP/1.1\r\nhost: {address}\r\n{headers}\r\n");
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut reply = Vec::new();
        let _ = socket.read_to_end(&mut reply).await;
        String::from_utf8_lossy(&reply).into()
    }

    /// Waits until the metrics have this line.
    pub async fn metric_reaches(&self, sample: &str) {
        let line = format!("\n{sample}\n");
        eventually(sample, async {
            while !self.http("GET /metrics", "").await.contains(&line) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await;
    }
}

/// Turns a hang into a failure. It is no measure of speed.
pub async fn eventually<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(Duration::from_secs(300), work).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Writes a file that only its owner may read.
pub fn write_private(path: impl AsRef<Path>, text: impl AsRef<[u8]>) {
    fs::write(&path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

pub fn noise(seed: u64, length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes.into()
}

pub fn kind<T: Debug>(outcome: chunkserver::Result<T>) -> ErrorKind {
    outcome.unwrap_err().kind()
}

pub fn request(part: Part) -> pb::PutRequest {
    pb::PutRequest { part: Some(part) }
}

pub fn header(key: &str) -> Part {
    header_with(key, pb::WriteOptions::default())
}

pub fn header_with(key: &str, options: pb::WriteOptions) -> Part {
    let key = key.into();
    let options = Some(options);
    Part::Header(pb::PutHeader { key, options })
}

pub fn frame(data: impl Into<Bytes>, crc32c: Option<u32>) -> Part {
    let data = data.into();
    Part::Frame(pb::Frame { data, crc32c })
}

pub fn end() -> Part {
    Part::End(pb::End::default())
}

/// Calls any method with one message, and gives the status that it starts its reply with.
pub async fn call(
    channel: Channel,
    path: &str,
    authorization: Option<&str>,
    message: impl prost::Message + 'static,
) -> tonic::Result<()> {
    let mut request = tonic::Request::new(futures::stream::iter([message]));
    if let Some(value) = authorization {
        (request.metadata_mut()).insert("authorization", value.parse().unwrap());
    }
    let mut grpc = tonic::client::Grpc::new(channel);
    grpc.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<_, ()>::default();
    let reply = grpc.streaming(request, path.parse().unwrap(), codec).await;
    reply.map(drop)
}
