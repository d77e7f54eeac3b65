//! Errors that mean that the host has run out of something, and say nothing of a drive.

use std::io;

use rustix::io::Errno;

/// What has run out, and how to get more, if that is what `error` says.
pub(super) fn describe(error: &io::Error) -> Option<&'static str> {
    const MEMORY: &str = "the host is out of memory; free some, or lower memory_budget";
    match Errno::from_io_error(error) {
        Some(Errno::MFILE) => Some(
            "this process may open no more files; raise its hard limit with `ulimit -n`, or with \
             LimitNOFILE in its service",
        ),
        Some(Errno::NFILE) => Some("the host may open no more files; raise the sysctl fs.file-max"),
        Some(Errno::NOMEM | Errno::NOBUFS) => Some(MEMORY),
        Some(Errno::AGAIN) => Some(
            "this process is out of threads or kernel memory; raise its limit with `ulimit -u`, \
             or with TasksMax in its service",
        ),
        Some(Errno::NOLCK) => Some("the host has no file lock to spare; check its lock service"),
        _ => (error.kind() == io::ErrorKind::OutOfMemory).then_some(MEMORY),
    }
}

/// Takes a failure to look something up as its absence, unless a shortage caused it.
pub(super) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if describe(&error).is_some() => Err(error),
        result => Ok(result.ok()),
    }
}
