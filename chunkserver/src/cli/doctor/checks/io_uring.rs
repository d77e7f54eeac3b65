//! `io_uring`: whether the server can have its faster engine.

use chunkserver::device::Engine;

use crate::cli::doctor::finding::{Finding, Severity};
use crate::cli::doctor::survey::Survey;

const CHECK: &str = "io_uring";

const ADVICE: &str = "With engine = \"auto\" the server uses threads, which cost more CPU \
    time. Set the sysctl \
    kernel.io_uring_disabled to 0, or to 1 with the server's group in kernel.io_uring_group. In a \
    container, allow the io_uring calls in its seccomp profile.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let sysctl = |name| (survey.root).number::<i64>(format!("/proc/sys/kernel/io_uring_{name}"));
    let severity = Severity::fail_if(survey.engine == Engine::Uring);
    let denied = |evidence: String| Finding::new(CHECK, severity, "host", evidence, ADVICE);
    let finding = match (sysctl("disabled"), sysctl("group")) {
        _ if survey.engine == Engine::Threads => {
            Finding::ok(CHECK, "host", "the engine is threads")
        }
        (Some(2), _) => denied("kernel.io_uring_disabled=2 forbids it to everyone".into()),
        (Some(1), Some(group @ 0..)) => {
            Finding::ok(CHECK, "host", format!("open to group {group}"))
        }
        (Some(1), _) => {
            denied("kernel.io_uring_disabled=1 forbids it without CAP_SYS_ADMIN".into())
        }
        _ if !survey.root.is_live() => Finding::ok(CHECK, "host", "no sysctl forbids it"),
        _ => match Engine::probe_uring() {
            Ok(()) => Finding::ok(CHECK, "host", "a ring can be set up"),
            Err(error) => denied(format!("no ring can be set up: {error}")),
        },
    };
    vec![finding]
}
