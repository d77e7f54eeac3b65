#!/usr/bin/env python3
"""Hold 1,000 streams open on a server, some of them stalled.

Prints the rate of the moving streams with and without the stalled ones, and the server's peak
resident memory. Exits 1 if a request fails or that peak passes the budget by more than 25%.
"""

import resource
from pathlib import Path

import common


def peak_resident_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    [peak] = [line for line in lines if line.startswith("VmHWM:")]
    return int(peak.split()[1]) * 1024


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="where the drives go")
    parser.add_argument("--streams", type=common.positive, default=1000)
    parser.add_argument("--stalled", type=common.positive, default=200)
    parser.add_argument("--chunk-size", default="8MiB")
    parser.add_argument("--memory-budget", default="1GiB")
    args = parser.parse_args()
    moving = args.streams - args.stalled
    if moving < 1:
        parser.error("--stalled must be less than --streams")
    # Each stalled stream has a connection.
    files_max = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))

    load = ["--rw", "write,read", "--jobs", moving, "--chunks", moving]
    load += ["--chunk-size", args.chunk_size, "--connections", 16]
    budget = ["--memory-budget", args.memory_budget]
    lines, worst = [], 0.0
    for stalled in (0, args.stalled):
        with (
            common.fresh_drives(args.binary, args.dir) as drives,
            common.serving(args.binary, drives, *budget) as server,
        ):
            rows = server.bench(*load, "--stalled", stalled)
            peak = peak_resident_bytes(server.pid)
            share = peak / server.status()["memory_budget_bytes"]
        worst = max(worst, share)
        rates = [f"{row['mb_per_s']:,.0f}" for row in rows]
        slowest = max(row["max_ms"] for row in rows) / 1e3
        memory = f"{peak / 2**20:,.0f} MiB, {share:.0%} of the budget"
        lines.append([moving, stalled, *rates, f"{slowest:.1f} s", memory])
    titles = ["Moving", "Stalled", "Write MB/s", "Read MB/s", "Slowest request"]
    print(common.table([*titles, "Server's peak memory"], lines))
    if worst > 1.25:
        raise SystemExit("the server's memory passed the budget by more than 25%")


if __name__ == "__main__":
    main()
