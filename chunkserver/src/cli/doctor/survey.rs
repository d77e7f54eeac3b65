//! Everything that the checks judge: the pool's drives, their disks, the host and the server.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use chunkserver::device::Engine;
use chunkserver::{DriveId, DriveStatus, Status};

use super::activity::{Activity, History};
use super::host::disk::{self, Disk};
use super::host::memory::{Memory, Paging};
use super::host::mount::{self, Mount};
use super::host::process::Process;
use super::host::stack::{Disks, Stack};
use super::host::sysroot::Sysroot;
use super::server::Answer;

/// One of the pool's drives, by the path that the user or the server gave.
pub struct Drive {
    pub path: PathBuf,
    pub disks: Disks,
    /// The filesystem, if the drive is a file.
    pub mount: Option<Mount>,
}

pub struct Survey {
    pub root: Sysroot,
    pub mounts: Vec<Mount>,
    /// Empty if nothing says which drives the pool has.
    pub drives: Vec<Drive>,
    /// The disks under `drives`, or all disks if there are none.
    pub disks: Vec<Disk>,
    pub disk_histories: BTreeMap<String, History>,
    pub memory: Memory,
    pub paging_since_boot: Option<Paging>,
    pub recent_paging: Option<Paging>,
    /// The processes that may be the pool's server.
    pub processes: Vec<Process>,
    pub configured_budget_bytes: Option<u64>,
    pub engine: Engine,
    pub server: Answer,
    /// Whether the server runs on another host, so that its paths and budget mean nothing here.
    pub server_is_remote: bool,
    pub drive_histories: BTreeMap<DriveId, History>,
}

impl Survey {
    pub fn take(root: Sysroot, named: Vec<PathBuf>, server: Answer, servers: Vec<Process>) -> Self {
        let mut survey = Self {
            mounts: mount::all(&root),
            drives: Vec::new(),
            disks: Vec::new(),
            disk_histories: BTreeMap::new(),
            memory: Memory::read(&root),
            paging_since_boot: Paging::since_boot(&root),
            recent_paging: None,
            server_is_remote: root.is_live() && servers.is_empty() && !server.is_from_loopback(),
            processes: servers,
            configured_budget_bytes: None,
            engine: Engine::default(),
            server,
            drive_histories: BTreeMap::new(),
            root,
        };
        survey.choose_drives(named);
        survey.choose_processes();
        survey.choose_disks();
        survey.count();
        survey
    }

    /// Reads the counters again, so that the checks can tell the present from the past.
    pub fn advance(&mut self, status: Option<Status>) {
        if let Some(status) = status.filter(|_| self.server.status.is_ok()) {
            self.server.status = Ok(status);
        }
        self.count();
        let paging = Paging::since_boot(&self.root);
        self.recent_paging =
            (paging.zip(self.paging_since_boot)).and_then(|(now, earlier)| now.since(&earlier));
        self.paging_since_boot = paging;
    }

    pub fn status(&self) -> Option<&Status> {
        self.server.status.as_ref().ok()
    }

    /// The server's drives, or none if there is no status.
    pub fn served_drives(&self) -> &[DriveStatus] {
        self.status().map_or(&[], |status| &status.drives)
    }

    /// The status of a server on this host.
    pub fn local_status(&self) -> Option<&Status> {
        self.status().filter(|_| !self.server_is_remote)
    }

    pub fn knows_pool(&self) -> bool {
        !self.drives.is_empty()
    }

    pub fn stack(&self) -> Stack<'_> {
        Stack {
            root: &self.root,
            mounts: &self.mounts,
        }
    }

    /// Where one of the server's drives is on this host. The server may use a relative path.
    pub fn path_of(&self, drive: &DriveStatus) -> Option<PathBuf> {
        if drive.path.is_empty() || self.server_is_remote {
            return None;
        }
        let path = Path::new(&drive.path);
        if path.is_absolute() {
            return Some(path.to_owned());
        }
        let mut candidates = (self.processes.iter()).map(|server| server.working_dir.join(path));
        candidates.find(|path| self.root.exists(path))
    }

    /// The disks of this host that hold one of the server's drives.
    pub fn disks_of(&self, drive: &DriveStatus) -> Disks {
        let path = self.path_of(drive);
        path.map_or_else(Disks::new, |path| self.stack().disks_of(&path))
    }

    /// The server's drive that `subject` names: by its path, or as the disk that holds it and no
    /// other.
    pub fn drive_named(&self, subject: &str) -> Option<&DriveStatus> {
        let is_named = |drive: &&DriveStatus| {
            let path = self.path_of(drive);
            let mut known = self.drives.iter();
            let disks = known.find(|known| Some(&known.path) == path.as_ref());
            let mut disks = disks.into_iter().flat_map(|known| &known.disks);
            drive.path == subject
                || path.as_deref() == Some(Path::new(subject))
                || disks.any(|disk| subject.strip_prefix("/dev/") == Some(disk))
        };
        let mut named = self.served_drives().iter().filter(is_named);
        named.next().filter(|_| named.next().is_none())
    }

    fn choose_drives(&mut self, mut paths: Vec<PathBuf>) {
        let served = self.served_drives();
        let served: Vec<_> = served.iter().filter_map(|d| self.path_of(d)).collect();
        if paths.is_empty() {
            paths = served;
        } else if !self.server.named && !served.is_empty() {
            let served: Vec<_> = served.iter().map(|path| self.root.resolve(path)).collect();
            if !(paths.iter()).any(|path| served.contains(&self.root.resolve(path))) {
                self.server.status = Err("it serves other drives, so it was left out".into());
            }
        }
        paths.sort();
        paths.dedup();
        let stack = self.stack();
        let drive = |path: PathBuf| Drive {
            disks: stack.disks_of(&path),
            mount: stack.mount_of(&path).cloned(),
            path,
        };
        self.drives = paths.into_iter().map(drive).collect();
    }

    /// Drops the servers that are seen to hold none of the pool's drives.
    fn choose_processes(&mut self) {
        let paths: Vec<_> = (self.drives.iter().map(|d| self.root.resolve(&d.path))).collect();
        self.processes.retain(|server| {
            let files = &server.open_files;
            paths.is_empty() || files.is_empty() || files.iter().any(|file| paths.contains(file))
        });
    }

    fn choose_disks(&mut self) {
        let names: Disks = if self.knows_pool() {
            self.drives.iter().flat_map(|d| d.disks.clone()).collect()
        } else {
            disk::all(&self.root).into_iter().collect()
        };
        self.disks = (names.iter().map(|name| Disk::read(&self.root, name))).collect();
    }

    fn count(&mut self) {
        for disk in &self.disks {
            if let Some(total) = disk::activity(&self.root, &disk.name) {
                record(&mut self.disk_histories, disk.name.clone(), total);
            }
        }
        if let Ok(status) = &self.server.status {
            for drive in &status.drives {
                let total = Activity::of_drive(drive, status.uptime_seconds);
                record(&mut self.drive_histories, drive.id, total);
            }
        }
    }
}

fn record<K: Ord>(histories: &mut BTreeMap<K, History>, key: K, total: Activity) {
    (histories.entry(key))
        .and_modify(|history| history.advance(total))
        .or_insert(History::new(total));
}
