//! A cluster of real processes on loopback, made by `packaging/trial-cluster`.
//!
//! It needs PostgreSQL on the `PATH`, and the binary's path in `CHUNKSERVER`.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use chunkserver::{Client, ClientOptions, Cluster, ClusterOptions, ListOptions};
use tempfile::TempDir;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// Stops all its processes when dropped.
pub struct Trial {
    directory: TempDir,
    /// The first of its ports. Listening on it keeps other trials off the rest.
    port: u16,
    _claim: TcpListener,
}

/// Waits until a condition holds.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Asserts that a command has succeeded, and returns what it printed.
#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap().trim().into()
}

impl Trial {
    /// Takes the script's settings, and flags for the gateways.
    pub fn start(settings: &str, gateway_flags: &str) -> Self {
        let claim = |port| Some((port, TcpListener::bind(("127.0.0.1", port)).ok()?));
        let (port, _claim) = (20_000..30_000).step_by(100).find_map(claim).unwrap();
        let trial = Self {
            directory: TempDir::new().unwrap(),
            port,
            _claim,
        };
        let own = [
            format!("port={port}"),
            format!("gateway_flags={gateway_flags}"),
        ];
        succeeded(
            trial
                .script("start")
                .args(settings.split(' '))
                .args(own)
                .output()
                .unwrap(),
        );
        trial
    }

    fn script(&self, command: &str) -> Command {
        let mut script = Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../packaging/trial-cluster"
        ));
        script.arg(command).arg(self.directory.path());
        script
    }

    /// Runs a command of the script, such as `kill KILL node-1`.
    #[track_caller]
    pub fn control(&self, line: &str) {
        let mut words = line.split(' ');
        succeeded(
            self.script(words.next().unwrap())
                .args(words)
                .output()
                .unwrap(),
        );
    }

    /// A path in its directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Changes the command that starts a part.
    pub fn redefine(&self, name: &str, change: impl FnOnce(String) -> String) {
        let path = self.path(&format!("run/{name}"));
        fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
    }

    /// Runs shell code in its directory, with its variables and a `chunkserver` command.
    pub fn shell(&self, code: &str) -> Output {
        let code = format!(
            "set -eo pipefail; source ./env; chunkserver() {{ \"$CHUNKSERVER\" \"$@\"; }}; {code}"
        );
        Command::new("bash")
            .args(["-c", &code])
            .current_dir(self.directory.path())
            .output()
            .unwrap()
    }

    /// Runs shell code that must succeed, and returns what it printed.
    #[track_caller]
    pub fn ok(&self, code: &str) -> String {
        succeeded(self.shell(code))
    }

    /// Runs shell code that must fail with these words.
    #[track_caller]
    pub fn refused(&self, code: &str, words: &str) {
        let output = self.shell(code);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && stderr.contains(words),
            "{code}: {stderr}"
        );
    }

    /// Runs a statement in the catalog.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.ok(&format!(
            "psql -XAt \"$CHUNKSERVER_CATALOG?target_session_attrs=read-write\" -c \"{sql}\""
        ))
    }

    /// The address of a part, such as `node-3`.
    pub fn address(&self, name: &str) -> String {
        let (kind, number) = name.split_once('-').unwrap();
        let offset = match kind {
            "catalog" => 0,
            "gateway" => 19,
            "metrics" => 29,
            _ => 50,
        };
        format!(
            "127.0.0.1:{}",
            self.port + offset + number.parse::<u16>().unwrap()
        )
    }

    /// A client of a node or a gateway. That of a node reaches the cluster's keys.
    pub async fn client(&self, name: &str) -> Client {
        let options = match name.starts_with("node") {
            true => ClientOptions::new().as_gateway(),
            false => ClientOptions::new(),
        };
        Client::connect(&self.address(name), options).await.unwrap()
    }

    /// The cluster, in this process. It leaves all upkeep to the gateways.
    pub async fn cluster(&self) -> Cluster {
        Cluster::connect(ClusterOptions::new(&self.ok("echo $CHUNKSERVER_CATALOG")).upkeep(false))
            .await
            .unwrap()
    }

    /// The keys of the shards on each of these nodes.
    pub async fn shards(&self, nodes: impl IntoIterator<Item = u16>) -> Vec<String> {
        let mut keys = Vec::new();
        for node in nodes {
            let (client, mut next) = (
                self.client(&format!("node-{node}")).await,
                Some(ListOptions::new()),
            );
            while let Some(options) = next {
                let page = client.list(options.clone()).await.unwrap();
                next = page.next().map(|last| options.start_after(last));
                keys.extend(
                    page.chunks
                        .into_iter()
                        .map(|chunk| chunk.key)
                        .filter(|key| key.contains("/s/")),
                );
            }
        }
        keys
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.shell("tail -n 25 log/gateway-? log/catalog-?");
            eprintln!("{}", String::from_utf8_lossy(&logs.stdout));
        }
        let _ = self.script("stop").status();
    }
}
