#!/usr/bin/env python3
"""Run the embedded store on one core and on two in turn, and print the medians."""

import os
from statistics import median

import common

WORK = ["write", "read"]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="where the drives go")
    parser.add_argument("--runs", type=common.positive, default=5)
    parser.add_argument("--chunks", type=common.positive, default=64)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("this needs two cores")

    command = [args.binary, "bench", "embedded", "--dir", args.dir, "--jobs", 8]
    command += ["--rw", ",".join(WORK), "--chunks", args.chunks]
    rates: dict[tuple[str, int], list[float]] = {}
    for _ in range(args.runs):
        for count in (1, 2):
            os.sched_setaffinity(0, cores[:count])
            for row in common.rows_of(*command):
                rates.setdefault((row["rw"], count), []).append(row["mb_per_s"])

    lines = []
    for rw in WORK:
        one, two = rates[rw, 1], rates[rw, 2]
        gain = f"{median(two) / median(one):.2f}"
        lines.append([rw, *map(common.median_and_range, (one, two)), gain])
    print(common.table(["Work", "1 core, MB/s", "2 cores, MB/s", "Ratio"], lines))


if __name__ == "__main__":
    main()
