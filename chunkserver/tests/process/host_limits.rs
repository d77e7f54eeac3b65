//! A host that runs short of something never costs the pool a drive.

use std::io::{BufRead, BufReader};
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Pool, Process};

/// The same command, under a limit in the words of `ulimit`.
pub fn under_limit(limit: &str, command: Command) -> Command {
    let mut shell = Command::new("sh");
    let script = format!("trap '' XFSZ; ulimit {limit} && exec \"$@\"");
    shell.args(["-c", &script, "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    for (name, _) in command.get_envs().filter(|(_, value)| value.is_none()) {
        shell.env_remove(name);
    }
    shell.current_dir(command.get_current_dir().unwrap());
    shell
}

#[test]
fn a_server_that_is_short_of_descriptors_starts_with_every_drive_or_says_why_not() {
    let pool = Pool::new(24);
    let mut refusals = 0;
    // Each limit leaves one drive fewer without a descriptor, until the server starts.
    for limit in 24.. {
        let serve = pool.serve_command(&["--rebuild-grace", "0s"]);
        let mut server = Process::start(&mut under_limit(&format!("-n {limit}"), serve));
        let mut line = String::new();
        let mut stdout = BufReader::new(server.0.stdout.as_mut().unwrap());
        let has_started = stdout.read_line(&mut line).unwrap() > 0;
        if has_started {
            server.signal(Signal::TERM);
        }
        let ran = server.finish(b"");
        for blame in ["left out", "missing", "absent"] {
            assert!(!ran.stderr.contains(blame), "{limit}: {}", ran.stderr);
        }
        if has_started {
            break;
        }
        refusals += u32::from(ran.stderr.contains("no fault of the drive"));
        ran.exits(1, "files");
    }
    assert!(refusals > 2, "{refusals}");
    let status = pool.serve(&[]).status();
    assert_eq!(status["health"], "ok");
    assert_eq!(status["drives"].as_array().unwrap().len(), 24);
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised() {
    let pool = Pool::new(24);
    let daemon = pool.start(&mut under_limit("-Sn 16", pool.serve_command(&[])));
    assert_eq!(daemon.status()["health"], "ok");
}
