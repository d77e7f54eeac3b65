#!/usr/bin/env python3
"""What a full node asks of its processor: the store on 102 drives that cost nothing.

It runs in real time, on real threads, and needs 14 GB of memory. The network is not counted.
"""

from statistics import median

import common

NODE_GB_PER_S = 18
# Written chunks are thrown away. Those that are read have to fit in memory.
CHUNKS = {"write": 400, "read": 102}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--runs", type=common.positive, default=5)
    parser.add_argument("--data", type=common.positive, default=6)
    parser.add_argument("--parity", type=common.positive, default=2)
    args = parser.parse_args()
    command = [args.binary, "bench", "embedded", "--free-drives", "--no-compare"]
    command += ["--drives", 102, "--jobs", 102]
    command += ["--data", args.data, "--parity", args.parity]
    lines = []
    for work, chunks in CHUNKS.items():
        rw = ",".join([work] * args.runs)
        rows = common.rows_of(*command, "--rw", rw, "--chunks", chunks)
        cpu, lock = (
            median(row[field] for row in rows)
            for field in ("cpu_s_per_gb", "lock_ms_per_gb")
        )
        rates = common.median_and_range([row["mb_per_s"] for row in rows])
        needs = [f"{cpu * NODE_GB_PER_S:.1f}", f"{lock * NODE_GB_PER_S / 1e3:.1%}"]
        lines.append([work, rates, f"{cpu:.3f}", f"{lock:.1f}", *needs])
    titles = [
        "Work",
        "MB/s",
        "CPU s/GB",
        "Lock ms/GB",
        f"Cores at {NODE_GB_PER_S} GB/s",
    ]
    print(common.table([*titles, "The lock's time then"], lines))


if __name__ == "__main__":
    main()
