//! Which user of this host is at the other end of a loopback connection.
//!
//! TCP carries no credentials, so this looks for the client's socket in the kernel's tables under
//! `/proc/net`. Netlink would be quicker, but the packaged service may not use it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::{Error, ErrorKind, Result};

/// The kernel's number for the state of an established socket.
const ESTABLISHED: &str = "01";
/// A table is read a page at a time, and a row can be missed if others vanish in between.
const ATTEMPTS_MAX: usize = 4;
const READ_BYTES: u64 = 4096;

/// A socket's own address, and the one that it is connected to.
type Ends = [(IpAddr, u16); 2];

/// Lets only the server's own user and root in.
#[derive(Debug)]
pub(super) struct LocalUsers(Mutex<Tables>);

#[derive(Debug)]
struct Tables {
    /// Kept open, so that a server that is short of descriptors still knows its callers.
    files: Vec<File>,
    server_port: u16,
    /// When the last whole reading began. It serves all callers who asked before then.
    read_at: Option<Instant>,
    owners: HashMap<Ends, u32>,
}

impl LocalUsers {
    pub fn new(server_port: u16) -> Result<Self> {
        let mut files = Vec::new();
        for path in ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"] {
            match File::open(path) {
                Ok(file) => files.push(file),
                // A kernel without IPv6 lacks the second table.
                Err(error) if error.kind() == io::ErrorKind::NotFound && !files.is_empty() => {}
                Err(error) => {
                    let message = format!(
                        "cannot read {path}, which tells who the callers are: {error}; let the \
                         server read /proc, or give it token files"
                    );
                    return Err(Error::new(ErrorKind::Io, message).caused_by(error));
                }
            }
        }
        Ok(Self(Mutex::new(Tables {
            files,
            server_port,
            read_at: None,
            owners: HashMap::new(),
        })))
    }

    /// The error for every call on this connection, if its client may make none.
    pub async fn refusal(&self, socket: &TcpStream) -> io::Result<Option<Error>> {
        let own = rustix::process::geteuid().as_raw();
        let caller = match self.owner_of_peer(socket).await? {
            Some(user) if user == own || user == 0 => return Ok(None),
            Some(user) => format!("has the user id {user}"),
            None => "is no process of this host with an open connection".into(),
        };
        let message = format!(
            "without token files this server lets in only root and its own user (id {own}), and \
             the caller {caller}; run the command as one of those, or give the server token files"
        );
        Ok(Some(Error::new(ErrorKind::PermissionDenied, message)))
    }

    async fn owner_of_peer(&self, socket: &TcpStream) -> io::Result<Option<u32>> {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        let ends = [socket.peer_addr()?, socket.local_addr()?].map(plain);
        for _ in 0..ATTEMPTS_MAX {
            let asked_at = Instant::now();
            let mut tables = self.0.lock().await;
            if tables.read_at.is_none_or(|read_at| read_at <= asked_at) {
                tables.read().await?;
            }
            // This fails if the client has reset the connection. Another user's socket may have
            // taken its addresses since, while what it sent can still be read.
            socket.peer_addr()?;
            if let Some(&user) = tables.owners.get(&ends) {
                return Ok(Some(user));
            }
        }
        Ok(None)
    }
}

impl Tables {
    async fn read(&mut self) -> io::Result<()> {
        let started = Instant::now();
        let mut text = String::new();
        for mut file in &self.files {
            file.rewind()?;
            while file.take(READ_BYTES).read_to_string(&mut text)? > 0 {
                tokio::task::yield_now().await;
            }
        }
        let is_client = |([_, (_, port)], _): &(Ends, u32)| *port == self.server_port;
        self.owners = text.lines().filter_map(owner).filter(is_client).collect();
        self.read_at = Some(started);
        Ok(())
    }
}

/// Reads a row, if it is of an established socket that a process holds. The kernel shows any other
/// socket, such as one that has been closed, as root's.
fn owner(row: &str) -> Option<(Ends, u32)> {
    let fields: Vec<_> = row.split_ascii_whitespace().collect();
    let [_, own, other, ESTABLISHED, _, _, _, user, _, inode, ..] = fields[..] else {
        return None;
    };
    if inode == "0" {
        return None;
    }
    Some(([address(own)?, address(other)?], user.parse().ok()?))
}

/// The kernel prints an address as words of 32 bits, each in the host's byte order.
fn address(text: &str) -> Option<(IpAddr, u16)> {
    let (host, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..host.len()).step_by(8) {
        let word = u32::from_str_radix(host.get(start..start + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let host = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(octets) => IpAddr::from(octets),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some((host.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_client_has_an_owner_only_while_its_socket_is_open() {
        for (listen, connect) in [
            ("127.0.0.1", "127.0.0.1"),
            ("127.0.0.1", "::ffff:127.0.0.1"),
            ("::ffff:127.0.0.1", "127.0.0.1"),
            ("::1", "::1"),
        ] {
            let listener = match TcpListener::bind((listen, 0)).await {
                // The host has no IPv6 on loopback.
                Err(_) if listen == "::1" => continue,
                bound => bound.unwrap(),
            };
            let port = listener.local_addr().unwrap().port();
            let users = LocalUsers::new(port).unwrap();
            let client = TcpStream::connect((connect, port)).await.unwrap();
            let (mut socket, _) = listener.accept().await.unwrap();
            let own = rustix::process::geteuid().as_raw();
            let found = users.owner_of_peer(&socket).await.unwrap();
            assert_eq!(found, Some(own), "{connect} to {listen}");

            drop(client);
            assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
            let refusal = users.refusal(&socket).await.unwrap();
            assert_eq!(refusal.unwrap().kind(), ErrorKind::PermissionDenied);
        }
    }
}
