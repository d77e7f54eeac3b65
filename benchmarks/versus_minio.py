#!/usr/bin/env python3
"""Run chunkserver and MinIO in turn, each time from eight fresh, empty drives.

Prints the median and range of each one's rate, and its server's CPU time.
Get MinIO with: micromamba create -y -p DIR -c conda-forge minio-server
"""

import shutil
import sys
from pathlib import Path
from statistics import median

import common
import minio_peer
from common import LOADS, Row, Server

PHASES = ["write", "read", "read, 2 drives gone"]


def measure(
    binary: Path, directory: str, chunk_bytes: int, chunks: int, jobs: int
) -> list[Row]:
    """From empty drives: write durably, read, and read with two drives gone."""

    def phase(server: Server, rw: str) -> Row:
        cpu = common.cpu_seconds(server.pid)
        load = ["--chunk-size", chunk_bytes, "--chunks", chunks, "--jobs", jobs]
        [row] = server.bench("--rw", rw, "--keep", "versus", *load)
        return row | {"server_cpu_seconds": common.cpu_seconds(server.pid) - cpu}

    with common.fresh_drives(binary, directory) as drives:
        with common.serving(binary, drives) as server:
            rows = [phase(server, "write"), phase(server, "read")]
        for drive in drives[:2]:
            drive.unlink()
        with common.serving(binary, drives) as server:
            return [*rows, phase(server, "read")]


def compare(ours: list[Row], theirs: list[Row], total_bytes: int) -> list[str]:
    rates = [[row["mb_per_s"] for row in rows] for rows in (ours, theirs)]
    cpu = [median(row["server_cpu_seconds"] for row in rows) for rows in (ours, theirs)]
    return [
        *map(common.median_and_range, rates),
        f"{median(rates[0]) / median(rates[1]):.2f}",
        " against ".join(f"{seconds / total_bytes * 1e9:.2f}" for seconds in cpu),
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--minio", default="minio", help="the MinIO binary")
    parser.add_argument("--dir", default="/dev/shm", help="where the drives go")
    parser.add_argument("--runs", type=common.positive, default=5)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--chunks", type=common.positive, help="chunks in each run")
    args = parser.parse_args()
    if not shutil.which(args.minio):
        parser.error(f"cannot run {args.minio}; name the MinIO binary with --minio")

    lines = []
    for name in args.loads:
        chunk_bytes, chunks, jobs = LOADS[name]
        chunks = args.chunks or chunks
        ours, theirs = [], []
        for run in range(args.runs):
            print(f"{name}: run {run + 1} of {args.runs}", file=sys.stderr)
            load = (args.dir, chunk_bytes, chunks, jobs)
            ours.append(measure(args.binary, *load))
            theirs.append(minio_peer.measure(args.minio, *load))
        for index, phase in enumerate(PHASES):
            rows = [run[index] for run in ours], [run[index] for run in theirs]
            cells = compare(*rows, chunks * chunk_bytes)
            lines.append([f"{name}, {jobs} jobs", phase, *cells])
    titles = ["Chunks", "Work", "chunkserver MB/s", "MinIO MB/s", "Ratio"]
    print(common.table([*titles, "Server CPU s/GB"], lines))


if __name__ == "__main__":
    main()
