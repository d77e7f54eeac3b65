#!/usr/bin/env python3
"""Repeat the published job sweep on modelled drives.

Runs both allocators and both drive types, on 8, 60 and 102 drives, fresh and half-full. Each
case leaves its rows (.json) and a page of plots (.html) in the output directory, and the best
row of each kind is printed. A case whose rows are already there is not run again.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import common
from common import Row

JOBS = "1,2,4,8,10,20,30,40,60,80,102"
# Enough to make the first and last requests of a row count for little. On a fresh pool, only the
# rows on 8 drives are long enough to hold a checkpoint.
CHUNKS = {8: 192, 60: 600, 102: 1020}
# A pool can only be filled by writing to it, so the half-full ones have small drives.
ZONES = {8: 256, 60: 64, 102: 48}


def run_case(args: argparse.Namespace, drive: str, drives: int, pool: str) -> list[Row]:
    saved = args.out / f"{drive}-{drives}-{pool}.json"
    if saved.exists():
        rows: list[Row] = json.loads(saved.read_text())
        return rows
    print(f"running {saved.stem}", file=sys.stderr)
    command = [args.binary, "bench", "model", "--drive", drive, "--drives", drives]
    command += ["--allocator", "fill,spread", "--rw", "write,read", "--buffered"]
    command += ["--jobs", args.jobs, "--chunks", args.chunks or CHUNKS[drives]]
    if pool == "half-full":
        command += ["--zones", args.zones or ZONES[drives], "--fill-percent", 50]
    rows = common.rows_of(*command, "--report", saved.with_suffix(".html"))
    saved.write_text(json.dumps(rows, indent=1))
    return rows


def best(rows: list[Row]) -> Iterator[list[str]]:
    for rw in ("write", "read"):
        fill, spread = (
            max(
                (row for row in rows if (row["rw"], row["allocator"]) == (rw, name)),
                key=lambda row: row["mb_per_s"],
            )
            for name in ("fill", "spread")
        )
        cells = [
            f"{row['mb_per_s']:,.0f} MB/s at {row['jobs']} jobs, "
            f"{row['efficiency']:.1%} of raw, {row['bytes_per_seek'] / 1e6:.1f} MB a seek"
            for row in (fill, spread)
        ]
        yield [rw, *cells, f"{fill['mb_per_s'] / spread['mb_per_s'] - 1:+.0%}"]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    kinds, pools = ["epmr", "hamr"], ["fresh", "half-full"]
    parser.add_argument("--drive", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--drives", nargs="+", type=int, choices=CHUNKS, default=CHUNKS)
    parser.add_argument("--pool", nargs="+", choices=pools, default=pools)
    parser.add_argument("--jobs", default=JOBS)
    parser.add_argument("--chunks", type=common.positive, help="chunks in each row")
    parser.add_argument("--zones", type=common.positive, help="of a half-full drive")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    lines = []
    for drive, drives, pool in itertools.product(args.drive, args.drives, args.pool):
        for cells in best(run_case(args, drive, drives, pool)):
            lines.append([f"{drives} {drive}, {pool}", *cells])
    print("Modelled, not measured on hardware. The best job count of each:\n")
    print(common.table(["Pool", "Work", "Fill", "Spread", "Fill's gain"], lines))


if __name__ == "__main__":
    main()
