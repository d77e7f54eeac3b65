//! `memory`: the budget and the index against RAM and the cgroup's limit.

use crate::cli::doctor::finding::{Check, Finding, Severity};
use crate::cli::doctor::host::memory::{self, CgroupLimit};
use crate::cli::doctor::survey::Survey;
use crate::cli::units::size;

const CHECK: Check = Check("memory");

const SHARE_WARN: f64 = 0.7;
const SHARE_FAIL: f64 = 0.9;
const STALLED_PERCENT_WARN: f64 = 5.0;
const STALLED_PERCENT_FAIL: f64 = 25.0;

const STALL_ADVICE: &str =
    "The host is thrashing. Lower memory_budget, or move other programs away.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let mut findings = vec![budget(survey)];
    if let Some(percent) = (survey.memory.stalled_percent).filter(|&p| p >= STALLED_PERCENT_WARN) {
        let severity = Severity::grade(percent, STALLED_PERCENT_WARN, STALLED_PERCENT_FAIL);
        let evidence = format!("all tasks waited for memory {percent:.0}% of the last minute");
        findings.push(CHECK.finding(severity, "host", evidence, STALL_ADVICE));
    }
    findings
}

fn budget(survey: &Survey) -> Finding {
    let ram = (survey.memory.ram_bytes).map(|bytes| (bytes, "RAM".to_owned()));
    let cgroup = cgroup_limit(survey).map(|CgroupLimit { file, bytes }| {
        (bytes, format!("the cgroup's limit in {}", file.display()))
    });
    let Some((limit_bytes, limit)) = ram.into_iter().chain(cgroup).min_by_key(|limit| limit.0)
    else {
        return CHECK.ok("memory_budget", "the size of RAM is not known");
    };
    let against = format!("{limit} is {}", size(limit_bytes));
    let status = survey.local_status();
    // The file may have changed since the server started. Both budgets must fit.
    let served_bytes = status.map(|status| status.memory_budget_bytes);
    let Some(budget_bytes) = served_bytes.max(survey.configured_budget_bytes) else {
        let evidence = format!("no budget is set, and the default follows the host; {against}");
        return CHECK.ok("memory_budget", evidence);
    };
    let index_bytes = status.map_or(0, |status| status.index_bytes);
    let share = budget_bytes.saturating_add(index_bytes) as f64 / limit_bytes.max(1) as f64;
    let index = status.map(|_| format!(" and an index of {}", size(index_bytes)));
    let evidence = format!(
        "a budget of {}{}, where {against} ({:.0}%)",
        size(budget_bytes),
        index.unwrap_or_default(),
        100.0 * share
    );
    let advice = format!(
        "Under load the server will be swapped or killed. Keep memory_budget and the index \
        within {} together, or give the server more memory.",
        size(limit_bytes / 2)
    );
    let severity = Severity::grade(share, SHARE_WARN, SHARE_FAIL);
    CHECK.finding(severity, "memory_budget", evidence, &advice)
}

/// The server's limit. Before it runs, that of the packaged unit or of `doctor` itself.
fn cgroup_limit(survey: &Survey) -> Option<CgroupLimit> {
    let running = (survey.processes.iter()).find_map(|server| server.cgroups.clone());
    let membership = running.unwrap_or_else(|| {
        let own = survey.root.text("/proc/self/cgroup").unwrap_or_default();
        format!("0::/system.slice/chunkserver.service\n{own}")
    });
    memory::cgroup_limit(&survey.root, &membership)
}
