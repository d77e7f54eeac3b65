//! Clients that hold connections, and send or read nothing, shut nobody else out.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, SystemTime};

use hmac::{Hmac, KeyInit, Mac};
use rustix::process::{Resource, getrlimit, setrlimit};
use sha2::{Digest, Sha256};
use socket2::{Domain, Socket, Type};

use crate::access::{S3, address, pool_with_keys};
use crate::harness::wait_until;

/// The default of `connections_max`.
const CONNECTIONS_MAX: usize = 2048;

/// An S3 request without a body or parameters, signed with the key of [`pool_with_keys`].
fn signed(method: &str, path: &str, connection: &str) -> String {
    let time = humantime::format_rfc3339_seconds(SystemTime::now());
    let time = time.to_string().replace(['-', ':'], "");
    let scope = format!("{}/us-east-1/s3/aws4_request", &time[..8]);
    let names = "host;x-amz-content-sha256;x-amz-date";
    let headers = format!("host:test\nx-amz-content-sha256:UNSIGNED-PAYLOAD\nx-amz-date:{time}\n");
    let canonical = format!("{method}\n{path}\n\n{headers}\n{names}\nUNSIGNED-PAYLOAD");
    let digest = hex::encode(Sha256::digest(canonical));
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{digest}");
    let sign = |key: Vec<u8>, text: &str| {
        let mac = Hmac::<Sha256>::new_from_slice(&key).unwrap();
        mac.chain_update(text).finalize().into_bytes().to_vec()
    };
    let key = scope.split('/').fold(b"AWS4secret".to_vec(), sign);
    let signature = hex::encode(sign(key, &text));
    let request = format!(
        "{method} {path} HTTP/1.1\n{headers}content-length:0\nconnection:{connection}\n\
         authorization:AWS4-HMAC-SHA256 Credential=key/{scope}, SignedHeaders={names}, \
         Signature={signature}\n\n"
    );
    request.replace('\n', "\r\n")
}

/// Sends requests, the last of which closes the connection. Returns all replies.
#[track_caller]
fn ask(address: &str, requests: &str) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    let patience = Duration::from_secs(300);
    socket.set_read_timeout(Some(patience)).unwrap();
    socket.write_all(requests.as_bytes()).unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply:.500}");
    reply
}

#[test]
fn silent_connections_up_to_the_limit_make_way_on_every_listener() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let pool = pool_with_keys();
    let daemon = pool.serve(&[S3[0], S3[1], "--metrics-listen=127.0.0.1:0"]);
    let crowd = |address: &str| -> Vec<_> {
        let connect = |_| TcpStream::connect(address).unwrap();
        (0..CONNECTIONS_MAX).map(connect).collect()
    };

    let silent = crowd(&address(&daemon, "url"));
    daemon.put("k", b"data");
    drop(silent);

    let s3 = address(&daemon, "s3_url");
    let silent = crowd(&s3);
    ask(&s3, &signed("PUT", "/bucket", "close"));
    drop(silent);

    let metrics = address(&daemon, "metrics_url");
    let _silent = crowd(&metrics);
    ask(&metrics, "GET /metrics HTTP/1.1\r\nhost: test\r\n\r\n");
}

#[test]
fn a_listing_overtakes_those_of_clients_that_read_nothing() {
    const KEYS: usize = 200;
    let pool = pool_with_keys();
    let daemon = pool.serve(&S3);
    let s3 = address(&daemon, "s3_url");
    ask(&s3, &signed("PUT", "/bucket", "close"));
    // XML makes 5 bytes of each ampersand, so a listing has a megabyte.
    let name = "%26".repeat(1000);
    std::thread::scope(|scope| {
        for number in 0..KEYS {
            let request = signed("PUT", &format!("/bucket/{number}{name}"), "close");
            let s3 = &s3;
            scope.spawn(move || ask(s3, &request));
        }
    });

    let listings = signed("GET", "/bucket", "keep-alive").repeat(8);
    let stall = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        // As on a real network, the kernel's buffers cannot take a whole reply.
        socket.set_recv_buffer_size(4096).unwrap();
        socket.set_tcp_mss(1400).unwrap();
        let address: SocketAddr = s3.parse().unwrap();
        socket.connect(&address.into()).unwrap();
        let mut socket = TcpStream::from(socket);
        socket.write_all(listings.as_bytes()).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    };
    let stalled: Vec<_> = (0..100).map(stall).collect();
    let unanswered = || {
        let is_unanswered = |socket: &&TcpStream| socket.peek(&mut [0]).is_err();
        stalled.iter().filter(is_unanswered).count()
    };
    wait_until("the memory for listings is taken", || unanswered() <= 84);

    let reply = ask(&s3, &signed("GET", "/bucket", "close"));
    assert_eq!(reply.matches("<Key>").count(), KEYS);
    let overtaken = unanswered();
    assert!(overtaken > 16, "it waited for all but {overtaken}");
}
