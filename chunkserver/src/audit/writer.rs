//! The thread that moves lines from the queue to the file. Nothing else waits for that disk.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use super::file::LogFile;
use super::queue::Queue;

/// The pause between two rounds, so that many lines share a write and a flush.
const PAUSE: Duration = Duration::from_millis(100);

struct Writer {
    file: LogFile,
    lines: Vec<u8>,
    written_bytes: usize,
    /// Stays set until the path has been opened again. Lines go to the old file meanwhile.
    must_reopen: bool,
}

pub(super) fn start(file: LogFile, queue: Arc<Queue>) -> io::Result<()> {
    let writer = Writer {
        file,
        lines: Vec::new(),
        written_bytes: 0,
        must_reopen: false,
    };
    let thread = thread::Builder::new().name("audit-log".into());
    thread.spawn(move || writer.run(&queue)).map(drop)
}

impl Writer {
    fn run(mut self, queue: &Queue) {
        while let Some(work) = queue.begin_round() {
            self.must_reopen |= work.must_reopen;
            if self.lines.is_empty() {
                self.lines = work.lines;
            }
            let reopened = self.reopen();
            let appended = self.file.append(&self.lines, &mut self.written_bytes);
            let is_written = self.written_bytes == self.lines.len();
            if is_written {
                self.lines = Vec::new();
                self.written_bytes = 0;
            }
            let path = self.file.path.display();
            let error = match (appended, reopened) {
                (Err(error), _) => Some(format!("cannot write to {path}: {error}")),
                (_, Err(error)) => Some(format!("cannot open {path} again: {error}")),
                _ => None,
            };
            queue.end_round(is_written, error);
            thread::sleep(PAUSE);
        }
    }

    fn reopen(&mut self) -> io::Result<()> {
        if self.must_reopen {
            self.file = LogFile::open(&self.file.path)?;
            self.must_reopen = false;
            // The new file gets the whole of a line that the old one has only a part of.
            let written = &self.lines[..self.written_bytes];
            let last_break = written.iter().rposition(|&byte| byte == b'\n');
            self.written_bytes = last_break.map_or(0, |index| index + 1);
        }
        Ok(())
    }
}
