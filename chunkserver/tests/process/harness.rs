//! Temporary pools, the daemon as a child process, and commands against it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub const MIB: usize = 1 << 20;
/// Small drives, so that segments fill up and whole files are quick to overwrite.
pub const EMULATE: [&str; 5] = ["--emulate", "--zones", "64", "--zone-size", "1MiB"];
/// The byte that fills a chunk which a test wants to find on the drives.
pub const MARK: u8 = 0xa5;
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(180);

/// The binary, untouched by the caller's environment.
pub fn chunkserver() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_chunkserver"));
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("CHUNKSERVER_") || name == "NOTIFY_SOCKET" {
            command.env_remove(name);
        }
    }
    command
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// How a command ended.
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn run(command: &mut Command, stdin: &[u8]) -> Ran {
    let child = Process::start(command);
    child.finish(stdin)
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0, "")
    }

    /// Asserts the exit status, and that stderr holds `cause`.
    #[track_caller]
    pub fn exits(self, status: i32, cause: &str) -> Self {
        assert_eq!(self.status, Some(status), "stderr: {}", self.stderr);
        assert!(
            self.stderr.contains(cause),
            "no {cause:?} in: {}",
            self.stderr
        );
        self
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        let text = self.text();
        serde_json::from_str(text).expect(text)
    }
}

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    /// Starts a command with pipes for all three streams.
    pub fn start(command: &mut Command) -> Self {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Sends the rest of the input, and collects the rest of the output.
    pub fn finish(mut self, input: &[u8]) -> Ran {
        let stdin = self.0.stdin.take();
        let stdout = self.0.stdout.take();
        let stderr = self.0.stderr.take();
        std::thread::scope(move |scope| {
            // A command that fails need not read its input.
            scope.spawn(move || stdin.map(|mut stdin| stdin.write_all(input)));
            let stdout = scope.spawn(|| drain(stdout));
            let stderr = scope.spawn(|| drain(stderr));
            Ran {
                status: self.wait(),
                stdout: stdout.join().unwrap(),
                stderr: String::from_utf8(stderr.join().unwrap()).unwrap(),
            }
        })
    }

    fn wait(mut self) -> Option<i32> {
        wait_until("the process ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    /// A size from `/proc/PID/status`, such as `VmHWM`.
    pub fn memory_bytes(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<usize>()
            .unwrap()
            * 1024
    }
}

fn drain(pipe: Option<impl std::io::Read>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        pipe.read_to_end(&mut bytes).unwrap();
    }
    bytes
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A directory, which is also the working directory of commands, and the drive files in it.
pub struct Pool {
    directory: TempDir,
    pub drives: Vec<String>,
}

impl Pool {
    /// Names drives, and creates none.
    pub fn unformatted(drives: usize) -> Self {
        Self {
            directory: tempfile::tempdir().unwrap(),
            drives: (0..drives).map(|index| format!("drive{index}")).collect(),
        }
    }

    pub fn new(drives: usize) -> Self {
        let pool = Self::unformatted(drives);
        pool.format(&[]).ok();
        pool
    }

    pub fn format(&self, flags: &[&str]) -> Ran {
        self.offline(&[&["format"], &EMULATE[..], flags].concat())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The names in a subdirectory, sorted.
    pub fn files(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = chunkserver();
        command.current_dir(&self.directory).args(args);
        command
    }

    /// Runs a command with the drives as its last arguments.
    pub fn offline(&self, args: &[&str]) -> Ran {
        run(self.command(args).args(&self.drives), b"")
    }

    pub fn serve_command(&self, flags: &[&str]) -> Command {
        let mut command = self.command(&["serve", "--listen", "127.0.0.1:0"]);
        command.args(flags).args(&self.drives);
        command
    }

    pub fn serve(&self, flags: &[&str]) -> Daemon {
        self.start(&mut self.serve_command(flags))
    }

    /// Starts a `serve` command, and waits for its address.
    pub fn start(&self, command: &mut Command) -> Daemon {
        // The kernel keeps a killed server's locks until its last write has ended.
        let is_free = |drive: &String| match File::open(self.path(drive)) {
            // Closing would not unlock it while another test's child is between fork and exec.
            Ok(file) => file.try_lock().is_ok() && file.unlock().is_ok(),
            Err(_) => true,
        };
        wait_until("the drives are free", || self.drives.iter().all(is_free));
        let log = self.path("serve.log");
        command
            .stdout(Stdio::piped())
            .stderr(File::create(&log).unwrap());
        let mut daemon = Daemon {
            process: Process(command.spawn().unwrap()),
            url: String::new(),
            directory: self.path(""),
            log,
        };
        let mut stdout = BufReader::new(daemon.process.0.stdout.take().unwrap());
        let reader = std::thread::spawn(move || {
            let mut line = String::new();
            stdout.read_line(&mut line).unwrap();
            line
        });
        wait_until("the server prints its address", || reader.is_finished());
        let line = reader.join().unwrap();
        let url = line
            .strip_prefix("listening on ")
            .expect("the server starts");
        daemon.url = url.trim_end().into();
        daemon
    }

    pub fn delete_drive(&self, index: usize) {
        fs::remove_file(self.path(&self.drives[index])).unwrap();
    }

    /// Overwrites a whole drive in place with noise.
    pub fn garble_drive(&self, index: usize) {
        let file = File::options()
            .write(true)
            .open(self.path(&self.drives[index]))
            .unwrap();
        let noise = noise(index as u64, MIB);
        for offset in (0..file.metadata().unwrap().len()).step_by(MIB) {
            file.write_all_at(&noise, offset).unwrap();
        }
    }

    /// On each of the first `count` drives that hold any, flips a bit in every block that is
    /// full of [`MARK`].
    pub fn rot(&self, count: usize) {
        let rot = |drive: &&String| {
            let stored = fs::read(self.path(drive)).unwrap();
            let file = File::options().write(true).open(self.path(drive)).unwrap();
            let mut found = false;
            for (offset, block) in (0..).step_by(4096).zip(stored.chunks(4096)) {
                if block == [MARK; 4096] {
                    file.write_all_at(&[MARK ^ 1], offset).unwrap();
                    found = true;
                }
            }
            found
        };
        assert_eq!(self.drives.iter().filter(rot).take(count).count(), count);
    }

    /// Changes whenever a drive file is written, resized, created or removed.
    pub fn fingerprint(&self) -> Vec<Option<(u32, u64, i64, i64)>> {
        let of = |drive: &String| {
            let metadata = fs::metadata(self.path(drive)).ok()?;
            let crc = chunkserver_ec::crc32c(&fs::read(self.path(drive)).unwrap());
            Some((crc, metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
        };
        self.drives.iter().map(of).collect()
    }
}

pub struct Daemon {
    pub process: Process,
    pub url: String,
    directory: PathBuf,
    log: PathBuf,
}

impl Daemon {
    /// A client command.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = chunkserver();
        command
            .current_dir(&self.directory)
            .env("CHUNKSERVER_URL", &self.url)
            .args(args);
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        self.feed(args, b"")
    }

    pub fn feed(&self, args: &[&str], stdin: &[u8]) -> Ran {
        run(&mut self.command(args), stdin)
    }

    #[track_caller]
    pub fn put(&self, key: &str, data: &[u8]) -> Value {
        self.feed(&["put", "--json", "--", key, "-"], data)
            .ok()
            .json()
    }

    #[track_caller]
    pub fn assert_holds(&self, key: &str, data: &[u8]) {
        assert!(
            self.run(&["get", "--", key]).ok().stdout == data,
            "{key} has other bytes"
        );
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run(&["status", "--json"]).ok().json()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Sends SIGTERM, and asserts exit status 0.
    #[track_caller]
    pub fn stop(mut self) {
        self.process.signal(Signal::TERM);
        let child = &mut self.process.0;
        wait_until("the server stops", || child.try_wait().unwrap().is_some());
        assert_eq!(child.wait().unwrap().code(), Some(0));
    }

    /// Sends SIGKILL, and asserts that the server was still running.
    #[track_caller]
    pub fn kill(mut self) {
        assert_eq!(
            self.process.0.try_wait().unwrap(),
            None,
            "the server had died"
        );
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "the server's log:\n{}",
                fs::read_to_string(&self.log).unwrap_or_default()
            );
        }
    }
}
