//! A relay that damages or cuts the bytes between client and server.

use chunkserver::{Client, ClientOptions, ErrorKind, GetOptions, PutOptions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{MIB, Node, kind};

/// Chunks hold only this byte, so a run of it on the wire is payload and not framing.
const FILL: u8 = 0x5a;

#[derive(Clone, Copy)]
enum Harm {
    Flip,
    Cut,
}

/// Harms each direction of each connection once, after a megabyte.
async fn relay(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, harm: Harm) -> Option<()> {
    let mut buffer = vec![0; 65_536];
    let mut passed = 0;
    let mut harmed = false;
    loop {
        let length = from.read(&mut buffer).await.ok().filter(|&n| n > 0)?;
        passed += length;
        if !harmed && passed > MIB && buffer[..length].ends_with(&[FILL; 16]) {
            harmed = true;
            match harm {
                Harm::Flip => buffer[length - 1] ^= 4,
                Harm::Cut => return None,
            }
        }
        to.write_all(&buffer[..length]).await.ok()?;
    }
}

async fn client_behind(node: &Node, harm: Harm, options: ClientOptions) -> Client {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = listener.local_addr().unwrap().to_string();
    let server = node.address;
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(server).await.unwrap();
            let near = near.split();
            let far = far.split();
            tokio::select! {
                _ = relay(near.0, far.1, harm) => {}
                _ = relay(far.0, near.1, harm) => {}
            }
        }
    });
    Client::connect(&url, options).await.unwrap()
}

#[tokio::test]
async fn flipped_bit_is_caught_in_both_directions() {
    let node = Node::start().await;
    let data = vec![FILL; 4 * MIB];
    node.seed("old", data.clone()).await;
    for stripes in [false, true] {
        let client = client_behind(&node, Harm::Flip, ClientOptions::new().stripes(stripes)).await;
        let put = client.put("new", data.clone(), PutOptions::new()).await;
        assert_eq!(kind(put), ErrorKind::CorruptInTransit);
        assert_eq!(kind(client.stat("new").await), ErrorKind::NotFound);
        let get = client.get("old", GetOptions::new()).await;
        assert_eq!(kind(get), ErrorKind::CorruptInTransit);
        assert!(client.get("old", GetOptions::new()).await.unwrap() == data);
    }
}

#[tokio::test]
async fn cut_connection_stores_nothing_and_is_made_again() {
    let node = Node::start().await;
    let data = vec![FILL; 4 * MIB];
    node.seed("k", data.clone()).await;
    let old = node.store.stat("k").await.unwrap();
    let client = client_behind(&node, Harm::Cut, ClientOptions::new()).await;

    let put = client.put("k", data, PutOptions::new()).await;
    assert_eq!(kind(put), ErrorKind::Unavailable);
    node.metric_reaches("chunkserver_grpc_streams 0").await;
    assert_eq!(client.stat("k").await.unwrap(), old);
    let get = client.get("k", GetOptions::new()).await;
    assert_eq!(kind(get), ErrorKind::Unavailable);
}
