//! `io_uring`: whether the server can have its faster engine.

use chunkserver::device::Engine;

use crate::cli::doctor::finding::{Check, Finding, Severity};
use crate::cli::doctor::survey::Survey;

const CHECK: Check = Check("io_uring");

const ADVICE: &str = "With engine = \"auto\" the server uses threads, which cost more CPU \
    time. Set the sysctl \
    kernel.io_uring_disabled to 0, or to 1 with the server's group in kernel.io_uring_group. In a \
    container, allow the io_uring calls in its seccomp profile.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let sysctl = |name| (survey.root).number::<i64>(format!("/proc/sys/kernel/io_uring_{name}"));
    let severity = Severity::fail_if(survey.engine == Engine::Uring);
    let denied = |evidence: &str| CHECK.finding(severity, "host", evidence, ADVICE);
    let finding = match (sysctl("disabled"), sysctl("group")) {
        _ if survey.engine == Engine::Threads => CHECK.ok("host", "the engine is threads"),
        (Some(2), _) => denied("kernel.io_uring_disabled=2 forbids it to everyone"),
        (Some(1), Some(group @ 0..)) => CHECK.ok("host", format!("open to group {group}")),
        (Some(1), _) => denied("kernel.io_uring_disabled=1 forbids it without CAP_SYS_ADMIN"),
        _ if !survey.root.is_live() => CHECK.ok("host", "no sysctl forbids it"),
        _ => match Engine::probe_uring() {
            Ok(()) => CHECK.ok("host", "a ring can be set up"),
            Err(error) => denied(&format!("no ring can be set up: {error}")),
        },
    };
    vec![finding]
}
