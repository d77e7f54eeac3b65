//! Stopping and starting a drive by SCSI commands, which Linux translates for a SATA drive.
//! Every call here may block.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ptr::null_mut;
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::ioctl::{Opcode, Updater, ioctl};

use crate::device::START_SPACING;

const SG_IO: Opcode = 0x2285;
const NO_TRANSFER: i32 = -1;
const TEST_UNIT_READY: [u8; 6] = [0; 6];
const STOP_UNIT: [u8; 6] = [0x1b, 0, 0, 0, 0, 0];
const START_UNIT: [u8; 6] = [0x1b, 0, 0, 0, 1, 0];
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_millis(250);
/// A drive reports each of its news, such as a reset, once and in place of a command's result.
const NEWS_MAX: usize = 8;

/// `sg_io_hdr` of `scsi/sg.h`.
#[repr(C)]
struct Request {
    interface: i32,
    direction: i32,
    command_bytes: u8,
    sense_bytes_max: u8,
    vectors: u16,
    data_bytes: u32,
    data: *mut u8,
    command: *const u8,
    sense: *mut u8,
    timeout_ms: u32,
    flags: u32,
    id: i32,
    user: *mut u8,
    status: [u8; 8],
    residue: i32,
    duration_ms: u32,
    /// Its lowest bit is set if the command has failed.
    info: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Done,
    /// The drive is stopped, or is spinning up.
    NotSpinning,
    UnitAttention,
    Failed {
        sense_key: u8,
        code: u8,
    },
}

impl Outcome {
    fn of_sense(sense: &[u8; 32]) -> Self {
        let has_descriptors = sense[0] & 0x7f >= 0x72;
        let (key, code) = if has_descriptors {
            (sense[1], sense[2])
        } else {
            (sense[2], sense[12])
        };
        match (key & 0xf, code) {
            (2, 4) => Self::NotSpinning,
            (6, _) => Self::UnitAttention,
            (sense_key, code) => Self::Failed { sense_key, code },
        }
    }

    fn check(self, what: &str) -> io::Result<()> {
        match self {
            Self::Done => Ok(()),
            other => Err(io::Error::other(format!(
                "the drive did not {what}: {other:?}"
            ))),
        }
    }
}

fn send_once(file: &File, command: [u8; 6]) -> io::Result<Outcome> {
    let mut sense = [0; 32];
    let mut request = Request {
        interface: b'S'.into(),
        direction: NO_TRANSFER,
        command_bytes: command.len() as u8,
        sense_bytes_max: sense.len() as u8,
        vectors: 0,
        data_bytes: 0,
        data: null_mut(),
        command: command.as_ptr(),
        sense: sense.as_mut_ptr(),
        timeout_ms: COMMAND_TIMEOUT.as_millis() as u32,
        flags: 0,
        id: 0,
        user: null_mut(),
        status: [0; 8],
        residue: 0,
        duration_ms: 0,
        info: 0,
    };
    // SAFETY: the kernel updates the request, reads the command and fills the sense data, each
    // within the length given. All three outlive the call, and no data is transferred.
    unsafe { ioctl(file, Updater::<SG_IO, _>::new(&mut request)) }?;
    Ok(if request.info & 1 == 0 {
        Outcome::Done
    } else {
        Outcome::of_sense(&sense)
    })
}

fn send(file: &File, command: [u8; 6]) -> io::Result<Outcome> {
    for _ in 0..NEWS_MAX {
        match send_once(file, command)? {
            Outcome::UnitAttention => {}
            outcome => return Ok(outcome),
        }
    }
    Ok(Outcome::UnitAttention)
}

/// The drive writes its cache out first.
pub(super) fn stop(file: &File) -> io::Result<()> {
    send(file, STOP_UNIT)?.check("stop")
}

/// Returns when the drive is ready.
pub(super) fn start(file: &File) -> io::Result<()> {
    let began = Instant::now();
    let mut outcome = send(file, START_UNIT)?;
    if outcome == Outcome::Done {
        outcome = send(file, TEST_UNIT_READY)?;
    }
    while outcome == Outcome::NotSpinning && began.elapsed() < COMMAND_TIMEOUT {
        sleep(POLL_PERIOD);
        outcome = send(file, TEST_UNIT_READY)?;
    }
    outcome.check("start")
}

/// Starts a drive that a killed server has left stopped, in turn with the others of this process.
/// It leaves alone any drive that takes no SCSI commands.
pub(super) fn start_if_stopped(file: &File) -> io::Result<()> {
    static LINE: Mutex<()> = Mutex::new(());
    if !matches!(send(file, TEST_UNIT_READY), Ok(Outcome::NotSpinning)) {
        return Ok(());
    }
    let turn = LINE.lock();
    sleep(START_SPACING);
    drop(turn);
    start(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopped_drive_is_known_by_either_form_of_sense_data() {
        let mut fixed = [0; 32];
        fixed[..3].copy_from_slice(&[0xf0, 0, 2]);
        fixed[12] = 4;
        assert_eq!(Outcome::of_sense(&fixed), Outcome::NotSpinning);
        let mut descriptors = [0; 32];
        descriptors[..4].copy_from_slice(&[0x72, 2, 4, 2]);
        assert_eq!(Outcome::of_sense(&descriptors), Outcome::NotSpinning);
        descriptors[1] = 5;
        assert_eq!(
            Outcome::of_sense(&descriptors),
            Outcome::Failed {
                sense_key: 5,
                code: 4
            }
        );
    }
}
